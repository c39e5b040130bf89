"""One tab, and the calls of the Sheets API. Rows and columns count from 0."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dbt_retl.destinations.builtin.google_sheets.cells import Cell, typed
from dbt_retl.destinations.kit import Client, Fatal

Rows = Sequence[Sequence[Cell | None]]


class Refused(Fatal):
    """Sheets applied none of the request."""


def _letters(column: int) -> str:
    return (_letters(column // 26 - 1) if column > 25 else "") + chr(ord("A") + column % 26)


class Sheet:
    def __init__(self, http: Client, spreadsheet: str, title: str, listed: Sequence[Any] | None = None) -> None:
        """`listed` are the spreadsheet's tabs, where a reply has just given them."""
        self.http, self.spreadsheet, self.title = http, spreadsheet, title
        self.listed = self._call("?fields=sheets.properties", "sheets")["sheets"] if listed is None else listed
        # Sheets allows no two titles that differ only in case.
        tabs = {sheet["properties"]["title"].lower(): sheet["properties"] for sheet in self.listed}
        self._set_properties(tabs.get(title.lower(), {}))

    def other_tab(self, title: str) -> "Sheet":
        return Sheet(self.http, self.spreadsheet, title, self.listed)

    def _set_properties(self, properties: Mapping[str, Any]) -> None:
        self.exists, self.id = bool(properties), properties.get("sheetId", 0)
        grid = properties.get("gridProperties", {})
        self.height, self.width, self.frozen = (grid.get(n, 0) for n in ("rowCount", "columnCount", "frozenRowCount"))

    def fit(self, height: int, width: int, hidden: bool = False) -> None:
        """Makes or grows the tab. No larger than needed, as empty cells count towards the file's limit."""
        if not self.exists:
            grid = {"rowCount": max(height, 2), "columnCount": width, "frozenRowCount": 1}
            properties = {"title": self.title, "gridProperties": grid, "hidden": hidden}
            # The reply lists the other tabs too, which spares a large refresh a request.
            body = {"requests": [{"addSheet": {"properties": properties}}], "includeSpreadsheetInResponse": True}
            answer = self._call(":batchUpdate", "replies", json=body)
            self.listed = answer["updatedSpreadsheet"]["sheets"]
            self._set_properties(answer["replies"][0]["addSheet"]["properties"])
        elif growth := self.growth(height, width):
            self.edit(*growth)
            self.height, self.width = max(self.height, height), max(self.width, width)

    def drop(self) -> None:
        if self.exists:
            self.edit({"deleteSheet": {"sheetId": self.id}})
            self._set_properties({})

    def replace_with(self, other: "Sheet") -> None:
        """Takes the other tab's values in place of its own, and drops that tab, all in one step."""
        if not self.exists:
            shown = {"sheetId": other.id, "title": self.title, "hidden": False}
            self.edit({"updateSheetProperties": {"properties": shown, "fields": "title,hidden"}})
            return
        cells = {"startRowIndex": 0, "endRowIndex": other.height, "startColumnIndex": 0, "endColumnIndex": other.width}
        paste = {"source": {"sheetId": other.id, **cells}, "destination": {"sheetId": self.id, **cells}}
        self.edit(
            *self.growth(other.height, other.width),
            {"updateCells": {"range": {"sheetId": self.id}, "fields": "userEnteredValue"}},
            {"copyPaste": {**paste, "pasteType": "PASTE_VALUES"}},
            {"deleteSheet": {"sheetId": other.id}},
        )

    def growth(self, height: int, width: int) -> list[dict[str, Any]]:
        return [
            {"appendDimension": {"sheetId": self.id, "dimension": dimension, "length": length}}
            for dimension, length in (("ROWS", height - self.height), ("COLUMNS", width - self.width))
            if length > 0
        ]

    def edit(self, *edits: Any) -> None:
        """All of them take effect, or none."""
        self._call(":batchUpdate", "spreadsheetId", json={"requests": edits})

    def _call(self, path: str, expected_key: str, *parts: str, **options: Any) -> Any:
        reply = self.http.request("POST" if options else "GET", "{}" + path, self.spreadsheet, *parts, **options).json()
        # A reply of another shape fails here, and so confirms nothing.
        _ = reply[expected_key]
        return reply

    def _range(self, cells: str) -> str:
        return "'" + self.title.replace("'", "''") + f"'!{cells}"

    def read(self, cells: str) -> list[list[Cell]]:
        """Trailing empty cells and rows are left out."""
        path = "/values/{}?valueRenderOption=UNFORMATTED_VALUE&prettyPrint=false"
        return list(self._call(path, "range", self._range(cells)).get("values", [])) if self.exists else []

    def columns(self, first: int, last: int) -> list[list[Cell]]:
        return self.read(f"{_letters(first)}:{_letters(last)}")

    def everything(self) -> list[list[Cell]]:
        """In parts that fit a reply."""
        rows: list[list[Cell]] = []
        step = 3_000_000 // (self.width or 1)
        for top in range(0, self.height, step):
            if part := self.read(f"{top + 1}:{min(top + step, self.height)}"):
                rows += [[] for _ in range(top - len(rows))] + part
        return rows

    def write(self, blocks: Mapping[int, Rows], repeatable: bool = False) -> None:
        """Each block starts in the first column of the row that it is listed under. None skips a cell."""
        data = [{"range": self._range(f"A{top + 1}"), "values": rows} for top, rows in blocks.items()]
        self._call("/values:batchUpdate", "responses", json={"valueInputOption": "RAW", "data": data}, reads=repeatable)

    def append(self, rows: Iterable[Sequence[Cell | None]]) -> None:
        # Not `values:append`, which guesses where the table is, and after a gap starts in the wrong column.
        data = [{"values": [typed(cell) for cell in row]} for row in rows]
        self.edit({"appendCells": {"sheetId": self.id, "rows": data, "fields": "userEnteredValue"}})

    def delete(self, rows: set[int]) -> None:
        starts = sorted((row for row in rows if row - 1 not in rows), reverse=True)
        ends = sorted((row + 1 for row in rows if row + 1 not in rows), reverse=True)
        spans = [{"dimension": "ROWS", "startIndex": a, "endIndex": b} for a, b in zip(starts, ends, strict=True)]
        # Sheets refuses to delete the last row that is not frozen.
        least = self.frozen + len(rows) + 1
        self.edit(
            *self.growth(least, 0), *({"deleteDimension": {"range": {"sheetId": self.id, **span}}} for span in spans)
        )
        self.height = max(self.height, least) - len(rows)
