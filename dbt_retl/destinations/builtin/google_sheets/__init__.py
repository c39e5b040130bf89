"""Google Sheets: a tab of a spreadsheet, with the field names in its first row."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.builtin.google_sheets import edits
from dbt_retl.destinations.builtin.google_sheets.cells import Cells, key_text
from dbt_retl.destinations.builtin.google_sheets.refresh import REQUEST_BYTES, Refresh
from dbt_retl.destinations.builtin.google_sheets.sheet import Refused, Sheet
from dbt_retl.destinations.builtin.google_sheets.table import Table, folded, key_of
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.google_auth import GoogleSettings
from dbt_retl.destinations.kit import Outcome, Record, Row, all_succeeded
from dbt_retl.destinations.kit.client import reading_replies

CHANGE_ID = "retl_change_id"
"""The column by which `append_only` knows the rows that it has added. Sheets has no idempotency key."""


def _spreadsheet_id(text: str) -> str:
    if found := re.fullmatch(r"(?:https://\S+?/d/(?!e/))?([\w-]+)(?:[/?#]\S*)?", text.strip(), re.ASCII):
        return found[1]
    raise ValueError("must be the spreadsheet's address as the browser shows it, or the ID in it")


class GoogleSheetsSettings(GoogleSettings):
    spreadsheet: Annotated[str, AfterValidator(_spreadsheet_id)]
    """The spreadsheet's ID or address."""
    base_url: kit.SecretUrl | None = None
    """The address of the Sheets API, if it is not Google's own."""


