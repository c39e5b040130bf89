"""A full refresh. Rows wait in a temporary file, so that a run that is cut short leaves the tab as it was."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from tempfile import SpooledTemporaryFile
from zlib import crc32

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.google_sheets.cells import Cell
from dbt_retl.destinations.builtin.google_sheets.sheet import Refused, Sheet
from dbt_retl.destinations.kit import Client, Fatal

log = logging.getLogger(__name__)

REQUEST_BYTES = 1_900_000
MOST_CELLS = 10_000_000


class Refresh:
    def __init__(self, names: Sequence[str]) -> None:
        self.file = SpooledTemporaryFile(max_size=8_000_000)  # noqa: SIM115
        self._names, self._count, self._size = names, 0, 0
        self.add({name: name for name in names})

    def add(self, cells: Mapping[str, Cell]) -> None:
        self._size += self.file.write(exact_json.dumps([cells.get(name, "") for name in self._names]).encode() + b"\n")
        self._count += 1
        if self._count * len(self._names) > MOST_CELLS:
            raise Fatal(f"The rows need over {MOST_CELLS:,} cells, a spreadsheet's limit. Send fewer.")

    def publish(self, http: Client, spreadsheet: str, title: str) -> None:
        """The tab itself stays and is never empty, so references to it hold."""
        staging = Sheet(http, spreadsheet, f"retl staging {crc32(title.lower().encode())}", listed=())
        if self._size > REQUEST_BYTES:
            with suppress(Refused):
                staging.fit(self._count, len(self._names), hidden=True)
        if staging.exists:
            sheet = staging.other_tab(title)
        else:
            sheet = Sheet(http, spreadsheet, title)
            staging = sheet.other_tab(staging.title)
            # A run that was killed may have left one.
            staging.drop()
        takes_several_requests = any(islice(self._blocks(sheet), 1, 2))
        if takes_several_requests:
            try:
                self._write(staging, hidden=True)
                return sheet.replace_with(staging)
            except Refused as error:
                # As when there is no room for a second copy, or a filter hides rows.
                log.warning("The tab '%s' is written in several steps, as Sheets refused one: %s", title, error)
        staging.drop()
        self._write(sheet)

    def _write(self, sheet: Sheet, hidden: bool = False) -> None:
        sheet.fit(self._count, len(self._names), hidden)
        for top, rows in self._blocks(sheet):
            sheet.write({top: rows}, repeatable=True)

    def _blocks(self, sheet: Sheet) -> Iterator[tuple[int, list[list[Cell]]]]:
        """The whole grid, a request at a time. Empty text clears what the new rows do not cover."""
        self.file.seek(0)
        top, size = 0, 0
        rows: list[list[Cell]] = []
        for line in chain(self.file, repeat(b"[]\n", sheet.height - self._count)):
            row = exact_json.loads(line)
            padding = [""] * (sheet.width - len(row))
            cost = len(line) + len('"",') * len(padding)
            if rows and size + cost > REQUEST_BYTES:
                yield top, rows
                top, size, rows = top + len(rows), 0, []
            rows.append(row + padding)
            size += cost
        yield top, rows
