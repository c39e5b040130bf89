"""Leads, and what keeps their opt-outs in place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from dbt_retl.destinations.builtin.marketo.base import TEXT, TYPES, Base, batch, outcomes
from dbt_retl.destinations.kit import Fatal, FieldInfo, Invalid, Key, Outcome, Record, Row, Values, limit
from dbt_retl.errors import nearest
from dbt_retl.exact_json import as_text

_OPT_OUTS = ("unsubscribed", "marketingSuspended", "blackListed", "doNotCall", "emailInvalid")


class Leads(Base):
    id_key = "id"
    erases = "the lead and its history"
    also_read = ("email", "unsubscribed")

    @cached_property
    def _fields(self) -> dict[str, dict[str, Any]]:
        return {each["rest"]["name"]: each for each in self._list("leads/describe.json") if "rest" in each}

    def describe(self) -> list[FieldInfo]:
        searchable = self._list("leads/describe2.json")[0]["searchableFields"]
        return [
            FieldInfo(
                name,
                field["displayName"],
                self.values_for(name).kind or "text",
                writable=not field["rest"].get("readOnly"),
                matchable=[name] in searchable,
            )
            for name, field in self._fields.items()
        ]

    def values_for(self, field: str) -> Values:
        if field not in self._fields:
            raise Fatal(f"Leads have no field '{field}'. {nearest(field, self._fields)}")
        if field in _OPT_OUTS:
            # A null says nothing of what the person wants.
            return Values(kind="boolean", omits_empty=True, withheld=(None,))
        described = self._fields[field]
        return TYPES.get(described["dataType"]) or replace(TEXT, max_text=described.get("length") or 255)

    def key(self, name: str) -> Key:
        return Key(name, case_insensitive=True, unique=False, on_change="new_record" if name == "id" else "rename")

    def begin(self) -> None:
        for name in (self.sync.fields.keys() & self._fields.keys()) - set(self.sync.match):
            if self._fields[name]["rest"].get("readOnly"):
                raise Fatal(f"The lead field '{name}' is read-only. Remove it from `fields`.")

    def prepare(self, row: Row) -> None:
        super().prepare(row)
        if isinstance(row.key, str):
            # Outer spaces would make a second lead.
            row.key = row.fields[self.sync.match[0]] = row.key.strip()
        if row.change.op != "delete" and not (row.fields.get("email") or "").isascii():
            raise Invalid("email: Marketo takes only ASCII addresses. Correct it, or leave the row out.")

    def review(self, row: Row) -> Outcome | None:
        if row.change.op == "delete" or self.options.resubscribe:
            return None
        lead = row.record.fields if row.record else {}
        remedy = "Correct the model, or set `options.resubscribe: true`."
        for name in _OPT_OUTS:
            if row.fields.get(name) is False:
                if lead.get(name):
                    return row.rejected(f"{name}: it is true in Marketo, and the row would lift that. {remedy}")
                # Even on a new lead, false would resubscribe all who have or had this address.
                del row.fields[name]
        # The opt-out belongs to the address, so clearing it now and setting another later would lose it too.
        had = lead.get("email") or ""
        email = row.fields.get("email", had) or ""
        if lead.get("unsubscribed") and email.strip().lower() != had.lower() and not row.change.clears:
            return row.rejected(f"email: the lead has unsubscribed, and changing it can resubscribe them. {remedy}")
        return None

    @limit(rows=300)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        if wanted := [text.strip() for text in map(as_text, values) if "," not in text]:
            # As a form, since 300 values can be too long for a URL.
            names = list(dict.fromkeys((*fields, *(name for name in _OPT_OUTS if name in self.sync.fields))))
            form = {"filterType": key, "filterValues": ",".join(wanted), "fields": ",".join(names)}
            for lead in self._list("leads.json?_method=GET", method="POST", data=form):
                yield Record(lead["id"], {name: lead.get(name) for name in names})

    def can_upsert(self, row: Row) -> bool:
        return self.sync.match != ("id",)

    @batch
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        body = {"action": "createOrUpdate", "lookupField": self.sync.match[0], "input": [row.fields for row in rows]}
        return outcomes(rows, self.http.post("leads.json", json=body), "created", "updated")

    @batch
    def update(self, rows: list[Row]) -> Iterator[Outcome]:
        body = {"action": "updateOnly", "lookupField": "id", "input": [row.fields | {"id": row.id} for row in rows]}
        return outcomes(rows, self.http.post("leads.json", json=body), "updated")

    @batch
    def delete(self, rows: list[Row]) -> Iterator[Outcome]:
        reply = self.http.post("leads/delete.json", json={"input": [{"id": row.id} for row in rows]})
        return outcomes(rows, reply, "deleted")
