"""Airtable: the rows of a base's tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import Field

from dbt_retl.destinations import kit
from dbt_retl.destinations.comparing import as_number
from dbt_retl.destinations.kit import (
    Fatal,
    FieldInfo,
    HeaderSecret,
    Invalid,
    Key,
    Kind,
    Outcome,
    Record,
    Row,
    Values,
    limit,
)
from dbt_retl.errors import nearest
from dbt_retl.exact_json import as_text
from dbt_retl.validation import listed

_TEXTS = ("singleLineText", "multilineText", "email", "url", "phoneNumber", "singleSelect")
_MATCHABLE = (*_TEXTS, "number")
# The types that can be written. Attachments are left out: Airtable fetches them after it has answered.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*_TEXTS, "richText"), "text"),
    **dict.fromkeys(("number", "currency", "percent", "duration"), "number"),
    **dict.fromkeys(("multipleSelects", "multipleRecordLinks"), "json"),
    "rating": "integer",
    "checkbox": "boolean",
    "date": "date",
    "dateTime": "instant",
}
_PENALTY = 30
"""Seconds for which Airtable refuses every request after a 429. It sends no Retry-After."""


class AirtableSettings(kit.Settings):
    token: HeaderSecret
    """A personal access token for the base, which may read its schema, and read and write its records."""
    base_id: str = Field(pattern=r"^app\w+$")
    """The part of the base's address that starts with `app`."""
    base_url: kit.SecretUrl | None = None
    """The API's address, in place of https://api.airtable.com."""


@dataclass(frozen=True)
class _Cell(Values):
    type: str = ""
    stars: int | None = None

    def convert(self, value: Any, kind: Kind) -> Any:
        if value in (None, ""):
            return None
        if self.kind == "json":
            # A lookup gives one ID, and the cell takes a list.
            return [Values(choices=self.choices).convert(as_text(item), "text") for item in listed(value)]
        sent = super().convert(as_text(value) if self.kind == "text" else value, kind)
        if self.kind == "date" and sent != value:
            raise Invalid(f"{value} is not a plain date, such as 2031-03-09. Cast it to a date.")
        if self.kind in ("integer", "number"):
            sent = as_number(sent)
            if sent is None or sent != as_number(float(sent)):
                raise Invalid(f"{value} has more digits than Airtable keeps. Round it to 15, or use a text field.")
            if self.stars and not 1 <= sent <= self.stars:
                raise Invalid(f"{value} is not a rating from 1 to {self.stars}. Correct it, or make it null for none.")
        return sent

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        if self.kind == "boolean" and found is None:
            return sent in (None, "", False, "false")
        if self.type == "richText" and isinstance(sent, str) and isinstance(found, str):
            return sent.rstrip("\n") == found.rstrip("\n")
        if self.kind == "json" and isinstance(sent, list) and isinstance(found, list):
            return set(map(as_text, sent)) == set(found)
        return super().same(sent, found, kind)


class _PagesExpired(kit.BatchRefused):
    """The search has to start over, so its last request must not be retried as it is."""


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"


