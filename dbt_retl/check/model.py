"""A block against its built model: the columns that it names, and the keys."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from dbt_retl import exact_json
from dbt_retl.destinations.contract import Kind
from dbt_retl.errors import nearest
from dbt_retl.project.block import Block, Match, Source
from dbt_retl.project.manifest import Sync
from dbt_retl.warehouses.model import ModelTable, Repeats


def _column_sources(sources: Mapping[str, Source]) -> Iterator[Source]:
    for source in sources.values():
        if source.column:
            yield source
        yield from _column_sources(source.object or {})


def hashed_columns(block: Block) -> set[str]:
    """In lower case, the columns that the block only sends hashed."""
    parts: list[Match | Source] = [*block.matches, *_column_sources(block.sources)]
    digested = {str(part.column).lower() for part in parts if part.hash}
    clear = {str(part.column).lower() for part in parts if not part.hash}
    return (digested - clear) | set(map(str.lower, block.hash))


def mapping_problems(block: Block) -> Iterator[str]:
    """What the hook would refuse, and the block alone shows."""

    def form(part: Match | Source) -> tuple[str, bool, bool | str]:
        return (part.column or "").lower(), block.hashes(part), part.normalize

    for part in block.matches:
        source = block.sources.get(part.field)
        if source and not source.variable and form(source) != form(part):
            yield (
                f"the field '{part.field}' is the match field, and `fields` fills it another way. "
                "Say it once, in `match`."
            )


class BoundBlock:
    """It follows the macro `resolve_mapping`, which needs a build to run."""

    def __init__(self, sync: Sync, table: ModelTable, known: Collection[str], unsure: Collection[str]) -> None:
        """`known` are the model's columns as of the sync's last run."""
        self._sync, self._block = sync, sync.block
        self._table, self._known, self._unsure = table, known, unsure
        self._matches = () if "match" in unsure else self._block.matches
        self._key = () if "primary_key" in unsure else self._block.primary_key
        self._hashed = hashed_columns(self._block)
        self._excluded = set(map(str.lower, self._block.exclude))

    def column_problems(self) -> Iterator[str]:
        sync, block, table = self._sync, self._block, self._table
        named = [*self._key, *(part.column for part in self._matches), *filter(None, [block.cursor])]
        named += [column for source in block.sources.values() for column in source.columns()]
        # A folder's list covers many models, and a column may be excluded because it has gone.
        named += () if "hash" in sync.inherited else block.hash
        if "exclude" not in sync.inherited:
            named += [name for name in block.exclude if name.lower() not in map(str.lower, self._known)]
        for name in dict.fromkeys(named):
            if not table.find(name):
                yield f"the model has no column '{name}'. {nearest(name, table.kinds)}"
        for name in self._known if block.sends_all else ():
            if name not in table.kinds and name.lower() not in self._excluded:
                yield f"the column '{name}' is gone. Bring it back, or stop sending it with {self._accept}."
        cursor = table.find(block.cursor) if block.cursor else None
        if cursor and (cursor.lower() in self._hashed or table.kinds[cursor] in ("json", "boolean", "text", "binary")):
            yield f"the column '{cursor}' cannot be the cursor. Choose a time or a number that is not hashed."

    @property
    def _accept(self) -> str:
        return f"`dbt-retl reset -s {self._sync.name} --accept-columns`"

    def _by_all(self) -> tuple[list[str], list[str]]:
        """The columns that `fields: all` sends, and the new ones that it holds back."""
        block = self._block
        taken = self._excluded | {part.column.lower() for part in block.matches}
        sends = block.sends_all and "exclude" not in self._unsure
        columns = [name for name in self._table.kinds if sends and name.lower() not in taken]
        holds = bool(self._known) and block.schema_changes == "ignore"
        waiting = [name for name in columns if holds and name not in self._known]
        return [name for name in columns if name not in waiting], waiting

    def warnings(self) -> list[str]:
        return [f"the new column '{name}' is not sent until {self._accept}." for name in self._by_all()[1]]

    def kinds(self) -> dict[str, Kind]:
        """Of each field that the warehouse fills."""
        sources: dict[str, Match | Source] = {name: Source(column=name) for name in self._by_all()[0]}
        sources |= self._block.sources
        sources |= {part.field: part for part in self._matches}
        return {name: self._kind(source) for name, source in sources.items()}

    def _kind(self, source: Match | Source) -> Kind:
        if source.column is None:
            return "json" if isinstance(source, Source) and source.object else "unknown"
        if source.normalize or self._block.hashes(source):
            return "text"
        column = self._table.find(source.column)
        return self._table.kinds[column] if column else "unknown"

    def key_problems(self, case_insensitive: bool, show_values: bool) -> Iterator[str]:
        """`case_insensitive` if the destination takes match values that differ only in case for one."""
        key = self._resolved([(column, False) for column in self._key])
        match = self._resolved(
            [(p.column, bool(p.normalize) or (case_insensitive and not self._block.hashes(p))) for p in self._matches]
        )
        roles = {column: "match column" for column, _ in match} | {column: "primary key" for column, _ in key}
        for column, rows in self._table.blanks(list(roles)).items() if roles else ():
            if rows:
                yield (
                    f"the {roles[column]} {column} is null or blank in {rows:,} {'row' if rows == 1 else 'rows'}, "
                    "which would not be sent. Fill it in or filter in the model."
                )
        shared = self._table.repeats(key) if key else Repeats(0, [])
        if shared.rows:
            yield self._repeated("primary key", key, shared, show_values)
        if match and set(match) != set(key) and not self._sync.mode.events:
            repeats = self._table.repeats(match)
            if repeats.rows > (shared.rows if dict(match).keys() == dict(key).keys() else 0):
                yield self._repeated("match value", match, repeats, show_values)

    def _resolved(self, parts: Sequence[tuple[str, bool]]) -> list[tuple[str, bool]]:
        """Empty if one of the columns is not there."""
        table = self._table
        found = [(name, fold and table.is_text(name)) for column, fold in parts if (name := table.find(column))]
        return found if len(found) == len(parts) else []

    def _repeated(self, role: str, parts: Sequence[tuple[str, bool]], repeats: Repeats, show_values: bool) -> str:
        text = f"{repeats.rows:,} rows share their {role} ({', '.join(column for column, _ in parts)}) with another"
        if any(fold for _, fold in parts):
            text += " once case and outer spaces are ignored"
        if show_values and not any(column.lower() in self._hashed for column, _ in parts):
            shown = (exact_json.dumps(value[0] if len(value) == 1 else list(value))[:100] for value in repeats.examples)
            text += f", such as {', '.join(shown)}"
        return f"{text}. None of them would be sent. Keep one row for each in the model."
