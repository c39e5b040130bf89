"""What Trino and Databricks share: tables that are files, and results that a server drops if they are left waiting."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from dbt_retl.warehouses.base import Params
from dbt_retl.warehouses.cloud import CloudWarehouse, column_types, read_ahead


class Lakehouse(CloudWarehouse):
    needs_compacting = True
    types: ClassVar[Mapping[type, str]]
    json_rows: ClassVar[str]
    """Makes a row with one array of texts out of each array in its parameter."""
    first_index: ClassVar[int]

    @abstractmethod
    def _pages(self, sql: str, params: Params, rows: int, names: list[str]) -> Iterator[list[tuple[Any, ...]]]:
        """Adds the columns' names to `names` by the time that it ends."""

    def _fetch(self, sql: str, params: Params) -> tuple[list[str], list[tuple[Any, ...]]]:
        names: list[str] = []
        return names, [row for page in self._pages(sql, params, 10_000, names) for row in page]

    def _stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        return read_ahead(self._pages(sql, params, rows, []))

    def _append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """As one text, since each cell of a `values` list is planned by itself."""
        types = enumerate(column_types(rows, self.types), self.first_index)
        cells = ", ".join(f"cast(cells[{place}] as {type})" for place, type in types)
        self._fetch(
            f"insert into {table} ({', '.join(columns)}) select {cells} from {self.json_rows} as given (cells)",
            (json.dumps(rows, default=self._instant, separators=(",", ":")),),
        )

    @staticmethod
    @abstractmethod
    def _instant(value: Any) -> str: ...
