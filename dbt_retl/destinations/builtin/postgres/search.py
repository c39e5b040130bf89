"""Finds the rows of a batch, in one statement.

Only this depends on the planner, and it fires no trigger, so its plan can be forced: statistics, missing or
stale, make nothing quadratic.
"""

from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import Any

from psycopg2.extensions import cursor as Cursor

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.postgres.catalog import Table, literal
from dbt_retl.destinations.builtin.postgres.values import Field, for_postgres, unpacked
from dbt_retl.destinations.changes import Change

_FORCED = ("enable_seqscan", "enable_nestloop")


Address = tuple[int, str]
"""A record's `tableoid` and `ctid`. It holds for as long as the record is locked."""

Hit = tuple[int, str | None, Address, tuple[Any, ...]]
"""The change's position in the batch, the match JSON that found the row (None if its ID did), and what was selected."""


def _keys_of(changes: Sequence[Change]) -> tuple[list[str], list[int]]:
    """Each match value to look under, old ones first, and the position of its change."""
    keys: list[str] = []
    owners: list[int] = []
    for n, change in enumerate(changes):
        for key in (
            dict.fromkeys(map(exact_json.dumps, change.known_as())) if change.former_json else [change.match_json]
        ):
            keys.append(key)
            owners.append(n)
    return keys, owners


class Search:
    def __init__(self, table: Table, by: Sequence[Field], written: Collection[str] = ()) -> None:
        """`written` are the columns that the sync fills."""
        self.table = table
        self._by = by
        self._names = [field.name for field in by]
        self._written = {*written, *self._names}
        self._condition, columns = table.condition_on(self._names)
        self._its_columns = table.pick(columns)

    def run(self, cursor: Cursor, changes: Sequence[Change], select: Sequence[str], lock: str = "") -> list[Hit]:
        """`select` is SQL on the row `t`. A change's hits come in the order of its match values."""
        keys, owners = _keys_of(changes)
        ids = {n: change.record_id for n, change in enumerate(changes) if change.record_id is not None}
        query = self._query(keys, owners, ids, ["t.tableoid", "t.ctid", *select], lock)
        cursor.execute("".join(f"set local {name} = off; " for name in _FORCED) + query)
        rows = cursor.fetchall()
        cursor.execute("; ".join(f"set local {name} to default" for name in _FORCED))
        by_key = sorted((row for row in rows if row[1] is not None), key=itemgetter(1))
        hits: list[Hit] = [(row[0], keys[row[1]], row[2:4], row[4:]) for row in by_key]
        # A row that some change finds under its match value is that change's, whoever had it before.
        taken = {hit[2] for hit in hits} if len(hits) < len(rows) else set()
        for row in rows:
            if row[1] is None and row[2:4] not in taken:
                taken.add(row[2:4])
                hits.append((row[0], None, row[2:4], row[4:]))
        return hits

    def _query(self, keys: list[str], owners: list[int], ids: dict[int, str], select: list[str], lock: str) -> str:
        """It gives (owner, position in `keys` or null if found by ID, *select)."""
        table, columns = self.table, "".join(f", {sql} as c{n}" for n, sql in enumerate(select))
        steps = [("wanted", self._by, table.indexed_on(self._names), self._condition, "")]
        sources = [f"wanted as materialized ({_keys(self._by, keys, owners, 's.n::int - 1')})"]
        if outside := self._outside():
            steps.append(("wanted", self._by, table.indexed_on(self._names, whole=True), outside, self._gate()))
        if ids and (id_column := table.id_column()) and id_column.name not in self._names:
            by_id = [Field(id_column)]
            docs = [exact_json.dumps({id_column.name: id}) for id in ids.values()]
            sources.append(f"ids as materialized ({_keys(by_id, docs, list(ids), 'null::int')})")
            steps.append(("ids", by_id, True, f"({self._condition}) or {outside or 'false'}", ""))
        for n, (source, by, indexed, condition, gate) in enumerate(steps):
            unfound = [
                f'not exists (select from found{m} as f where f."retl owner" = k."retl owner")' for m in range(n)
            ]
            left = f"(select * from {source} as k where {' and '.join([*unfound, gate or 'true'])}) as k"
            same = " and ".join(f't.{f.column.sql} {f.type.equals} k."retl {m}"' for m, f in enumerate(by))
            rows = f'select k."retl owner", k."retl position"{columns} from'
            where = f"where {same} and ({condition})"
            if indexed:
                query = f"select f.* from {left}, lateral ({rows} {table.sql} as t {where} offset 0 {lock}) as f"
            else:
                query = f"{rows} {left}, {table.sql} as t {where} {lock}"
            sources.append(f"found{n} as materialized ({query})")
        union = " union all ".join(f"table found{n}" for n in range(len(steps)))
        return f"with {', '.join(sources)} {union}"

    def _outside(self) -> str | None:
        """The rows beyond a partial index that still count: those that the sync's own insert would put there.

        A row that the application has marked as deleted is none of them. One that it has yet to mark as
        verified is, or the sync would never find its own rows again.
        """
        theirs = [column for column in self._its_columns if column.name not in self._written]
        if not self._its_columns or any(not c.writable or (c.not_null and not c.default) for c in theirs):
            return None
        return self._if_new({c.name: f"t.{c.sql}" for c in self._its_columns if c not in theirs})

    def _gate(self) -> str:
        """Spares the second look, which no index may serve, where a key alone shows that it finds nothing."""
        if any(column.name in self._written - set(self._names) for column in self._its_columns):
            return ""
        return self._if_new({name: f'k."retl {n}"' for n, name in enumerate(self._names)})

    def _if_new(self, given: dict[str, str]) -> str:
        defaults = {c.name: f"({c.default or 'null'})::{c.type.sql}" for c in self._its_columns}
        values = ", ".join(f"{(defaults | given)[c.name]} as {c.sql}" for c in self._its_columns)
        return f"(select {self._condition} from (select {values}) as new) is not true"


def _keys(by: Sequence[Field], keys: Sequence[str], owners: Sequence[int], position: str) -> str:
    # The names have a space, so that none hides a column that an index's condition names.
    values = "".join(f', {field.value} as "retl {n}"' for n, field in enumerate(by))
    docs = literal(f"[{b','.join(for_postgres([key.encode() for key in keys], by)).decode()}]")
    return f"""
        select s.owner as "retl owner", {position} as "retl position"{values}
        from rows from (jsonb_array_elements({docs}), unnest('{{{",".join(map(str, owners))}}}'::int[]))
            with ordinality as s(doc, owner, n)
        cross join lateral {unpacked(by)}"""