class Tab(kit.Resource[GoogleSheetsSettings, kit.Options]):
    """Its outcomes hold no IDs, as rows move."""

    _table: Table
    """What the batch was looked up in."""
    _whole = False
    """Whether the next look-up should read every column, as changing rows needs."""
    _refresh: Refresh | None = None

    def table(self, whole: bool = False) -> Table:
        return Table(Sheet(self.http, self.settings.spreadsheet, self.object), self.sync, whole)

    def has(self, method: str) -> bool:
        return super().has(method) and (method != "find" or self.sync.mode not in ("append_only", "full_refresh"))

    def problems(self) -> Iterator[str]:
        if len(self.object) > 100:
            yield "`object` names the tab, in at most 100 characters. Shorten it."
        names = Counter(map(folded, [*self.sync.fields, CHANGE_ID]))
        for name in (name for name, count in names.items() if count > 1):
            yield f"two columns would be called '{name}', as headings match in any letter case. Rename one."
        yield from self.settings.key_problems()

    def describe(self) -> list[kit.FieldInfo] | None:
        """None for a tab that the first write will make or head."""
        table = self.table().check_match() if self.has("find") else self.table()
        mapped = {folded(name): name for name in self.sync.fields}
        names = [mapped.get(folded(heading), heading) for heading in table.header if heading not in ("", CHANGE_ID)]
        return [kit.FieldInfo(name, matchable=True) for name in names] or None

    def limits_for(self, changes: int) -> kit.Limits:
        # Each appended cell adds about 40 bytes to a request, which Google wants under 2 MB.
        return replace(GoogleSheets.limits, rows=max(1, min(25_000 // (len(self.sync.fields) + 3), 5000)))

    def values_for(self, field: str) -> Cells:
        return Cells(spec=".15g" if field in self.sync.match else "")

    def identity(self, key: kit.Key, value: Any) -> str:
        return key_text(value, self.sync.fields.get(key.name))

    def prepare(self, row: Row) -> None:
        change = row.change = row.change._replace(found=None)
        # The first test spares most rows the second.
        if len(change.fields_json) > REQUEST_BYTES // 8 and len(exact_json.dumps(row.fields).encode()) > REQUEST_BYTES:
            raise kit.Invalid(f"the row is over {REQUEST_BYTES:,} bytes, a request's limit. Send less.")
        # The kit matches on one value, so several match fields become one.
        *row.former, row.key = (key_of(self.sync, known) for known in change.known_as())
        if change.op != "insert":
            self._whole = True

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[tuple[str, Record]]:
        self._table = self.table(self._whole).check_match()
        return self.records(self._table, set(values), fields)

    def records(self, table: Table, keys: set[str], fields: Sequence[str]) -> Iterator[tuple[str, Record]]:
        names = [*self.sync.match, *fields]
        for number, cells in enumerate(table.rows(names), 1):
            if (key := key_of(self.sync, cells)) and key in keys:
                yield key, Record(number, {name: cells.get(name) for name in names})

    def _whole_table(self) -> Table:
        self._whole = True
        if not self._table.whole:
            self._table = self.table(whole=True).check_match()
        return self._table

    def create(self, rows: list[Row]) -> Outcome:
        self._whole = False
        self._table.add_columns(self.sync.fields)
        self._table.sheet.append(self._table.laid_out(row.fields) for row in rows)
        return all_succeeded(rows)

    def update(self, rows: list[Row]) -> Iterator[Outcome]:
        table = self._whole_table()
        table.add_columns(self.sync.fields)
        there = set(table.keys().values())
        edits.write(table, {row.key: row.attributes for row in rows})
        yield from (row.missing() for row in rows if row.key not in there)
        yield all_succeeded(row for row in rows if row.key in there)

    def rename(self, rows: list[Row]) -> Outcome:
        match = self.sync.match
        edits.write(self._whole_table(), {row.old_key: {name: row.fields[name] for name in match} for row in rows})
        return all_succeeded(rows)

    def delete(self, rows: list[Row]) -> Outcome:
        edits.delete(self._whole_table(), {key_of(self.sync, row.record.fields) for row in rows if row.record})
        return all_succeeded(rows)

    def append(self, rows: list[Row]) -> Outcome:
        table = self.table()
        doubted = any(row.change.in_doubt for row in rows)
        there = {cells.get(CHANGE_ID) for cells in table.rows([CHANGE_ID])} if doubted else set()
        if new := [{**row.fields, CHANGE_ID: row.change_id} for row in rows if row.change_id not in there]:
            table.add_columns([*self.sync.fields, CHANGE_ID])
            table.sheet.append(map(table.laid_out, new))
        return all_succeeded(rows)

    def begin(self) -> None:
        self._refresh = Refresh(list(self.sync.fields)) if self.destination.staged() else None

    def refresh(self, rows: list[Row]) -> Outcome:
        assert self._refresh
        for row in rows:
            self._refresh.add(row.fields)
        return all_succeeded(rows)

    def commit(self) -> None:
        if self._refresh:
            self._refresh.publish(self.http, self.settings.spreadsheet, self.object)

    def close(self) -> None:
        if self._refresh:
            self._refresh.file.close()


class GoogleSheets(kit.ResourceDestination[GoogleSheetsSettings, kit.Options]):
    resources = {"{tab}": Tab}
    modes = ("upsert", "mirror", "update_only", "append_only", "full_refresh")
    # https://developers.google.com/workspace/sheets/api/limits. Rows are written by number, so batches go
    # one at a time, and the timeout outlasts Google's 180 s lest a repeat overtake the first attempt.
    limits = kit.Limits(rows=5000, bytes=800_000, rate="60/min", concurrency=1, timeout=200)
    composite_match = True
    open_schema = True
    resource: Tab

    def base_url(self) -> str:
        return self.address("https://sheets.googleapis.com") + "/v4/spreadsheets"

    def auth(self) -> kit.Auth:
        return self.sign_in(self.settings.token(["https://www.googleapis.com/auth/spreadsheets"]))

    def judge(self, reply: kit.Reply) -> None:
        if reply.status in (403, 404):
            raise kit.Fatal(
                f"{reply.summary()}. Check `spreadsheet` in retl.yml, share it as editor with "
                f"{self.settings.signed_in_as()}, and enable the Sheets API in that account's project."
            )
        if reply.status == 409:
            # Someone else's edit got in the way.
            raise kit.Unavailable(reply.summary())
        if reply.status == 400 and "above the limit" in reply.text:
            raise Refused(f"{reply.summary()}. Delete unused rows, columns or tabs (empty cells count), or send less.")
        if reply.status == 400 and not re.search("single cell|payload size", reply.text):
            raise Refused(f"{reply.summary()}. Check that the file is a Google spreadsheet, and the tab not protected.")
        super().judge(reply)

    def account(self) -> str:
        return self.settings.spreadsheet

    def staged(self) -> bool:
        return self.sync.mode == "full_refresh"

    def can_look_up(self) -> bool:
        return False

    def objects(self) -> list[str]:
        return [tab["properties"]["title"] for tab in Sheet(self.http, self.settings.spreadsheet, "").listed]

    def duplicates(self) -> list[str] | None:
        if not self.can_read():
            return None
        counts = Counter(self.resource.table().check_match().keys().values())
        return [key for key, count in counts.items() if count > 1][:10]

    def read(self, changes: Sequence[Change], fields: Sequence[str]) -> list[list[Record]]:
        wanted = [[key_of(self.sync, known) for known in change.known_as()] for change in changes]
        found: dict[str, list[Record]] = {key: [] for keys in wanted for key in keys}
        with reading_replies():
            for key, record in self.resource.records(self.resource.table().check_match(), set(found), fields):
                found[key].append(record)
        return [next(filter(None, (found[key] for key in keys)), []) for keys in wanted]
