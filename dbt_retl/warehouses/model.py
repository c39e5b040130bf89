"""Reads a built model directly, for the commands that work without a plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from dbt_retl.destinations.contract import Kind
from dbt_retl.errors import ConfigError
from dbt_retl.project.manifest import Manifest, Node, Sync
from dbt_retl.warehouses.base import Warehouse

EXAMPLES = 3
# The first that matches counts.
_KINDS: dict[Kind, str] = {
    "json": r".*\]|(jsonb?|hstore|array|struct|row|map|union|variant|object|record|super)\b.*",
    "integer": r"u?(tiny|small|big|huge|byte)?int(eger|\d*)|bignum|varint|number(\(\d+(, *0)?\))?",
    "number": r"((big)?(numeric|decimal)|number|float\d*|double|real|money)\b.*",
    "boolean": r"bool(ean)?",
    "date": r"date",
    "instant": r"timestamp(.* with time zone|_?l?tz\b.*)",
    "timestamp": r"(timestamp|datetime).*",
    "binary": r"(byte[as]|blob|(var)?binary|varbyte)\b.*",
    "text": r"(text|citext|string|(var|bp)?char|character|uuid|enum|time|interval|inet)\b.*",
}


def kind_of(sql_type: str, adapter: str = "") -> Kind:
    """For the type names of every warehouse. A user's own type is `unknown`."""
    name = sql_type.strip().lower()
    if name == "timestamp" and adapter in ("bigquery", "databricks"):
        return "instant"
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name, re.DOTALL)), "unknown")


def rows_sql(warehouse: Warehouse, node: Node, where: str | None) -> str:
    """The rows that a sync takes of its model. The line break ends a comment in the condition."""
    relation = warehouse.all_rows(node)
    return f"(select * from {relation} as unfiltered where ({where}\n))" if where else relation


@dataclass(frozen=True)
class Repeats:
    rows: int
    examples: list[tuple[Any, ...]]


class ModelTable:
    def __init__(self, warehouse: Warehouse, node: Node, adapter: str = "", where: str | None = None) -> None:
        types = warehouse.columns(node["database"], node["schema"], node["alias"])
        if not types:
            raise ConfigError(f"the model {node['name']} is not in the warehouse. Run `dbt build -s {node['name']}`.")
        self._warehouse = warehouse
        self._relation = rows_sql(warehouse, node, where)
        stored = {warehouse.shown_name(name, types): name for name in types}
        self._quoted = {shown: f"m.{warehouse.quote(name)}" for shown, name in stored.items()}
        self.kinds = {shown: kind_of(types[name], adapter) for shown, name in stored.items()}

    @classmethod
    def of_sync(cls, warehouse: Warehouse, manifest: Manifest, sync: Sync) -> Self:
        """With only the rows that meet the sync's `where`."""
        return cls(warehouse, sync.node, manifest.adapter, sync.block.where)

    def find(self, column: str) -> str | None:
        """The column as the warehouse spells it."""
        if column in self.kinds:
            return column
        return next((name for name in self.kinds if name.lower() == column.lower()), None)

    def _value(self, column: str) -> str:
        quoted = self._quoted[column]
        return quoted if self.kinds[column] == "integer" else self._warehouse.as_text(quoted, self.kinds[column])

    def _is_blank(self, column: str) -> str:
        is_null = f"{self._quoted[column]} is null"
        if self.is_text(column):
            return f"({is_null} or {self._warehouse.folded(self._value(column))} = '')"
        return is_null

    def blanks(self, columns: Sequence[str]) -> dict[str, int]:
        """How many rows are null or blank in each column."""
        counts = ", ".join(f"count(case when {self._is_blank(column)} then 1 end)" for column in columns)
        _, rows = self._warehouse.fetch(f"select {counts} from {self._relation} as m")
        return dict(zip(columns, rows[0], strict=True))

    def repeats(self, key: Sequence[tuple[str, bool]]) -> Repeats:
        """The rows that share a value. Each part of the key is a column, and whether to fold its case."""
        folded = self._warehouse.folded
        values = [folded(self._value(c)) if fold and self.is_text(c) else self._value(c) for c, fold in key]
        names = ", ".join(f"part_{place}" for place in range(len(key)))
        parts = ", ".join(f"{value} as part_{place}" for place, value in enumerate(values))
        blank = " or ".join(self._is_blank(column) for column, _ in key)
        _, rows = self._warehouse.fetch(
            f"select sum(copies) over () as total, {names} from (select count(*) as copies, {names} "
            f"from (select {parts} from {self._relation} as m where not ({blank})) as keyed "
            f"group by {names} having count(*) > 1) as repeated order by copies desc, {names} limit {EXAMPLES}"
        )
        return Repeats(int(rows[0][0]) if rows else 0, [row[1:] for row in rows])

    def has_row(self, columns: Sequence[str], values: Sequence[str]) -> bool:
        """Whether in one row each of the columns has one of the values, in any letter case."""
        among = f"in ({', '.join('?' * len(values))})"
        texts = [self._warehouse.as_text(self._quoted[name], self.kinds[name]) for name in columns]
        tests = [f"{self._warehouse.folded(text)} {among}" for text in texts]
        sql = f"select 1 from {self._relation} as m where {' and '.join(tests) or 'false'} limit 1"
        return bool(self._warehouse.fetch(sql, [value.strip().lower() for value in values] * len(columns))[1])

    def is_text(self, column: str) -> bool:
        return self.kinds[column] in ("text", "binary", "unknown")

    def sample(self, columns: Sequence[str], rows: int) -> list[tuple[Any, ...]]:
        values = ", ".join(map(self._value, columns))
        return self._warehouse.fetch(f"select {values} from {self._relation} as m limit {rows}")[1]
