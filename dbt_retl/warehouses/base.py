"""What the runner needs of a warehouse. Statements take `?` for their parameters, and each commits by itself."""

import os
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any, ClassVar, Self

from dbt_retl.destinations.contract import Kind
from dbt_retl.errors import RetlError

Params = Sequence[Any]
Row = dict[str, Any]
Hold = Callable[[str], AbstractContextManager["Lock"]]
"""Holds one name against all other runners, or raises `Busy`."""


class Busy(RetlError):
    """Another runner holds the sync."""


class Lock(ABC):
    taken_at: float
    """By `time.monotonic`. What was read before then may have been changed by the last holder."""
    handover_seconds: ClassVar[float] = 0
    """How long a runner that lost the lock may go on believing that it holds it."""

    @abstractmethod
    def confirm(self) -> None:
        """Raises `WarehouseError` if another runner may hold it by now."""


def this_runner() -> str:
    return f"dbt-retl pid {os.getpid()} on {socket.gethostname()}"


def without_values(error: str) -> str:
    """An error about data can quote a value of a column that is only ever sent hashed."""
    return re.sub(r"""(?s):? ?(["'].*["']|[^ ]*[0-9@][^ ]*)""", "", error)


class Warehouse(ABC):
    """One connection. Its methods may be called from any thread, and raise `WarehouseError`."""

    checkpoint_seconds: ClassVar[float] = 0.25
    cheap_statements: ClassVar[bool] = True
    """If so a plan is read a page at a time. If not, in long streams, and bookkeeping is done for all syncs at once."""
    hook_sees_errors: ClassVar[bool] = False
    """Its SQL can catch an error, so a blocked plan has the text."""
    needs_compacting: ClassVar[bool] = False
    text_type: ClassVar[str] = "text"
    longest_text: ClassVar[int] = 0
    """The bytes that one stored text can have, where that is few enough to matter."""
    trim: ClassVar[str] = "trim"
    """The function that takes a text, and then the characters to take off its ends."""
    random: ClassVar[str] = "random()"
    now: ClassVar[str] = "current_timestamp"
    """The warehouse's clock, in the type of the stored instants."""

    @abstractmethod
    def branch(self) -> Self:
        """Another connection to the same place, for a sync that runs beside others."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def fetch(self, sql: str, params: Params = ()) -> tuple[list[str], list[tuple[Any, ...]]]:
        """Runs and commits one statement. Returns its column names and rows, if it has any."""

    @abstractmethod
    def stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        """A large result in pages. With `cheap_statements`, nothing else is run until it ends."""

    @abstractmethod
    def append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Adds rows in bulk, all or none. Only rows of over half a megabyte in all may go in parts."""

    @abstractmethod
    def locks(self, schema: str, names: Collection[str]) -> AbstractContextManager[Hold]:
        """The means to hold any of the names, against the runners that use this schema."""

    @contextmanager
    def lock(self, schema: str, name: str) -> Iterator[Lock]:
        with self.locks(schema, [name]) as hold, hold(name) as lock:
            yield lock

    def execute(self, sql: str, params: Params = ()) -> None:
        """Runs a statement that writes."""
        self.fetch(sql, params)

    def compact(self, table: str) -> None:
        """Joins a table's small files, and drops those of old versions. Most warehouses do that themselves."""
        raise NotImplementedError

    def lookup(self, sql: str, params: Params = ()) -> list[Row]:
        """A `query` that touches few rows of large tables."""
        return self.query(sql, params)

    def query(self, sql: str, params: Params = ()) -> list[Row]:
        return as_rows(*self.fetch(sql, params))

    def columns(self, database: str, schema: str, table: str) -> dict[str, str]:
        """Name to SQL type, in order. Empty if there is no such relation."""
        _, rows = self.fetch(
            "select column_name, data_type from information_schema.columns where lower(table_catalog) = ? "
            "and lower(table_schema) = ? and lower(table_name) = ? order by ordinal_position",
            (database.lower(), schema.lower(), table.lower()),
        )
        return dict(rows)

    def schemas_with(self, database: str, table: str) -> list[tuple[str, str]]:
        """The database and name of each schema in which this login can see such a table."""
        sql = "select table_catalog, table_schema from information_schema.tables where table_name = ?"
        return self.fetch(sql, (table,))[1]

    def all_rows(self, node: Mapping[str, Any]) -> str:
        """A model as a query's `from` takes it, like the macro of this name."""
        return str(node["relation_name"])

    def shown_name(self, column: str, columns: Collection[str]) -> str:
        """One of a relation's `columns` as the macro `columns_of` names it."""
        return column

    def as_text(self, value: str, kind: Kind) -> str:
        return f"cast({value} as {self.text_type})"

    def as_payload(self, text: str) -> str:
        """SQL for a text that may just as well be fetched as its UTF-8."""
        return text

    def can_store(self, text: str | None) -> bool:
        return not (self.longest_text and text and len(text.encode(errors="replace")) > self.longest_text)

    def folded(self, text: str) -> str:
        """The macro `folded`, for the runner's own statements."""
        return f"lower({self.trim}({text}, ' ' || chr(9) || chr(13) || chr(10)))"

    def bytewise(self, text: str) -> str:
        """The text for a sort whose order does not matter, which is quicker without a language's rules."""
        return text

    def contains(self, text: str) -> str:
        """Whether the text has the next parameter in it."""
        return f"strpos({text}, ?) > 0"

    def quote(self, identifier: str) -> str:
        return '"' + identifier.replace('"', '""') + '"'

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def as_rows(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[Row]:
    """With lower-case keys, and times in UTC whatever the session's zone."""
    return [
        {
            name.lower(): cell.astimezone(UTC) if isinstance(cell, datetime) else cell
            for name, cell in zip(names, row, strict=True)
        }
        for row in rows
    ]