class Table(kit.Resource[AirtableSettings, kit.Options]):
    """Airtable's own upsert is not used, as it does not say how it compares values, nor which row was ambiguous."""

    @cached_property
    def _table(self) -> dict[str, Any]:
        tables: list[dict[str, Any]] = self.destination.tables
        for table in tables:
            if self.object in (table["name"], table["id"]):
                return table
        raise Fatal(f"The base has no table '{self.object}'. {nearest(self.object, [t['name'] for t in tables])}")

    @cached_property
    def _fields(self) -> dict[str, dict[str, Any]]:
        return {field["name"]: field for field in self._table["fields"]}

    @property
    def _path(self) -> str:
        return f"{self.settings.base_id}/{self._table['id']}"

    def _field(self, name: str) -> dict[str, Any]:
        if name not in self._fields:
            raise Fatal(f"The table '{self.object}' has no field '{name}'. {nearest(name, self._fields)}")
        return self._fields[name]

    def describe(self) -> list[FieldInfo]:
        types = {name: field["type"] for name, field in self._fields.items()}
        return [
            FieldInfo(name, name, _KINDS.get(type, "unknown"), writable=type in _KINDS, matchable=type in _MATCHABLE)
            for name, type in types.items()
        ]

    def key(self, name: str) -> Key:
        return Key(name, case_insensitive=self._field(name)["type"] == "email", unique=False)

    def values_for(self, field: str) -> Values:
        type, options = self._field(field)["type"], self._field(field).get("options") or {}
        return _Cell(
            type=type,
            stars=options.get("max") if type == "rating" else None,
            kind=_KINDS.get(type),
            choices=tuple(choice["name"] for choice in options["choices"]) if "choices" in options else None,
            max_text=100_000,
            date="%Y-%m-%d",
            # A time with no zone would be read in the field's.
            instant="%Y-%m-%dT%H:%M:%S.%fZ",
            omits_empty=True,
        )

    def prepare(self, row: Row) -> None:
        if row.change.op != "delete" and isinstance(row.key, str) and row.key != row.key.strip():
            # If Airtable trimmed it, every later run would miss the record and make another.
            raise Invalid(f"{self.sync.match[0]}: a match value cannot start or end with white space. Trim it.")

    @limit(rows=100, bytes=12_000)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        field = self._field(key)
        cell = "{" + (field["id"] if "}" in key else key) + "}"
        if field["type"] == "email":
            cell, values = f"LOWER(TRIM({cell}))", [value.strip().lower() for value in values]
        literals = [_quoted(value) if isinstance(value, str) else as_text(value) for value in values]
        return self._search([f"{cell}={literal}" for literal in literals], fields)

    @limit(rows=100)
    def get(self, ids: list[str], fields: Sequence[str]) -> Iterator[Record]:
        return self._search([f"RECORD_ID()={_quoted(id)}" for id in ids], fields)

    def _search(self, conditions: list[str], fields: Sequence[str]) -> Iterator[Record]:
        body = {"filterByFormula": f"OR({','.join(conditions)})", "fields": list(fields), "pageSize": 100}
        try:
            for record in self.http.pages(
                f"{self._path}/listRecords", method="POST", json=body, items="records", next="offset", cursor="offset"
            ):
                yield Record(record["id"], dict.fromkeys(fields) | record["fields"])
        except _PagesExpired as error:
            raise kit.Unavailable(str(error), maybe_applied=False) from None

    @limit(rows=10)
    def create(self, rows: list[Row]) -> Iterator[Outcome]:
        return self._write("POST", rows, [{"fields": row.fields} for row in rows])

    @limit(rows=10)
    def append(self, rows: list[Row]) -> list[Outcome]:
        outcomes = list(self.create(rows))
        # A rejected row is sent again, which would add one more record each time.
        if altered := [outcome.destination_id for outcome in outcomes if outcome.status == "rejected"]:
            self.http.delete(self._path, params={"records[]": altered})
        return [each._replace(destination_id=None) if each.status == "rejected" else each for each in outcomes]

    @limit(rows=10)
    def update(self, rows: list[Row]) -> Iterator[Outcome]:
        # A PUT would empty every field that is not sent.
        return self._write("PATCH", rows, [{"id": row.id, "fields": row.fields} for row in rows])

    def _write(self, method: str, rows: list[Row], records: list[dict[str, Any]]) -> Iterator[Outcome]:
        reply = self.http.request(method, self._path, json={"records": records})
        for row, record in kit.by_position(rows, reply.json()["records"]):
            yield row.succeeded(record["id"], echo=record["fields"])

    @limit(rows=10)
    def delete(self, rows: list[Row]) -> Iterator[Outcome]:
        ids = [row.id for row in rows]
        reply = self.http.delete(self._path, params={"records[]": ids}, accept=[403, 404])
        if reply.ok:
            deleted = {record["id"] for record in reply.json()["records"] if record["deleted"]}
            yield from (row.succeeded() for row in rows if row.id in deleted)
            return
        # A record that someone has just deleted fails the request, with the error of a wrong token or table.
        left = {record.id for record in self.get(ids, self.sync.match)}
        if left.issuperset(ids):
            self.destination.judge(reply)
        yield from (row.missing() for row in rows if row.id not in left)
        raise kit.BatchRefused(reply.summary())


class Airtable(kit.ResourceDestination[AirtableSettings, kit.Options]):
    resources = {"{table}": Table}
    # A little under the base's 5 a second, as one request too many costs 30 seconds.
    limits = kit.Limits(rows=10, rate="9/2s")

    def base_url(self) -> str:
        return self.address("https://api.airtable.com") + "/v0"

    def auth(self) -> kit.Auth:
        return kit.bearer(self.settings.token)

    @cached_property
    def tables(self) -> list[dict[str, Any]]:
        return list(self.http.pages("meta/bases/{}/tables", self.settings.base_id, items="tables"))

    def account(self) -> str:
        return self.settings.base_id

    def objects(self) -> list[str]:
        return [table["name"] for table in self.tables]

    def judge(self, reply: kit.Reply) -> None:
        codes = set() if reply.ok else _codes(reply.json())
        if "PUBLIC_API_BILLING_LIMIT_EXCEEDED" in codes:
            raise Fatal(f"{reply.summary()}. The workspace has used up this month's API calls. Wait, or change plan.")
        if reply.status == 429:
            raise kit.Throttled(reply.summary(), retry_after=_PENALTY)
        if "LIST_RECORDS_ITERATOR_NOT_AVAILABLE" in codes:
            raise _PagesExpired(reply.summary())
        if codes & {"UNKNOWN_FIELD_NAME", "INVALID_FILTER_BY_FORMULA"}:
            raise Fatal(f"{reply.summary()}. Compare the block with the table's fields: run `dbt-retl check`.")
        if reply.status == 403:
            raise Fatal(
                f"{reply.summary()}. Check `base_id`, the token's bases and scopes, and that its user may edit."
            )
        super().judge(reply)


def _codes(answer: Any) -> set[str]:
    """Errors come as `{error: {type}}`, as `{error: TYPE}` or as `{errors: [{error: TYPE}]}`."""
    if not isinstance(answer, dict):
        return set()
    errors = [each.get("error") for each in answer.get("errors") or [answer] if isinstance(each, dict)]
    return {str(error.get("type") if isinstance(error, dict) else error) for error in errors}
