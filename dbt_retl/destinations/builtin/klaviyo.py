"""Klaviyo: profiles, lists and events. Nothing here calls the endpoints that change consent."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import FieldInfo, HeaderSecret, Job, Key, Outcome, Record, Row, Values, limit, people

_IDENTIFIERS = ("email", "phone_number", "external_id")
_STANDARD = (*_IDENTIFIERS, "first_name", "last_name", "organization", "title", "locale", "image")
_PLACES = ("address1", "address2", "city", "region", "zip", "country", "latitude", "longitude", "timezone", "ip")
_LOCATION = tuple(f"location.{name}" for name in _PLACES)
_RESERVED = r"\$.*|(id|_kx|anonymous_id|location|properties|subscriptions)(\..*)?"
_RENAME = "is reserved. Rename it. An address is written as in location.city."
_OPT_OUTS = ("UNSUBSCRIBE", "SPAM_COMPLAINT", "USER_SUPPRESSED")
_EMPTY = (None, "")
_TEXT = Values(as_text=True)
_FORMS = {"email": Values(as_text=True, form=kit.EMAIL), "phone_number": Values(as_text=True, form=kit.PHONE)}


class KlaviyoSettings(kit.Settings):
    api_key: HeaderSecret
    """A private API key. It needs to read the account, and to read and write what is synced."""
    base_url: kit.SecretUrl | None = None
    """The API's address, up to and with `/api`, in place of Klaviyo's own."""


class KlaviyoOptions(kit.Options):
    delete_permanently: bool = False
    """Lets the sync erase profiles, with their history and their consent."""
    resubscribe: bool = False
    """Lets the sync change the email of someone who opted out, though the new address has no opt-out."""
    trigger_flows: bool = False
    """Lets events start flows, which send messages."""


def _data(type: str, **attributes: Any) -> dict[str, Any]:
    return {"data": {"type": type, "attributes": attributes}}


def _consent(subscriptions: Any, channel: str) -> str | None:
    marketing = ((subscriptions or {}).get(channel) or {}).get("marketing") or {}
    suppressed = any(each["reason"] in _OPT_OUTS for each in marketing.get("suppression") or ())
    return "UNSUBSCRIBED" if suppressed else marketing.get("consent")


class _Base(kit.Resource[KlaviyoSettings, KlaviyoOptions]):
    keys: Sequence[Key] = (
        Key("email", case_insensitive=True, values=_FORMS["email"]),
        Key("phone_number", values=_FORMS["phone_number"]),
        Key("external_id", values=_TEXT),
    )

    @limit(rows=100, bytes=6000, rate="700/min")
    def _search(self, values: list[Any], key: str, fields: Sequence[str], path: str = "profiles") -> Iterator[Record]:
        params = {"filter": f"any({key},{exact_json.dumps(values)})", "page[size]": 100}
        params["additional-fields[profile]"] = "subscriptions"
        for profile in self.http.pages(path, params=params, items="data", next="links.next"):
            held = profile["attributes"]
            flat = {f"location.{name}": value for name, value in (held.get("location") or {}).items()}
            flat = {**(held.get("properties") or {}), **flat, **{name: held.get(name) for name in _STANDARD}}
            for name, channel in (("email", "email"), ("phone_number", "sms")):
                flat[f"subscriptions.{name}"] = _consent(held.get("subscriptions"), channel)
            yield Record(profile["id"], {name: flat.get(name) for name in (*_IDENTIFIERS, *fields)})

    def _refusals(self, rows: list[Row], reply: kit.Reply) -> Iterator[Outcome]:
        """One bad row fails the whole request. The kit sends those that are not named again."""
        named = {}
        for error in reply.json()["errors"]:
            if index := re.search(r"/data/(\d+)", (error.get("source") or {}).get("pointer") or ""):
                named[rows[int(index[1])]] = error["detail"]
        yield from (row.rejected(detail) for row, detail in named.items())
        raise kit.BatchRefused(reply.summary())


class Profiles(_Base):
    id_key = "id"
    field_values = {name: _FORMS.get(name, _TEXT) for name in (*_STANDARD, *_LOCATION) if not name.endswith("itude")}
    refused_fields = {rf"(?!({'|'.join(_LOCATION)})$)({_RESERVED})": _RENAME}
    # The rest of the 100 KB is for what goes around the fields.
    max_row_bytes = 99_000
    erases = "the profile and its consent"
    also_read = ("subscriptions.email", "subscriptions.phone_number")

    def describe(self) -> Sequence[FieldInfo]:
        sample = self.http.get("profiles", params={"page[size]": 100}).json()["data"]
        custom = sorted({name for each in sample for name in each["attributes"].get("properties") or ()})
        names = dict.fromkeys((*_STANDARD, *_LOCATION, *(name for name in custom if not name.startswith("$"))))
        return self.fixed_fields() + [FieldInfo(name) for name in names if name not in _IDENTIFIERS]

    def needs_lookup(self, row: Row) -> bool:
        written = row.attributes.items()
        return super().needs_lookup(row) or any(value in _EMPTY or name in _IDENTIFIERS for name, value in written)

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        return self._search(values, key, (*fields, *self.sync.fields))

    def _cleared(self, row: Row) -> list[str]:
        held = row.record.fields if row.record else {}
        return [name for name, value in row.fields.items() if value in _EMPTY and held.get(name) not in _EMPTY]

    def _profile(self, row: Row) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        profile = {"type": "profile", "attributes": attributes, **({"id": row.id} if row.id else {})}
        written = {name: value for name, value in row.fields.items() if value not in _EMPTY}
        for name, value in (written | dict.fromkeys(self._cleared(row))).items():
            if name in _STANDARD:
                attributes[name] = value
            elif name in _LOCATION:
                attributes.setdefault("location", {})[name.partition(".")[2]] = value
            elif value is not None:
                attributes.setdefault("properties", {})[name] = value
            else:
                meta = profile.setdefault("meta", {"patch_properties": {"unset": []}})
                meta["patch_properties"]["unset"].append(name)
        return profile

    def _consent_risk(self, row: Row, record: Record) -> str | None:
        """Consent belongs to an address or a number, and not to its profile."""
        opted_out = record.fields["subscriptions.email"] == "UNSUBSCRIBED"
        changes_email = people.differs(row, record, "email") or "email" in self._cleared(row)
        if opted_out and changes_email and not self.options.resubscribe:
            return "email: the profile opted out at its present address. Keep that, or set `options.resubscribe: true`."
        if row.change.clears:
            return None
        for name in self._cleared(row):
            if record.fields.get(f"subscriptions.{name}") == "SUBSCRIBED":
                return f"{name}: a null would end the profile's subscription. Give it a value, or do not map the field."
        return None

    @limit(rows=10_000, bytes=5_000_000, rate="140/min")
    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        refused = people.clashes(self, rows, [name for name in _IDENTIFIERS if name not in self.sync.match])
        for row in rows:
            if row.record and (risk := self._consent_risk(row, row.record)):
                refused[row] = row.rejected(risk)
        yield from refused.values()
        # An import ignores nulls, and makes a second profile for a new identifier.
        alone = {row: None for row in rows if row not in refused and (row.old_key is not None or self._cleared(row))}
        yield from self._patch(list(alone))
        if rows := [row for row in rows if row not in refused and row not in alone]:
            body = _data("profile-bulk-import-job", profiles={"data": [self._profile(row) for row in rows]})
            reply = self.http.post("profile-bulk-import-jobs", json=body, accept=[400])
            if not reply.ok:
                yield from self._refusals(rows, reply)
            yield Job(reply.json()["data"]["id"])

    @limit(rows=1, rate="700/min")
    def _patch(self, rows: list[Row]) -> list[Outcome]:
        (row,) = rows
        reply = self.http.patch("profiles/{}", row.id, json={"data": self._profile(row)}, accept=[400, 404, 409])
        if reply.status == 404:
            return [row.missing()]
        return [row.succeeded(reply.json()["data"]["id"]) if reply.ok else row.rejected(reply.json()["errors"])]

    @limit(rows=1, rate="55/min")
    def delete(self, rows: list[Row]) -> Job:
        profile = {"data": {"type": "profile", "id": rows[0].id, "attributes": {}}}
        self.http.post("data-privacy-deletion-jobs", json=_data("data-privacy-deletion-job", profile=profile))
        return Job(rows[0].id, wait=False)

    def poll(self, job: Job) -> Any:
        # A deletion has no job to ask about, and goes by its profile's ID.
        if not job.wait:
            return None if list(self.get([job.id], ())) else True
        reply = self.http.get("profile-bulk-import-jobs/{}", job.id, accept=[404])
        if reply.status == 404:
            raise kit.JobExpired
        status = reply.json()["data"]["attributes"]
        return status if status["status"] in ("complete", "cancelled") else None

    def results(self, job: Job, status: Any, rows: list[Row]) -> Iterator[Outcome]:
        if not job.wait:
            yield kit.all_succeeded(rows)
            return
        key = self.destination.key
        errors = self._import_errors(job, key) if status["failed_count"] else {}
        failed = {row: error for row in rows if (error := errors.get(self.identity(key, row.key)))}
        yield from (row.rejected(error) for row, error in failed.items())
        # An import can drop a value and report no error. Places may be respelled, so for them its word is taken.
        sure = status["status"] == "complete" and len(errors) >= (status["failed_count"] or 0)
        trusted = [name for name in _LOCATION if sure and name in self.sync.fields]
        absent = f"The import {job.id} has ended, but the profile is not there."
        look = partial(people.read_back, self, unseen=lambda row: row.waiting(absent, in_doubt=True), trusted=trusted)
        yield from people.watch(self, [row for row in rows if row not in failed], look, (0, 5, 15)).values()

    def _import_errors(self, job: Job, key: Key) -> dict[str, str]:
        """By match value."""
        path, errors = "profile-bulk-import-jobs/{}/import-errors?page[size]=100", {}
        for each in self.http.pages(path, job.id, items="data", next="links.next"):
            payload = each["attributes"].get("original_payload") or {}
            if value := payload.get("attributes", payload).get(key.name):
                errors[self.identity(key, value)] = each["attributes"]["detail"]
        return errors


class Members(people.Membership[KlaviyoSettings, KlaviyoOptions], _Base):
    keys = _Base.keys[:2]
    id_form = kit.Form("[A-Za-z0-9]+", "lists/Y6nRLr")

    def begin(self) -> None:
        self.http.get("lists/{}", self.params["id"])

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        return self._search(values, key, (), f"lists/{self.params['id']}/profiles")

    def needs_lookup(self, row: Row) -> bool:
        # Both writes find the profiles themselves, and removing one that is no member does no harm.
        return row.change.must_exist and row.change.op != "delete"

    @limit(rows=1000, rate="140/min")
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        return self._relate("POST", rows)

    @limit(rows=1000, rate="140/min")
    def delete(self, rows: list[Row]) -> Iterator[Outcome]:
        # Someone may have edited the member's address since it was added.
        stored = {row: id for row in rows if (id := row.change.record_id) and not row.change.former_json}
        alive = {record.id: record for record in self._search(list(stored.values()), "id", ())}
        for row, id in stored.items():
            row.record = alive.get(id)
        return self._relate("DELETE", rows)

    def _relate(self, method: str, rows: list[Row]) -> Iterator[Outcome]:
        if found := (yield from people.owners(self, rows)):
            body = {"data": [{"type": "profile", "id": profile.id} for profile in found.values()]}
            self.http.request(method, "lists/{}/relationships/profiles", self.params["id"], json=body, expect=204)
            yield from (row.succeeded(profile.id) for row, profile in found.items())


class Events(_Base):
    values = Values(max_bytes=100_000)
    field_values = {
        "event_name": Values(as_text=True, max_text=127),
        "timestamp": kit.EventTime(
            instant="%Y-%m-%dT%H:%M:%SZ", earliest=datetime(1991, 1, 1, tzinfo=UTC), max_ahead=timedelta(days=365)
        ),
        "value": Values(kind="number"),
    }
    required = ("event_name", "timestamp")

    def problems(self) -> Iterator[str]:
        if len(self.sync.fields.keys() - {*self.field_values, "value_currency", *self.sync.match}) > 400:
            yield "an event holds at most 400 properties. Map fewer."

    def describe(self) -> Sequence[FieldInfo]:
        return [*self.fixed_fields(), FieldInfo("value"), FieldInfo("value_currency")]

    @limit(rows=1000, bytes=5_000_000, rate="140/min")
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        # One repeat may fail a whole bulk request, and that only after its 202.
        yield from self._repeat([row for row in rows if row.change.in_doubt])
        if rows := [row for row in rows if not row.change.in_doubt]:
            items = [
                _data("event-bulk-create", profile=self._profile_of(row), events={"data": [self._event(row)]})["data"]
                for row in rows
            ]
            body = _data("event-bulk-create-job", **{"events-bulk-create": {"data": items}})
            reply = self.http.post("event-bulk-create-jobs", json=body, accept=[400], expect=202)
            yield from [kit.all_succeeded(rows)] if reply.ok else self._refusals(rows, reply)

    @limit(rows=1, rate="3000/min")
    def _repeat(self, rows: list[Row]) -> list[Outcome]:
        (row,) = rows
        body = {"data": self._event(row, profile=self._profile_of(row))}
        reply = self.http.post("events", json=body, accept=[400], expect=202)
        return [row.succeeded() if reply.ok else row.rejected(reply.json()["errors"])]

    def _profile_of(self, row: Row) -> Any:
        return _data("profile", **{self.sync.match[0]: row.key})

    def _event(self, row: Row, **event: Any) -> Any:
        rest = row.attributes
        event |= {name: value for name in ("value", "value_currency") if (value := rest.pop(name, None)) is not None}
        event |= {"metric": _data("metric", name=rest.pop("event_name")), "time": rest.pop("timestamp")}
        event |= {"unique_id": row.change_id, "backfill": not self.options.trigger_flows, "properties": rest}
        return _data("event", **event)["data"]


class Klaviyo(kit.ResourceDestination[KlaviyoSettings, KlaviyoOptions]):
    resources = {"profiles": Profiles, "events": Events, "lists/{id}": Members}
    default_object = "profiles"
    limits = kit.Limits(rows=1000, timeout=60)
    open_schema = True
    url = "https://a.klaviyo.com/api"

    def auth(self) -> kit.Auth:
        return kit.header("authorization", self.settings.api_key, prefix="Klaviyo-API-Key ")

    def headers(self) -> dict[str, str]:
        media_type = "application/vnd.api+json"
        return {"revision": "2026-07-15", "accept": media_type, "content-type": media_type}

    def account(self) -> str:
        return str(self.http.get("accounts").json()["data"][0]["id"])

    def objects(self) -> list[str]:
        lists = self.http.pages("lists", items="data", next="links.next")
        return ["profiles", "events", *(f"lists/{each['id']}" for each in lists)]
