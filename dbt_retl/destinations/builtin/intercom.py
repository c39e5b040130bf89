"""Intercom: contacts, companies and the link between them. Its stable API writes one record a request."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import HeaderSecret, Key, Outcome, Record, Row, Values, limit, people
from dbt_retl.destinations.kit.links import Doubles, LinkedResource, Shared

LINK = "company"
TEXT = Values(kind="text", as_text=True, max_text=255)
TIME = Values(kind="instant", instant="seconds", max_depth=0)
FLAG = Values(kind="boolean")
TYPES = {
    "integer": Values(kind="integer"), "float": Doubles(kind="number", max_integer=2**53), "boolean": FLAG,
    "date": TIME, "datetime": TIME,
}  # fmt: skip
_GONE = (404, 410)
_REFUSED = (400, 409, 422)


class IntercomSettings(kit.Settings):
    access_token: HeaderSecret
    """The access token of an app in the workspace."""
    region: kit.Keyword[Literal["us", "eu", "au"]] = "us"
    """Where the workspace is hosted."""
    base_url: kit.SecretUrl | None = None
    """The address of the API, in place of `region`."""


class IntercomOptions(kit.Options):
    delete_permanently: bool = False
    """Deletes contacts for good. By default they are archived."""
    resubscribe: bool = False
    """Sends `unsubscribed_from_emails` when it is false too, which resubscribes people who opted out."""


def _values(attribute: Mapping[str, Any]) -> Values:
    if options := attribute.get("options"):
        return Values(kind="text", choices=tuple(options))
    return TYPES.get(attribute["data_type"], TEXT)


class IntercomResource(LinkedResource[IntercomSettings, IntercomOptions]):
    def custom_fields(self) -> dict[str, Values]:
        attributes = self.http.get("data_attributes", params={"model": self.noun}).json()["data"]
        writable = [each for each in attributes if each["custom"] and each["api_writable"] and not each["archived"]]
        return {each["name"]: _values(each) for each in writable}

    def _body(self, row: Row) -> dict[str, Any]:
        body = self.nested(row.fields, "custom_attributes")
        body.pop(LINK, None)
        return body


class Contacts(IntercomResource):
    noun, role = "contact", "user"
    keys: Sequence[Key] = (Key("external_id"), Key("email", case_insensitive=True, unique=False))
    field_values = {
        "external_id": TEXT, "email": TEXT, "name": TEXT, "phone": Values(kind="text", form=kit.PHONE),
        "signed_up_at": TIME, "last_seen_at": TIME, "unsubscribed_from_emails": FLAG, "avatar": Values(kind="text"),
        "owner_id": TEXT, LINK: Shared(),
    }  # fmt: skip
    searchable = ("external_id", "email")
    write_only = ("avatar",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._unindexed: dict[str, str] = {}
        """The IDs, by match value, of contacts that exist and that the search does not show yet."""

    def values_for(self, field: str) -> Values:
        if field == "unsubscribed_from_emails":
            return people.consent(opt_in=False, resubscribe=self.options.resubscribe)
        return super().values_for(field)

    @limit(rows=100)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        # How many values IN takes is not documented. Two levels of 15 filters are.
        filters = [{"field": key, "operator": "=", "value": self.identity(self.key(key), each)} for each in values]
        groups = [{"operator": "OR", "value": some} for some in kit.Limit(rows=15).chunks(filters)]
        search = {"query": {"operator": "OR", "value": groups}, "pagination": {"per_page": 150}}
        for contact in self.http.pages(
            "contacts/search", method="POST", json=search, items="data",
            next="pages.next.starting_after", cursor="pagination.starting_after",
        ):  # fmt: skip
            if contact["role"] == self.role:
                yield self._record(contact, fields)
        yield from self.get([self._unindexed[value] for value in values if value in self._unindexed], fields)

    def get(self, ids: list[str], fields: Sequence[str]) -> Iterator[Record]:
        for id in ids:
            if (reply := self.http.get("contacts/{}", id, accept=_GONE)).ok and reply.json()["role"] == self.role:
                yield self._record(reply.json(), fields)

    def _record(self, contact: Mapping[str, Any], fields: Sequence[str]) -> Record:
        links = self._companies(contact) if LINK in fields else None
        return Record(contact["id"], self.flat(contact, "custom_attributes") | {LINK: links or None})

    def _companies(self, contact: Mapping[str, Any]) -> list[str]:
        companies = contact["companies"]["data"]
        if contact["companies"]["has_more"]:
            companies = self.http.pages("contacts/{}/companies", contact["id"], items="data", next="pages.next")
        return [company["id"] for company in companies]

    def review(self, row: Row) -> Outcome | None:
        # The search lags by minutes, and these rows make no create that would run into their contact.
        if row.record or not (row.change.op == "delete" or row.change.must_exist):
            return None
        if self.sync.match == ("external_id",) and row.key not in self._unindexed:
            reply = self.http.get("contacts/find_by_external_id/{}", row.key, accept=_GONE)
            if reply.ok:
                return self._send_again(row, reply.json()["id"])
        # An archived contact is hidden, and still holds the person's data.
        id = row.change.record_id if row.change.op == "delete" and self.options.delete_permanently else None
        if id and self.http.get("contacts/{}", id, accept=_GONE).status == 404 and self._unarchive(id):
            return self._remove(row, id)
        return None

    def _send_again(self, row: Row, id: str) -> Outcome:
        """So that `set_if_empty` sees what the contact holds."""
        self._unindexed[row.key] = id
        return row.again(f"The contact {id} exists, and the search does not show it yet.")

    def _unarchive(self, id: str) -> bool:
        return self.http.post("contacts/{}/unarchive", id, accept=(400, *_GONE)).ok

    @limit(rows=1)
    def create(self, rows: list[Row]) -> Outcome:
        (row,) = rows
        reply = self.http.post("contacts", json={"role": self.role, **self._body(row)}, accept=_REFUSED)
        holder = re.search(r"id=(\w+)", reply.text) if reply.status == 409 else None
        if not holder or self._unindexed.get(row.key) == holder[1]:
            return self._settle(row, reply)
        archived = "An archived contact" in reply.text
        if archived and not self._unarchive(holder[1]):
            return row.waiting(f"Intercom is still deleting the contact {holder[1]}, which has this identity.")
        key = self.destination.key
        theirs = [self.identity(key, record.fields[key.name]) for record in self.get([holder[1]], ())]
        if theirs != [self.identity(key, row.key)]:
            if archived:
                self.http.post("contacts/{}/archive", holder[1])
            return row.rejected(f"The contact {holder[1]} is not this row's, and is in the way: {reply.summary()}")
        return self._send_again(row, holder[1])

    @limit(rows=1)
    def update(self, rows: list[Row]) -> Outcome:
        reply = self.http.put("contacts/{}", rows[0].id, json=self._body(rows[0]), accept=(*_REFUSED, *_GONE))
        # A 404 can also mean an unknown owner.
        gone = reply.status in _GONE and not any(self.get([rows[0].id], ()))
        return rows[0].missing() if gone else self._settle(rows[0], reply)

    def _settle(self, row: Row, reply: kit.Reply) -> Outcome:
        if not reply.ok:
            return row.rejected(reply.summary())
        contact = reply.json()
        if LINK in row.fields:
            wanted, present = row.fields[LINK], self._companies(contact)
            for id in (id for id in wanted if id not in present):
                linked = self.http.post("contacts/{}/companies", contact["id"], json={"id": id}, accept=(400, 404, 422))
                if not linked.ok or linked.json()["id"] != id:
                    fail = row.waiting if linked.status == 404 else row.rejected
                    return fail(f"{LINK}: {linked.summary()}", in_doubt=True)
            if others := set(present) - set(wanted):
                for id in others & self.linked_before([row], LINK)[row]:
                    self.http.delete("contacts/{}/companies/{}", contact["id"], id, accept=[404])
        return row.succeeded(contact["id"], echo=self.flat(contact, "custom_attributes") | {LINK: row.fields.get(LINK)})

    @limit(rows=1)
    def delete(self, rows: list[Row]) -> Outcome:
        return self._remove(rows[0], rows[0].id)

    def _remove(self, row: Row, id: str) -> Outcome:
        if self.options.delete_permanently:
            reply, done = self.http.delete("contacts/{}", id, accept=_GONE), "deleted"
        else:
            reply, done = self.http.post("contacts/{}/archive", id, accept=_GONE), "archived"
        if not reply.ok:
            return row.missing()
        return row.succeeded(id) if reply.json()[done] else row.rejected(reply.summary())


class Leads(Contacts):
    """Nothing keeps leads unique, so a repeated create would make a second one."""

    role = "lead"
    keys = Contacts.keys[1:]

    def has(self, method: str) -> bool:
        return method != "create" and super().has(method)


class Companies(IntercomResource):
    noun = "company"
    keys = (Key("company_id", on_change="invalid"),)
    # Asked for a name, Intercom gives one company however many have it.
    searchable = ("company_id",)
    field_values = {
        **dict.fromkeys(("company_id", "name", "plan", "website", "industry"), TEXT),
        "size": Values(kind="integer", max_integer=2**31 - 1),
        "remote_created_at": TIME,
        "monthly_spend": Values(kind="integer", max_integer=2**31 - 1, null=0),
    }

    def _fields(self, found: Mapping[str, Any]) -> dict[str, Any]:
        return self.flat(found, "custom_attributes") | {"plan": (found.get("plan") or {}).get("name")}

    @limit(rows=20)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        for value in values:
            if (reply := self.http.get("companies", params={key: value}, accept=[404])).ok:
                # The reference describes one company, and its example shows a list.
                found = reply.json()["data"] if reply.json()["type"] == "list" else [reply.json()]
                yield from (Record(company["id"], self._fields(company)) for company in found)

    @limit(rows=1)
    def upsert(self, rows: list[Row]) -> Outcome:
        reply = self.http.post("companies", json=self._body(rows[0]), accept=_REFUSED)
        if not reply.ok:
            return rows[0].rejected(reply.summary())
        return rows[0].succeeded(reply.json()["id"], echo=self._fields(reply.json()))

    @limit(rows=1)
    def delete(self, rows: list[Row]) -> Outcome:
        if not (reply := self.http.delete("companies/{}", rows[0].id, accept=[404])).ok:
            return rows[0].missing()
        return rows[0].succeeded() if reply.json()["deleted"] else rows[0].rejected(reply.summary())


class Intercom(kit.ResourceDestination[IntercomSettings, IntercomOptions]):
    resources = {"contacts": Contacts, "leads": Leads, "companies": Companies}
    # An app may make 10,000 calls a minute, metered by the 10 seconds.
    limits = kit.Limits(rows=100, rate="150/s", concurrency=8)
    needs_previous = True
    url = {"us": "https://api.intercom.io", "eu": "https://api.eu.intercom.io", "au": "https://api.au.intercom.io"}

    def auth(self) -> kit.Auth:
        return kit.bearer(self.settings.access_token)

    def headers(self) -> Mapping[str, str]:
        return {"intercom-version": "2.16", "accept": "application/json"}

    def judge(self, reply: kit.Reply) -> None:
        if reply.status == 429 and (reset := reply.headers.get("x-ratelimit-reset", "")).isdecimal():
            # It is a Unix time, and our clock may differ from theirs.
            raise kit.Throttled(reply.summary(), retry_after=min(max(int(reset) - reply.sent_at(), 1), 60))
        super().judge(reply)

    def account(self) -> str:
        return str(self.http.get("me").json()["app"]["id_code"])
