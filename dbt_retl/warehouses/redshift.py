"""Redshift, opened through dbt-redshift so that every way to log in applies."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import redshift_connector
from dbt.adapters.redshift import RedshiftConnectionManager, RedshiftCredentials

from dbt_retl.destinations.contract import Kind
from dbt_retl.errors import WarehouseError
from dbt_retl.project.profile import Profile
from dbt_retl.warehouses.base import Params, without_values
from dbt_retl.warehouses.cloud import CloudWarehouse, inlined, open_through_dbt, read_ahead

_FETCH_ROWS = 1000
"""The most that a cluster of one node gives at a time."""
_NOT_ABOUT_DATA = ("0A", "25", "28", "3F", "40", "42", "53", "54", "55", "57")


def connect(profile: Profile, credentials: dict[str, Any]) -> "Redshift":
    return Redshift(profile.where, credentials | {"autocommit": True})


def _literal(value: Any) -> str:
    if isinstance(value, datetime):
        return f"cast('{value.astimezone(UTC).isoformat(' ')}' as timestamptz)"
    return "'" + value.replace("\\", "\\\\").replace("'", "''") + "'" if isinstance(value, str) else json.dumps(value)


def _cause(error: dict[str, str]) -> str:
    """An error about data can have any code, and quote a value in its message or its detail."""
    if error["M"].strip() == "1023":
        return "serializable isolation violation (error 1023)"
    return error["M"] if error["C"].startswith(_NOT_ABOUT_DATA) else without_values(error["M"])


class Redshift(CloudWarehouse):
    text_type = "varchar(65535)"
    longest_text = 65_535
    now = "cast(sysdate as timestamptz)"
    # A statement holds 16 MB, and each quote is doubled.
    longest_append = 4_000_000
    collisions = ("serializable isolation violation", "deadlock detected", "conflict with concurrent transaction")

    def __init__(self, where: str, credentials: dict[str, Any]) -> None:
        super().__init__(where)
        self._credentials = credentials
        self._turn = threading.RLock()
        _, self._connection = open_through_dbt(where, RedshiftConnectionManager, RedshiftCredentials, credentials)
        # No statement comes twice, as its values are in it.
        self._connection.max_prepared_statements = 0
        # `sysdate` is in the session's zone, where an hour can come twice.
        self.execute("set timezone to 'UTC'")

    def branch(self) -> Self:
        return type(self)(self._where, self._credentials)

    def close(self) -> None:
        with suppress(redshift_connector.Error, OSError):
            self._connection.close()

    def _fetch(self, sql: str, params: Params = ()) -> tuple[list[str], list[tuple[Any, ...]]]:
        with self._turn, self._connection.cursor() as cursor:
            try:
                cursor.execute(inlined(sql, params, _literal))
            except redshift_connector.ProgrammingError as error:
                raise WarehouseError(f"{self._where}: the warehouse failed: {_cause(error.args[0])}") from None
            finally:
                # The driver would keep the text of every statement for good.
                self._connection._caches.clear()
            names = [column[0] for column in cursor.description or ()]
            return names, list(map(tuple, cursor.fetchall())) if names else []

    def _stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        return read_ahead(self._pages(sql, params, rows))

    def _pages(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        """Through a cursor, as the driver holds all of a plain result in memory."""
        with self._turn:
            self._fetch("begin")
            try:
                self._fetch(f"declare retl cursor for {sql}", params)
                page: list[tuple[Any, ...]] = []
                while some := self._fetch(f"fetch forward {min(rows - len(page), _FETCH_ROWS)} from retl")[1]:
                    page += some
                    if len(page) == rows:
                        yield page
                        page = []
                if page:
                    yield page
            finally:
                self._fetch("rollback")

    def _append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        values = ", ".join(f"({', '.join(map(_literal, row))})" for row in rows)
        self._fetch(f"insert into {table} ({', '.join(columns)}) values {values}")

    def columns(self, database: str, schema: str, table: str) -> dict[str, str]:
        """As the macro `redshift__columns_of` finds them."""
        own = self._credentials.get("database") or self._credentials["dbname"]
        view, part, place = (
            ("svv_columns", "table_schema", "table_catalog")
            if database.lower() == own.lower()
            else ("svv_all_columns", "schema_name", "database_name")
        )
        _, rows = self.fetch(
            f"select {part}, table_name, column_name, data_type from {view} where {place} in (?, ?) "
            f"and {part} in (?, ?) and table_name in (?, ?) order by 1, 2, ordinal_position",
            [spelling for name in (database, schema, table) for spelling in (name, name.lower())],
        )
        return {name: type for *relation, name, type in rows if relation == list(rows[0][:2])}

    def as_text(self, value: str, kind: Kind) -> str:
        return {
            "boolean": f"case when {value} then 'true' when not {value} then 'false' end",
            "json": f"case when json_size({value}) <= {self.longest_text} then json_serialize({value}) end",
            "binary": f"from_varbyte(substring({value}, 1, 32000), 'hex')",
        }.get(kind) or super().as_text(value, kind)

    def folded(self, text: str) -> str:
        """`chr` gives a char, beside which a blank can be lost."""
        return f"lower(btrim({text}, ' \\t\\r\\n'))"
