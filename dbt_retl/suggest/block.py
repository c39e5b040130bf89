"""Fills in a block: the primary key, the match and the fields. What the user has written stays."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dbt_retl.destinations.contract import FieldInfo, Kind, Normalization
from dbt_retl.project.block import Block, Match
from dbt_retl.project.config import DestinationTarget
from dbt_retl.project.manifest import Node, Sync
from dbt_retl.suggest.words import candidates, is_consent, is_foreign_id, meaning, pair
from dbt_retl.sync.compatibility import cast_for, takes, unmapped_required

# Fields that are meant for the ID which a record has in the sender's own system.
_OWN_IDS = ("externalid", "customerid", "userid")
_ORDER = ("name", "destination", "object", "mode", "primary_key", "match", "fields")


@dataclass
class Proposal:
    block: dict[str, Any]
    unmatched_columns: dict[str, str] = field(default_factory=dict)
    """Each with the reason, where a field came close."""
    unmatched_required: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def primary_key_of(node: Node, columns: Sequence[str]) -> str | list[str]:
    """What dbt has inferred from tests and constraints, or else the likeliest column."""
    if declared := node.get("primary_key"):
        return list(declared) if len(declared) > 1 else str(declared[0])
    subject = meaning(node["name"])[-1:]
    own = [("id",), *((form, "id") for word in subject for form in (word, word.removesuffix("s")))]
    return min(columns, key=lambda column: (meaning(column) not in own, meaning(column)[-1:] != ("id",)))


def propose(
    sync: Sync,
    columns: Mapping[str, Kind],
    hashed: Collection[str],
    described: Sequence[FieldInfo] | None,
    target: DestinationTarget,
) -> Proposal:
    """`hashed` are the columns that some block of the model only sends hashed. They stay so."""
    cls = target.cls
    block = _block_of(sync, sync.written)
    kinds: dict[str, Kind] = {
        name: "text" if name in hashed else kind for name, kind in columns.items() if not _is_in(name, block.exclude)
    }
    fields = described if described is not None else [FieldInfo(name) for name in kinds]
    proposal = Proposal(dict(sync.written))
    if not block.match and described is not None:
        _choose_match(proposal, block, kinds, described)
    if not block.match:
        _hash_match(proposal, _block_of(sync, proposal.block).matches, cls.hashed)
    block = _block_of(sync, proposal.block)

    taken = {*block.sources, *(part.field for part in block.matches)}
    used = [*(part.column for part in block.matches), *(c for s in block.sources.values() for c in s.columns())]
    free = {name: kind for name, kind in kinds.items() if not _is_in(name, used)}
    only_deletes = not sync.mode.writes and not block.on_remove
    # A second way to name the record, such as Braze's `braze_id`, is not a value to write.
    open_fields = [f for f in fields if f.name not in taken and not (cls.match_fields and _is_id(f))]
    consents = {f.name for f in open_fields if is_consent(f, target.type_name)}
    added = {} if only_deletes else pair(free, [f for f in open_fields if f.name not in consents], block.object)
    if not only_deletes:
        sources = {
            name: {"column": column, **_hashing(name, cls.hashed)} if name in cls.hashed else column
            for name, column in added.items()
        }
        proposal.block["fields"] = {**_written_fields(sync, block), **sources}
    chosen = [column for name, column in added.items() if name not in cls.hashed]
    chosen += [part.column for part in block.matches if not part.hash]
    if more := [name for name in hashed if _is_in(name, chosen) and not _is_in(name, block.hash)]:
        proposal.block["hash"] = [*block.hash, *sorted(more)]

    left = {name: kind for name, kind in free.items() if name not in added.values() and not only_deletes}
    proposal.unmatched_columns = _reasons(left, [f for f in open_fields if f.name not in added], consents, block.object)
    proposal.unmatched_required = unmapped_required({*taken, *added}, block.mode, fields)
    if left and cls.open_schema:
        proposal.notes.append("this destination also takes fields of your own, so any column can be added by name.")
    proposal.block = {key: proposal.block[key] for key in (*_ORDER, *proposal.block) if key in proposal.block}
    return proposal


def _hash_match(proposal: Proposal, matches: Sequence[Match], hashed: Mapping[str, Normalization]) -> None:
    """Where the destination takes a match field only hashed, writes the match out to say so."""
    if any(part.field in hashed for part in matches):
        parts = [{"column": part.column, "field": part.field, **_hashing(part.field, hashed)} for part in matches]
        proposal.block["match"] = parts[0] if len(parts) == 1 else parts


def _block_of(sync: Sync, written: Mapping[str, Any]) -> Block:
    return replace(sync, written={**written, "fields": sync.written.get("fields") or []}).block


def _hashing(name: str, hashed: Mapping[str, Normalization]) -> dict[str, str]:
    return {"hash": "sha256", "normalize": hashed[name]} if name in hashed else {}


def _is_in(column: str, names: Collection[str]) -> bool:
    return column.lower() in map(str.lower, names)


def _is_id(described: FieldInfo) -> bool:
    return described.matchable and "".join(meaning(described.name)).endswith("id")


def _written_fields(sync: Sync, block: Block) -> dict[str, Any]:
    written = sync.written.get("fields")
    if isinstance(written, Mapping):
        return dict(written)
    return {} if block.sends_all else {name: name for name in block.fields or {}}


def _choose_match(proposal: Proposal, block: Block, kinds: Mapping[str, Kind], described: Sequence[FieldInfo]) -> None:
    usable = [each for each in described if each.matchable]
    if block.fields and all(part.field in (each.name for each in usable) for part in block.matches):
        return
    key = next((name for name in kinds if len(block.primary_key) == 1 and _is_in(name, block.primary_key)), None)
    # A field that cannot be written holds IDs that the destination gave out, which the model's are not.
    pairs = [
        (column, each)
        for column, each in candidates(kinds, [each for each in usable if each.writable], block.object)
        if takes(each, kinds[column]) and not is_foreign_id(kinds[column], each)
    ]
    unique = [(key, f) for f in usable if key and f.recommended and f.writable and takes(f, kinds[key])]
    ranked = [
        *((column, each) for column, each in pairs if each.recommended and column == key),
        *((column, each) for column, each in pairs if each.recommended),
        *((column, each) for column, each in unique if "".join(meaning(each.name)) in _OWN_IDS),
        *((column, each) for column, each in pairs if column == key or meaning(each.name) == ("email",)),
    ]
    if ranked:
        column, each = ranked[0]
        proposal.block["match"] = column if column == each.name else {"column": column, "field": each.name}
    elif not all(part.field in (each.name for each in usable if each.writable) for part in block.matches):
        proposal.notes.append("no column is like a match field. Set `match: {column: ..., field: ...}` yourself.")


def _reasons(
    left: Mapping[str, Kind], fields: Sequence[FieldInfo], consents: Collection[str], object: str
) -> dict[str, str]:
    reasons = dict.fromkeys(left, "")
    for column, near in reversed(candidates(left, fields, object)):
        if not near.writable:
            reasons[column] = f"{near.name} is read-only"
        elif near.name in consents:
            reasons[column] = f"{near.name} records consent, so map it yourself if the column means the same"
        elif is_foreign_id(left[column], near):
            reasons[column] = f"{near.name} holds the destination's own IDs, so it needs a `lookup`"
        else:
            reasons[column] = f"{near.name} takes {near.kind}: write {cast_for(column, near)} in the model"
    return reasons
