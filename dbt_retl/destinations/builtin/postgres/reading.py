"""Reads records, and tells a column's own spelling of a value from another value."""

from collections.abc import Sequence
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.postgres.catalog import Table, literal
from dbt_retl.destinations.builtin.postgres.connection import Database
from dbt_retl.destinations.builtin.postgres.search import Search
from dbt_retl.destinations.builtin.postgres.values import Field, for_postgres, unpacked
from dbt_retl.destinations.changes import BatchRefused, Change, Record

_AS_SENT = """
    set local timezone = 'UTC'; set local datestyle = 'ISO'; set local intervalstyle = 'iso_8601';
    set local bytea_output = 'hex'"""


def is_empty(database: Database, table: Table) -> bool:
    return not database.query(f"select from {table.sql} limit 1")


def records(
    database: Database, search: Search, changes: Sequence[Change], fields: Sequence[Field]
) -> list[list[Record]]:
    """For each change, the records under the first of its match values that has any, else under its ID."""
    ids = [Field(column)] if (column := search.table.id_column()) else []
    try:
        with database.transaction() as cursor:
            cursor.execute(_AS_SENT)
            hits = search.run(cursor, changes, [field.selected for field in (*fields, *ids)])
    except BatchRefused:
        # A value that its column cannot hold matches nothing, and must not fail the others.
        if len(changes) == 1:
            return [[]]
        halves = changes[: len(changes) // 2], changes[len(changes) // 2 :]
        return [found for half in halves for found in records(database, search, half, fields)]
    found: list[list[Record]] = [[] for _ in changes]
    first: dict[int, str | None] = {}
    for n, key, _, texts in hits:
        if first.setdefault(n, key) == key:
            values = {field.name: field.from_postgres(text) for field, text in zip(fields, texts, strict=False)}
            found[n].append(Record(ids[0].from_postgres(texts[-1]) if ids else None, values))
    return found


def as_stored(database: Database, field: Field, json: str) -> Any:
    """What `records` would give once this value has been written. Raises `BatchRefused` if it cannot be."""
    (doc,) = for_postgres([f"{{{exact_json.dumps(field.name)}:{json}}}".encode()], [field])
    ((text,),) = database.query(f"""{_AS_SENT};
        select {field.selected} from (
            select {field.value} as {field.column.sql}
            from (select {literal(doc.decode())}::jsonb as doc) as s cross join lateral {unpacked([field])}
        ) as t""")
    return field.from_postgres(text)
