"""Changes as the rows and lines of a file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.file.naming import FileName
from dbt_retl.destinations.builtin.file.settings import FileOptions
from dbt_retl.destinations.builtin.http.items import envelope, split_by_match
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.contract import Kind, SyncInfo

DIFF_COLUMNS: dict[str, Kind] = {
    "_change_id": "text",
    "_op": "text",
    "_match": "json",
    "_create": "boolean",
    "_omitted": "json",
}

# https://owasp.org/www-community/attacks/CSV_Injection
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠].", re.DOTALL)
# Neither can hold a name or an operator that makes a spreadsheet call anything.
_NUMBER = re.compile(r"[+-](?:[0-9][0-9,]*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?%?")
_PHONE = re.compile(r"\+ ?\(?[0-9][0-9 ()./-]*(?:(?<=[0-9]) ?(?:x|ext\.? ?)[0-9]+)?")


class Table:
    """The columns of a file, and each change as a row of them."""

    def __init__(self, sync: SyncInfo, options: FileOptions, file: FileName) -> None:
        self.whole = sync.mode == "full_refresh"
        fields = {**sync.fields, **{name: sync.fields.get(name, "unknown") for name in sync.match}}
        # With nothing else mapped, the file is a list of the match values.
        self._left_out = sync.match_only if self.whole and fields.keys() - sync.match_only else ()
        self._fields = {name: kind for name, kind in fields.items() if name not in self._left_out}
        self.columns = self._fields if self.whole else DIFF_COLUMNS | self._fields
        self._options = options
        self._format, self._delimiter = file.format, file.delimiter
        self._needs_quotes = re.compile(rf'[",;\t\r\n{re.escape(self._delimiter)}]|^\s|\s$|^$|^\\\.$')
        # Base64 can start with +, but has no brackets with which to call anything.
        self._escapes = [options.escape_formulas and kind != "binary" for kind in self.columns.values()]

    def _rows(self, changes: Sequence[Change]) -> Iterator[Iterable[Any]]:
        if self.whole:
            yield from (map(change.fields().get, self._fields) for change in changes)
            return
        for change in split_by_match(changes):
            deletes = change.op == "delete"
            values = change.match() if deletes else change.fields()
            omitted = [] if deletes else [name for name in self._fields if name not in values]
            create = None if deletes else not change.must_exist
            yield [change.change_id, change.op, change.match(), create, omitted or None, *map(values.get, self._fields)]

    def header(self) -> str:
        if self._format != "csv":
            return ""
        return "\ufeff" * self._options.bom + self._line(self.columns, repeat(self._options.escape_formulas))

    def lines(self, changes: Sequence[Change]) -> str:
        """For Parquet, each is a JSON array that `write_parquet` takes."""
        if self._format == "csv":
            return "".join(self._line(row, self._escapes) for row in self._rows(changes))
        if self._format == "jsonl":
            rows = self._objects(changes)
        else:
            rows = [exact_json.dumps(list(row)) for row in self._rows(changes)]
        # A line break in JSON text can only be layout, as a json column may keep.
        return "".join(row.replace("\n", " ").replace("\r", " ") + "\n" for row in rows)

    def _objects(self, changes: Sequence[Change]) -> list[str]:
        if not self.whole:
            return [envelope(change).decode() for change in split_by_match(changes)]
        if not self._left_out:
            return [change.fields_json for change in changes]
        return [exact_json.dumps({n: v for n, v in c.fields().items() if n not in self._left_out}) for c in changes]

    def _line(self, values: Iterable[Any], escapes: Iterable[bool]) -> str:
        # Many readers skip a blank line, which a lone null would be.
        return (self._delimiter.join(map(self._cell, values, escapes)) or '""') + "\r\n"

    def _cell(self, value: Any, escape: bool) -> str:
        """Null is an empty cell and '' is a quoted one, which the csv module cannot write before Python 3.12."""
        if value is None:
            return ""
        text = exact_json.as_text(value)
        if escape and isinstance(value, str) and _FORMULA.match(text):
            # Programs want a phone number as it is, but Excel would work +1-555-0100 out as a sum.
            harmless = not self._options.bom and (_NUMBER.fullmatch(text) or _PHONE.fullmatch(text))
            text = text if harmless else f"'{text}"
        return '"' + text.replace('"', '""') + '"' if self._needs_quotes.search(text) else text
