"""Postgres. It connects as dbt-postgres does, but without the second or two that importing dbt takes.

Nothing outlasts a transaction, neither a setting nor a lock, so a pooler in transaction mode may stand in between.
"""

import hashlib
import io
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, Self

import psycopg2
from psycopg2.errors import LockNotAvailable
from psycopg2.extensions import BYTES, quote_ident

from dbt_retl.errors import WarehouseError
from dbt_retl.project.profile import Profile
from dbt_retl.warehouses.base import Busy, Hold, Lock, Params, Row, Warehouse, as_rows, this_runner, without_values

_ALIASES = {"pass": "password", "database": "dbname"}
_PASSED_ON = (
    *("host", "port", "user", "password", "dbname", "connect_timeout", "keepalives_idle"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert"),
)
_COPY_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
_CSTRING = 2275
_LOCK_CLASS = 1919251564
# No nested loops, as tables may have no statistics yet.
_FOR_JOINS = """
    set local enable_nestloop = off; set local enable_mergejoin = off;
    select set_config('work_mem', '64MB', true) where pg_size_bytes(current_setting('work_mem')) < 64 * 1024 * 1024;
"""
# The keepalives make the server notice a runner behind a dead host. The wait is for a killed runner's backend to go.
_TAKE_LOCK = """
    set local tcp_keepalives_idle = 30; set local tcp_keepalives_interval = 10; set local tcp_keepalives_count = 3;
    select set_config(name, '0', true) from pg_settings
    where name in ('idle_in_transaction_session_timeout', 'transaction_timeout', 'statement_timeout');
    set local application_name = %s; set local lock_timeout = 750; select pg_advisory_xact_lock(%s, %s)
"""


def connect(profile: Profile, credentials: dict[str, Any]) -> "Postgres":
    return Postgres(profile.where, {_ALIASES.get(key, key): value for key, value in credentials.items()})


def _cell(value: Any) -> str:
    return "\\N" if value is None else value.translate(_COPY_ESCAPES) if isinstance(value, str) else str(value)


def _run(cursor: Any, sql: str, params: Params) -> None:
    cursor.execute(*((sql.replace("%", "%%").replace("?", "%s"), params) if params else (sql,)))


def _cause(error: psycopg2.Error) -> str:
    cause = " ".join(str(error.diag.message_primary or error).split())
    return without_values(cause) if (error.pgcode or "").startswith(("22", "P0")) else cause


class Postgres(Warehouse):
    hook_sees_errors = True

    def __init__(self, where: str, credentials: dict[str, Any]) -> None:
        self._where = where
        self._credentials = credentials
        self._turn = threading.RLock()
        # The role is unquoted, as dbt-postgres does it.
        self._settings = "set local jit = off; " + (
            f"set local role {role}; " if (role := credentials.get("role")) else ""
        )
        self._connection = self._connect()
        self._connection.string_types[_CSTRING] = BYTES

    def _connect(self) -> Any:
        given = {key: self._credentials[key] for key in _PASSED_ON if self._credentials.get(key)}
        defaults = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000, "client_encoding": "utf8"}
        try:
            return psycopg2.connect(**{**defaults, **given})
        except psycopg2.Error as error:
            raise WarehouseError(
                f"{self._where}: cannot connect to the warehouse: {_cause(error)} Check the profile with `dbt debug`."
            ) from None

    def branch(self) -> Self:
        return type(self)(self._where, self._credentials)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _cursor(self, *, autocommit: bool) -> Iterator[Any]:
        try:
            with self._turn:
                self._connection.autocommit = autocommit
                with self._connection.cursor() as cursor:
                    yield cursor
        except psycopg2.Error as error:
            raise WarehouseError(f"{self._where}: the warehouse failed: {_cause(error)}") from None

    @contextmanager
    def _transaction(self, settings: str = "") -> Iterator[Any]:
        with self._cursor(autocommit=False) as cursor, self._connection:
            cursor.execute(self._settings + settings)
            yield cursor

    def execute(self, sql: str, params: Params = ()) -> None:
        # The commit is a step of its own, so that the write of a runner which has died meanwhile never lands.
        with self._transaction(_FOR_JOINS) as cursor:
            _run(cursor, sql, params)

    def fetch(
        self, sql: str, params: Params = (), settings: str = _FOR_JOINS
    ) -> tuple[list[str], list[tuple[Any, ...]]]:
        # Statements that are sent together are one transaction, and take one round trip in place of four.
        with self._cursor(autocommit=True) as cursor:
            _run(cursor, self._settings + settings + sql, params)
            return (
                ([column.name for column in cursor.description], cursor.fetchall()) if cursor.description else ([], [])
            )

    def lookup(self, sql: str, params: Params = ()) -> list[Row]:
        return as_rows(*self.fetch(sql, params, settings=""))

    def stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        with self._transaction(_FOR_JOINS), self._connection.cursor("retl") as cursor:
            _run(cursor, sql, params)
            while page := cursor.fetchmany(rows):
                yield page

    def append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        # Most cells repeat from row to row.
        cell = lru_cache(None, typed=True)(_cell)
        lines = io.StringIO("".join("\t".join(map(cell, row)) + "\n" for row in rows))
        with self._transaction() as cursor:
            cursor.copy_expert(f"copy {table} ({', '.join(columns)}) from stdin", lines)

    def locks(self, schema: str, names: Collection[str]) -> AbstractContextManager[Hold]:
        return nullcontext(partial(self._hold, schema))

    @contextmanager
    def _hold(self, schema: str, name: str) -> Iterator[Lock]:
        """The lock is that of a transaction, which stays open on a connection of its own."""
        key = int.from_bytes(hashlib.sha256(f"{schema}.{name}".encode()).digest()[:4]) >> 1
        with closing(self._connect()) as connection:
            # At this level an open transaction holds no snapshot, and so does not hinder vacuum.
            connection.isolation_level = "READ COMMITTED"
            try:
                connection.cursor().execute(_TAKE_LOCK, (this_runner(), _LOCK_CLASS, key))
            except LockNotAvailable:
                connection.rollback()
                raise Busy(self._holder(key)) from None
            except psycopg2.Error as error:
                raise WarehouseError(f"{self._where}: the warehouse failed: {_cause(error)}") from None
            lock = _TransactionLock(connection, name)
            try:
                yield lock
            finally:
                lock.release()

    def _holder(self, key: int) -> str:
        _, holders = self.fetch(
            "select application_name from pg_locks join pg_stat_activity using (pid) where granted and "
            "locktype = 'advisory' and classid = ? and objid = ? and datname = current_database()",
            (_LOCK_CLASS, key),
        )
        return str(holders[0][0]) if holders else "another runner"

    def columns(self, database: str, schema: str, table: str) -> dict[str, str]:
        # information_schema leaves materialized views out. Like the hook, this takes an unknown type as text.
        _, rows = self.fetch(
            "select attname, case when typcategory in ('E', 'I', 'R', 'V', 'G') then 'text' else "
            "format_type(coalesce(nullif(typbasetype, 0), atttypid), null) end from pg_attribute "
            "join pg_type on pg_type.oid = atttypid where attrelid = to_regclass(?) and attnum > 0 "
            "and not attisdropped order by attnum",
            (f"{self.quote(schema)}.{self.quote(table)}",),
        )
        return dict(rows)

    def schemas_with(self, database: str, table: str) -> list[tuple[str, str]]:
        sql = "select current_database(), nspname from pg_class join pg_namespace as n on n.oid = relnamespace"
        return self.fetch(f"{sql} where relname = ?", (table,), settings="")[1]

    def as_payload(self, text: str) -> str:
        """No column can be a `cstring`, so the connection can leave that type undecoded."""
        return f"textout({text})"

    def bytewise(self, text: str) -> str:
        return f'{text} collate "C"'

    def quote(self, identifier: str) -> str:
        return quote_ident(identifier, self._connection)


class _TransactionLock(Lock):
    handover_seconds = 0.25

    def __init__(self, connection: Any, name: str) -> None:
        self._connection = connection
        self._name = name
        self._turn = threading.Lock()
        self.taken_at = self._confirmed_at = time.monotonic()

    def confirm(self) -> None:
        with self._turn:
            # Asking each time would cost a round trip for every request.
            if (now := time.monotonic()) - self._confirmed_at < self.handover_seconds:
                return
            try:
                self._connection.cursor().execute("select 1")
            except psycopg2.Error as error:
                raise WarehouseError(
                    f"the lock on {self._name} was lost with its connection ({_cause(error)}), so another runner may "
                    "hold it now and this one has stopped. Run again to send the rest."
                ) from None
            self._confirmed_at = now

    def release(self) -> None:
        """A pooler would close a server connection that is handed back in a transaction."""
        with self._turn, suppress(psycopg2.Error):
            self._connection.rollback()
