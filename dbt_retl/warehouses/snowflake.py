"""Snowflake, opened through dbt-snowflake so that every way to log in applies."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

import snowflake.connector
from dbt.adapters.snowflake import SnowflakeConnectionManager, SnowflakeCredentials

from dbt_retl.errors import WarehouseError
from dbt_retl.project.profile import Profile
from dbt_retl.warehouses.base import Params
from dbt_retl.warehouses.cloud import TAG, CloudWarehouse, T, column_types, open_through_dbt

_NO_SUCH_OBJECT = 2003
_LONGEST_STATEMENT = 3600
_TYPES = {bool: "BOOLEAN", int: "FIXED", float: "REAL", str: "TEXT", datetime: "TIMESTAMP_TZ"}


def connect(profile: Profile, credentials: dict[str, Any]) -> "Snowflake":
    tag = f"{credentials.get('query_tag') or ''} {TAG}".strip()
    return Snowflake(profile.where, credentials | {"query_tag": tag, "client_session_keep_alive": True})


def _bound(params: Params) -> list[Any]:
    # A bare datetime would lose its zone, and be read in the session's.
    return [("TIMESTAMP_TZ", value) if isinstance(value, datetime) else value for value in params]


def _stored_name(name: str) -> str:
    return name[1:-1] if name.startswith('"') else name.upper()


class Snowflake(CloudWarehouse):
    now = "cast(current_timestamp as timestamp_tz)"
    collisions = ("deadlock", "number of waiters")

    def __init__(self, where: str, credentials: dict[str, Any]) -> None:
        super().__init__(where)
        self._credentials = credentials
        _, self._connection = open_through_dbt(where, SnowflakeConnectionManager, SnowflakeCredentials, credentials)
        # The server then binds values, so any number of rows is one statement. The adapter passes on neither setting,
        # and without the second the driver waits out an outage for ever.
        self._connection._paramstyle = "qmark"
        self._connection._network_timeout = self._connection._network_timeout or _LONGEST_STATEMENT

    def branch(self) -> Self:
        return type(self)(self._where, self._credentials)

    def close(self) -> None:
        with suppress(snowflake.connector.Error):
            self._connection.close()

    def _execute(self, sql: str, params: Params = ()) -> Any:
        return self._connection.cursor().execute(sql, _bound(params) or None)

    def _fetch(self, sql: str, params: Params) -> tuple[list[str], list[tuple[Any, ...]]]:
        with self._execute(sql, params) as cursor:
            return [column.name for column in cursor.description], cursor.fetchall()

    def _stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        with self._execute(sql, params) as cursor:
            while page := cursor.fetchmany(rows):
                yield page

    def _append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        sql = f"insert into {table} ({', '.join(columns)}) values ({', '.join('?' * len(columns))})"
        # The driver would send a column with any null in it as text, and an instant's text is not one that SQL reads.
        types = column_types(rows, _TYPES)
        with self._connection.cursor() as cursor:
            cursor.executemany(sql, [list(zip(types, row, strict=True)) for row in rows])

    def columns(self, database: str, schema: str, table: str) -> dict[str, str]:
        return self._in_database(database, lambda place: self._columns_in(place, schema, table)) or {}

    def _in_database(self, database: str, read: Callable[[str], T]) -> T | None:
        """Whether the project quotes its relations is not known here."""
        for place in dict.fromkeys((_stored_name(database), database)):
            try:
                return read(self.quote(place))
            except WarehouseError as error:
                if getattr(error.__cause__, "errno", None) != _NO_SUCH_OBJECT:
                    raise
        return None

    def _columns_in(self, database: str, schema: str, table: str) -> dict[str, str]:
        _, rows = self.fetch(
            "select table_schema, table_name, column_name, data_type, numeric_precision, numeric_scale "
            f"from {database}.information_schema.columns where table_schema in (?, ?) "
            "and table_name in (?, ?) order by table_schema, table_name, ordinal_position",
            (_stored_name(schema), schema, _stored_name(table), table),
        )
        return {
            name: f"NUMBER({precision},{scale})" if type == "NUMBER" else type
            for *relation, name, type, precision, scale in rows
            if relation == list(rows[0][:2])
        }

    def schemas_with(self, database: str, table: str) -> list[tuple[str, str]]:
        sql = "select table_catalog, table_schema from {}.information_schema.tables where table_name = ?"
        return self._in_database(database, lambda place: self.fetch(sql.format(place), (_stored_name(table),))[1]) or []

    def contains(self, text: str) -> str:
        return f"contains({text}, ?)"

    def shown_name(self, column: str, columns: Collection[str]) -> str:
        return column.lower() if column.isupper() and column.lower() not in columns else column
