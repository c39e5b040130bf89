"""A tab as a table, with the field names in its first row. It serves one batch, as people move rows and columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.google_sheets.cells import Cell, key_text
from dbt_retl.destinations.builtin.google_sheets.sheet import Sheet
from dbt_retl.destinations.contract import SyncInfo
from dbt_retl.destinations.kit import Fatal
from dbt_retl.errors import nearest


def folded(name: str) -> str:
    return name.strip().casefold()


def key_of(sync: SyncInfo, values: Mapping[str, Any]) -> str:
    """One text for all the match fields. It is empty if any of them is."""
    parts = [key_text(values.get(name), sync.fields.get(name)) for name in sync.match]
    if not all(parts):
        return ""
    return parts[0] if len(parts) == 1 else exact_json.dumps(parts)


class Table:
    def __init__(self, sheet: Sheet, sync: SyncInfo, whole: bool = False) -> None:
        self.sheet, self.sync, self.whole = sheet, sync, whole
        self.grid = sheet.everything() if whole else sheet.read("1:1")
        self.header = [key_text(cell) for cell in next(iter(self.grid), [])]
        self._places: dict[str, int | None] = {}

    def place(self, name: str) -> int | None:
        """The column under this heading, in any letter case."""
        if name not in self._places:
            found = [place for place, heading in enumerate(self.header) if folded(heading) == folded(name)]
            if len(found) > 1:
                raise Fatal(f"The tab '{self.sheet.title}' has {len(found)} columns '{name}'. Keep one.")
            self._places[name] = found[0] if found else None
        return self._places[name]

    def rows(self, names: Iterable[str], afresh: bool = False) -> list[dict[str, Cell]]:
        """The filled cells of these columns, for each row. The header counts as an empty one."""
        places = {name: place for name in names if (place := self.place(name)) is not None}
        first, grid = 0, self.grid
        if places and (afresh or not self.whole):
            first = min(places.values())
            grid = self.sheet.columns(first, max(places.values()))
        return [
            {name: row[at] for name, place in places.items() if (at := place - first) < len(row) and row[at] != ""}
            for row in ([], *grid[1:])
        ]

    def keys(self, afresh: bool = False) -> dict[int, str]:
        """By row, where it has one."""
        rows = enumerate(self.rows(self.sync.match, afresh))
        return {number: key for number, row in rows if (key := key_of(self.sync, row))}

    def check_match(self) -> "Table":
        """Without its match column every row would look new, and be added a second time."""
        for name in self.sync.match:
            if self.header and self.place(name) is None:
                raise Fatal(
                    f"The first row of the tab '{self.sheet.title}' has no column '{name}' to match on. "
                    f"{nearest(name, filter(None, self.header))} Rename or add the column."
                )
        return self

    def add_columns(self, names: Iterable[str]) -> None:
        """Makes the tab and the columns that are missing."""
        if not (missing := [name for name in names if self.place(name) is None]):
            return
        sheet, start = self.sheet, len(self.header)
        # A column can hold someone's notes without having a heading.
        beyond = sheet.columns(start, sheet.width - 1) if start < sheet.width else []
        if beyond and not self.header:
            raise Fatal(f"The tab '{sheet.title}' holds data but its first row is empty. Put the headings there.")
        start += max(map(len, beyond), default=0)
        sheet.fit(0, start + len(missing))
        sheet.write({0: [[*[None] * start, *missing]]})
        self.header += [""] * (start - len(self.header)) + missing
        self._places.clear()

    def laid_out(self, cells: Mapping[str, Cell]) -> Sequence[Cell | None]:
        """A row, with None in the columns that it leaves alone."""
        placed = {place: cell for name, cell in cells.items() if (place := self.place(name)) is not None}
        return [placed.get(place) for place in range(max(placed) + 1)]
