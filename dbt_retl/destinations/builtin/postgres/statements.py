"""The set-based statements. Rows go in by COPY as JSON text, and Postgres takes them apart.

Records are found first and then written by their address, so that no plan can be quadratic.
"""

import io
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from psycopg2.extensions import cursor as Cursor

from dbt_retl.destinations.builtin.postgres.catalog import Table, literal
from dbt_retl.destinations.builtin.postgres.search import Address
from dbt_retl.destinations.builtin.postgres.values import Field, for_postgres, unpacked
from dbt_retl.destinations.changes import BatchRefused

# Binary COPY needs no escaping and no scanning. A row is a count of values, then each value's length
# and bytes; jsonb is a version byte and the text. https://www.postgresql.org/docs/current/sql-copy.html
_HEADER, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_NUMBERED = struct.Struct("!h ii iB").pack
_ADDRESSED = struct.Struct("!h ii iI iIH iB").pack
_AT_ADDRESS = "t.ctid = s.place and t.tableoid = s.relation"

Refused = dict[int, str]
"""The rows that were left out, each with the reason."""


def _copy(cursor: Cursor, columns: str, pieces: list[bytes]) -> None:
    cursor.execute(f"create temp table retl_rows ({columns}) on commit drop")
    data = io.BytesIO(b"".join([_HEADER, *pieces, _TRAILER]))
    cursor.copy_expert("copy pg_temp.retl_rows from stdin (format binary)", data, 1 << 18)


def _stage(cursor: Cursor, rows: Iterable[tuple[int, bytes]]) -> None:
    pieces: list[bytes] = []
    for n, doc in rows:
        pieces += _NUMBERED(2, 4, n, len(doc) + 1, 1), doc
    _copy(cursor, "n integer, doc jsonb", pieces)


def _stage_addressed(cursor: Cursor, rows: Iterable[tuple[int, Address, bytes]]) -> None:
    pieces: list[bytes] = []
    for n, (relation, place), doc in rows:
        page, slot = map(int, place[1:-1].split(","))
        pieces += _ADDRESSED(4, 4, n, 4, relation, 6, page, slot, len(doc) + 1, 1), doc
    _copy(cursor, "n integer, relation oid, place tid, doc jsonb", pieces)
    # With this, a nested loop is linear whichever side the planner puts outside.
    cursor.execute("create index on pg_temp.retl_rows (place, relation)")


def _drop_misfits(cursor: Cursor, fields: Sequence[Field]) -> Refused:
    cases = [f"when {test} then {literal(reason)}" for field in fields for test, reason in field.misfits()]
    if not cases:
        return {}
    problem = f"case {' '.join(cases)} end"
    cursor.execute(f"delete from pg_temp.retl_rows where {problem} is not null returning n, {problem}")
    return dict(cursor.fetchall())


def _write(cursor: Cursor, statement: str, expected: int) -> list[tuple[Any, ...]]:
    cursor.execute(statement)
    if cursor.rowcount != expected:
        raise BatchRefused("Postgres wrote nothing for this row. A trigger or a policy on the table skipped it.")
    returned = cursor.fetchall() if cursor.description else []
    cursor.execute("drop table pg_temp.retl_rows")
    return returned


def _or_else(field: Field, absent: str) -> str:
    return f"case when s.doc ? {literal(field.name)} then {field.value} else {absent}::{field.type.sql} end"


def insert(
    cursor: Cursor, table: Table, fields: Sequence[Field], rows: dict[int, bytes], id: str | None
) -> tuple[Refused, dict[int, str]]:
    """Also returns each row's `id`, which is SQL on the row `t`."""
    _stage(cursor, zip(rows, for_postgres(list(rows.values()), fields), strict=True))
    refused = _drop_misfits(cursor, fields)
    values = [_or_else(f, f"({f.column.default})") if f.column.default else f.value for f in fields]
    # RETURNING cannot name the source row, but yields the rows in the order in which they went in.
    statement = f"""
        insert into {table.sql} as t ({", ".join(f.column.sql for f in fields)})
        select {", ".join(values)} from pg_temp.retl_rows as s cross join lateral {unpacked(fields)}
        {f"order by s.n returning {id}" if id else ""}"""
    returned = _write(cursor, statement, len(rows) - len(refused))
    written = sorted(rows.keys() - refused.keys()) if id else []
    return refused, {n: row[0] for n, row in zip(written, returned, strict=True)}


def update(
    cursor: Cursor, table: Table, fields: Sequence[Field], rows: Sequence[tuple[int, Address, bytes]], id: str | None
) -> tuple[Refused, dict[int, str]]:
    """Also returns each row's `id`, which is SQL on the row `t`."""
    numbers, addresses, docs = zip(*rows, strict=True)
    _stage_addressed(cursor, zip(numbers, addresses, for_postgres(docs, fields), strict=True))
    refused = _drop_misfits(cursor, fields)
    values = ", ".join(_or_else(f, f"t.{f.column.sql}") for f in fields)
    statement = f"""
        update {table.sql} as t
        set ({", ".join(f.column.sql for f in fields)}) = (select {values} from {unpacked(fields)})
        from pg_temp.retl_rows as s where {_AT_ADDRESS} {f"returning s.n, {id}" if id else ""}"""
    return refused, dict(_write(cursor, statement, len(rows) - len(refused)))


def delete(cursor: Cursor, table: Table, addresses: set[Address]) -> None:
    _stage_addressed(cursor, ((0, address, b"{}") for address in addresses))
    _write(cursor, f"delete from {table.sql} as t using pg_temp.retl_rows as s where {_AT_ADDRESS}", len(addresses))
