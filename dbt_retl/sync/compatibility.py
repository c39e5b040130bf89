"""Whether a destination can take a sync: by what it declares, and by how it describes its fields."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dbt_retl.destinations.contract import Destination, FieldInfo, Kind, Mode, Normalization
from dbt_retl.errors import ConfigError, nearest
from dbt_retl.project.block import Block, Match, Source
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.project.modes import MODES

# What a field of each kind takes. Text and JSON fields take anything.
_TAKES: dict[Kind, tuple[Kind, ...]] = {
    "integer": ("integer",),
    "number": ("integer", "number"),
    "boolean": ("boolean",),
    "date": ("date",),
    "timestamp": ("timestamp", "instant", "date"),
    "instant": ("instant", "timestamp", "date"),
}
_SQL_TYPE = {"integer": "bigint", "number": "numeric", "instant": "timestamp"}


def takes(field: FieldInfo, kind: Kind) -> bool:
    return kind == "unknown" or kind in _TAKES.get(field.kind, (kind,))


def cast_for(column: str, field: FieldInfo) -> str:
    return f"cast({column} as {_SQL_TYPE.get(field.kind, field.kind)})"


def declared_problems(sync: Sync, cls: type[Destination[Any, Any]], unsure: Collection[str] = ()) -> Iterator[str]:
    """What the destination's type rules out. It needs no settings. `unsure` are keys of the block not to judge."""
    block, name = sync.block, f"the destination '{sync.destination}'"
    if block.mode not in cls.modes and "mode" not in unsure:
        yield f"{name} has no mode {block.mode}. It has: {', '.join(cls.modes)}."
    matches = () if "match" in unsure else block.matches
    if len(matches) > 1 and not cls.composite_match:
        yield f"{name} matches on one field. Set `match` to a single column."
    for part in matches:
        if cls.match_fields is not None and part.field not in cls.match_fields:
            yield f"{name} cannot match on '{part.field}'. Set `match` to one of: {', '.join(cls.match_fields)}."
    for identifier in block.identifiers:
        if identifier not in cls.identifiers:
            yield f"{name} takes no identifier '{identifier}'. {nearest(identifier, cls.identifiers)}"
    if block.send and block.send not in cls.sends:
        yield f"{name} does not take `send: {block.send}`. Remove it."
    origins: dict[str, Source | Match] = {**block.sources, **{part.field: part for part in matches}}
    for field, rule in cls.hashed.items():
        if field in origins and not _is_hashed(block, origins[field], rule):
            yield _hashing_problem(sync, field, origins[field], rule)


def _is_hashed(block: Block, origin: Source | Match, rule: Normalization) -> bool:
    if isinstance(origin, Source) and not origin.column:
        is_digest = origin.value is None or re.fullmatch("[0-9a-f]{64}", str(origin.value))
        return bool(is_digest) and not (origin.variable or origin.object)
    column = str(origin.column).lower()
    if block.hashes(origin):
        return origin.normalize == (True if rule == "lower" else rule)
    # The name is the user's word that it holds digests. A row in which it does not is invalid.
    return column.endswith("sha256") and isinstance(origin.normalize, bool)


def _hashing_problem(sync: Sync, field: str, origin: Source | Match | None, rule: Normalization) -> str:
    column = (origin and origin.column) or field
    how = f"hash: sha256, normalize: {rule}}}`"
    line = f"`{field}: {{column: {column}, {how}"
    if isinstance(origin, Match):
        remedy = f"Write `match: {{column: {column}, field: {field}, {how}."
    elif origin is None:
        remedy = f"`fields: all` cannot do that. List the fields, with {line}."
    else:
        remedy = f"Write {line}." if origin.column else f"Put the value in a column, and write {line}."
    return (
        f"the destination '{sync.destination}' takes '{field}' only normalised and hashed. {remedy} "
        "If the column holds such digests already, end its name in _sha256 and map it with no `hash`."
    )


def instance_problems(sync: Sync, destination: Destination[Any, Any]) -> Iterator[str]:
    """What its settings and options rule out. No network."""
    name = f"the destination '{sync.destination}'"
    if destination.sync.lookups and not destination.can_look_up():
        yield f"{name} cannot look records up. Remove `lookup`, and put the ID in the model."
    spared = {field for field, source in sync.block.sources.items() if source.set_if_empty}
    if spared and not destination.can_read():
        yield f"{name} cannot be read, which `set_if_empty` needs. Remove it."
    elif spared:
        for field in sorted(spared.intersection(destination.unreadable())):
            yield f"{name} cannot read '{field}', so `set_if_empty` would always overwrite it. Remove it."
    named = {*sync.block.sources, *destination.sync.match}
    for field, rule in destination.hashed.items():
        if field in destination.sync.fields and field not in named:
            yield _hashing_problem(sync, field, None, rule)
    yield from destination.problems()


def described_problems(sync: Sync, destination: Destination[Any, Any]) -> Iterator[str]:
    """What the destination's own description of the object rules out."""
    described = destination.describe()
    if described is not None:
        yield from field_problems(sync, destination, described)


def field_problems(
    sync: Sync, destination: Destination[Any, Any], described: Sequence[FieldInfo], unsure: Collection[str] = ()
) -> Iterator[str]:
    info, known = destination.sync, {field.name: field for field in described}
    writes = sync.mode.writes or info.clears
    for name, kind in info.fields.items():
        field = known.get(name)
        if name in info.match and "match" in unsure:
            continue
        if field is None:
            if not destination.open_schema and name not in info.identifiers:
                yield f"{info.object or 'the destination'} has no field '{name}'. {nearest(name, known)}"
            continue
        if name in info.match and not field.matchable and sync.mode.on_change != "insert":
            choices = ", ".join(other.name for other in described if other.matchable)
            yield f"the field '{name}' cannot be matched on. Set `match` to one of: {choices}."
        elif name not in info.match and writes and not field.writable:
            remedy = "Add its column to `exclude`." if sync.block.sends_all else "Remove it from `fields`."
            yield f"the field '{name}' is read-only. {remedy}"
        elif name not in info.lookups and (problem := _type_problem(sync, field, kind)):
            yield problem


def unmapped_required(mapped: Collection[str], mode: Mode, described: Sequence[FieldInfo]) -> list[str]:
    """The fields without which the destination creates no record, where the mode creates any."""
    required = [field.name for field in described if field.required and field.writable and field.name not in mapped]
    return required if MODES[mode].creates else []


def _type_problem(sync: Sync, field: FieldInfo, kind: Kind) -> str | None:
    block = sync.block
    source = block.sources.get(field.name)
    constant = source is not None and not (source.column or source.variable or source.object)
    if constant or takes(field, kind):
        return None
    origin = next((part for part in block.matches if part.field == field.name), source)
    column = origin.column if origin else field.name
    problem = f"the field '{field.name}' takes {field.kind} and gets {kind}."
    if column is None or (origin and (origin.hash or origin.normalize)) or column.lower() in map(str.lower, block.hash):
        return f"{problem} Send this value to a field that takes it."
    return f"{problem} In the model, write {cast_for(column, field)}."


def preflight(project: ProjectFiles, sync: Sync) -> None:
    """Raises `ConfigError` for what the manifest and retl.yml alone show to be wrong."""
    name = sync.block.destination
    try:
        cls = project.config.destination_class(name)
    except ConfigError as error:
        raise ConfigError(f"{sync.location}: {error}") from None
    refuse_any(sync, list(declared_problems(sync, cls)))


def refuse_any(sync: Sync, problems: list[str]) -> None:
    if problems:
        raise ConfigError("\n".join(f"{sync.location}: {problem}" for problem in problems))
