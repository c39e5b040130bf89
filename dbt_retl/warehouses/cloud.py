"""What the warehouses on many machines share: dear statements, a lease for a lock, and writes that can collide."""

import json
import logging
import pickle
import random
import re
import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

from dbt_retl.errors import WarehouseError
from dbt_retl.warehouses.base import Hold, Params, Warehouse
from dbt_retl.warehouses.lease import Lease

T = TypeVar("T")
log = logging.getLogger(__name__)

TAG = "dbt_retl"
_COLLISION_SECONDS = 45
"""A write that is tried again must land within the part of a lease that is not trusted."""


def open_through_dbt(where: str, manager: Any, credentials_class: Any, written: dict[str, Any]) -> tuple[Any, Any]:
    """The adapter's credentials, and the driver's connection that it opens with them."""
    from dbt.adapters.contracts.connection import Connection

    try:
        credentials = credentials_class.from_dict(credentials_class.translate_aliases(written))
        connection = Connection(type=credentials.type, name=TAG, credentials=credentials)
        return credentials, manager.open(connection).handle
    except Exception as error:
        raise WarehouseError(
            f"{where}: cannot connect to the warehouse: {_one_line(error)} Check the profile with `dbt debug`."
        ) from None


def inlined(sql: str, params: Params, literal: Callable[[Any], str]) -> str:
    """For a driver that limits parameters, or cannot type them."""
    values = iter(params)
    return re.sub(r"\?", lambda _: literal(next(values)), sql) if params else sql


def column_types(rows: Sequence[Sequence[Any]], names: Mapping[type, str]) -> list[str]:
    """Each column has a value in some row."""
    return [names[type(next(cell for cell in cells if cell is not None))] for cells in zip(*rows, strict=True)]


def read_ahead(pages: Iterable[T]) -> Iterator[T]:
    """A server may drop a result that a slow destination leaves waiting, so it goes into a file with no name first."""
    with tempfile.TemporaryFile() as file:
        for page in pages:
            pickle.dump(page, file)
        end = file.tell()
        file.seek(0)
        while file.tell() < end:
            yield pickle.load(file)


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


class CloudWarehouse(Warehouse):
    checkpoint_seconds = 30
    cheap_statements = False
    lease_seconds: ClassVar[int] = 300
    longest_append: ClassVar[int] = 0
    """Where a statement's length is limited, how many bytes of rows, as JSON, go into one."""
    collisions: ClassVar[tuple[str, ...]]
    """Words of the errors that say that a write met another, or a rate limit, and was undone."""

    def __init__(self, where: str) -> None:
        self._where = where

    @abstractmethod
    def _fetch(self, sql: str, params: Params) -> tuple[list[str], list[tuple[Any, ...]]]: ...

    @abstractmethod
    def _stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]: ...

    @abstractmethod
    def _append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def fetch(self, sql: str, params: Params = ()) -> tuple[list[str], list[tuple[Any, ...]]]:
        log.debug("SQL: %s", _one_line(sql))
        return self._with_retries(lambda: self._fetch(sql, params))

    def stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        log.debug("SQL: %s", _one_line(sql))
        with self._translating():
            yield from self._stream(sql, params, rows)

    def append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Columns that are null throughout are left out, as a driver cannot tell their type."""
        log.debug("SQL: append %d rows to %s", len(rows), table)
        filled = [place for place in range(len(columns)) if any(row[place] is not None for row in rows)]
        cells = [[row[place] for place in filled] for row in rows]
        for part in self._parts(cells):
            self._with_retries(partial(self._append, table, [columns[place] for place in filled], part))

    def _parts(self, rows: list[list[Any]]) -> Iterator[list[list[Any]]]:
        start = size = 0
        for place, row in enumerate(rows if self.longest_append else ()):
            width = len(json.dumps(row, default=str).encode())
            if place > start and size + width > self.longest_append:
                yield rows[start:place]
                start, size = place, 0
            size += width
        yield rows[start:]

    def _with_retries(self, action: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + _COLLISION_SECONDS, 1.0
        while True:
            try:
                with self._translating():
                    return action()
            except WarehouseError as error:
                if time.monotonic() > deadline or not any(words in str(error).lower() for words in self.collisions):
                    raise
                log.debug("Trying again: %s", error)
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, 10)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except WarehouseError:
            raise
        # The drivers let through the errors of their HTTP and login libraries, which have no common base.
        except Exception as error:
            raise WarehouseError(f"{self._where}: the warehouse failed: {_one_line(error)}") from error

    @contextmanager
    def locks(self, schema: str, names: Collection[str]) -> Iterator[Hold]:
        with ExitStack() as stack:
            own = stack.enter_context(self.branch()) if names else self
            lease = Lease(own, f"{schema}._retl_leases", names, self.lease_seconds)
            yield (stack.enter_context(lease) if names else lease).hold
