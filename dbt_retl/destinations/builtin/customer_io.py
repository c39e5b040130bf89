"""Customer.io. The Track API only queues a write, so people and members are confirmed by reading the App API."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import Fatal, HeaderSecret, Job, Key, Outcome, Record, Row, Values, limit, people

_PREFERENCES = "cio_subscription_preferences"
_TOPIC = f"{_PREFERENCES}.topics."
_IDENTIFIERS = ("id", "email", "phone")
_ADDRESSES = ("recipient", "from_address", "reply_to")
_RESERVED = f"(cio_id|cio_relationships|{_PREFERENCES}|_update|_created_in_customerio_at)"
_ID = Values(as_text=True, max_bytes=150)
_EMAIL = Values(as_text=True, max_bytes=1000, form=kit.EMAIL)
_READ = "customers/attributes?id_type={}"
_batch = limit(rows=1000, bytes=499_000)
_reading = limit(rows=100, rate="9/s", group="app")


class CustomerIoSettings(kit.Settings):
    site_id: kit.Secret
    """The site ID of a Track API key."""
    api_key: kit.Secret
    """That Track API key."""
    app_api_key: HeaderSecret
    """An App API key of the same workspace, with which writes are read back."""
    region: kit.Keyword[Literal["us", "eu"]] = "us"
    """Where the account is hosted."""
    base_url: kit.SecretUrl | None = None
    """The address of both APIs, in place of the region's."""


class CustomerIoOptions(kit.Options):
    delete_permanently: bool = False
    """Lets the sync erase people, with their history and their opt-outs."""
    resubscribe: bool = False
    """Also sends opt-ins, which override what people chose themselves."""
    override_addresses: bool = False
    """Lets events hold `recipient`, `from_address` and `reply_to`, which redirect the emails that they trigger."""


class _Base(kit.Resource[CustomerIoSettings, CustomerIoOptions]):
    keys: Sequence[Key] = (Key("id", values=_ID), Key("email", case_insensitive=True, values=_EMAIL))
    # The rest of the 32 KB is for what goes around the fields.
    max_row_bytes = 31_700

    def begin(self) -> None:
        if "email" in self.sync.match and not list(self._identifying(["email"])):
            raise Fatal("This workspace does not identify people by email. Set `match` to id.")

    @_reading
    def _identifying(self, names: list[str]) -> Iterator[str]:
        """No call tells the workspace's identifiers, but a read by any other is refused."""
        for name in names:
            body = {"ids": ["nobody@example.com" if name == "email" else "+14155550123"]}
            if name == "id" or self.destination.app.post(_READ, name, json=body, reads=True, accept=[400]).ok:
                yield name

    def _action(self, row: Row, action: str, **more: Any) -> dict[str, Any]:
        identifiers = {"cio_id": row.id} if row.id else {self.sync.match[0]: row.key}
        return {"type": "person", "action": action, "identifiers": identifiers, **more}

    def _post(self, rows: list[Row], path: str, body: Any) -> dict[Row, Outcome]:
        """The rows that were refused. The others are only queued."""
        reply = self.http.post(path, json=body)
        if reply.status != 207 and (not reply.body or reply.json() == {}):
            return {}
        refused = {}
        for error in reply.json()["errors"]:
            row = rows[error.pop("batch_index")]
            refused[row] = row.rejected(error)
        return refused


class _Confirmed(_Base, people.Queued[CustomerIoSettings, CustomerIoOptions]):
    id_key = "cio_id"

    def needs_lookup(self, row: Row) -> bool:
        # An earlier write may still be queued, and a read would then miss what is to be deleted.
        change = row.change
        hidden = change.op == "delete" and change.in_doubt and not (change.record_id or row.former)
        return not hidden and super().needs_lookup(row)

    def _write(self, rows: list[Row], path: str, body: Any) -> Iterator[Outcome | Job]:
        refused = self._post(rows, path, body) if rows else {}
        yield from refused.values()
        yield from self.confirm([row for row in rows if row not in refused], (1, 2, 4, 8, 15))

    def look(self, rows: list[Row]) -> dict[Row, Outcome]:
        error = (
            "Customer.io took the row but has not applied it. Look in its activity log, see whether the person is "
            "suppressed, and check that both keys in retl.yml are of one workspace."
        )
        return people.read_back(self, rows, lambda row: row.rejected(error, in_doubt=True))


class People(_Confirmed):
    searchable = (*_IDENTIFIERS, "cio_id")
    values = Values(max_bytes=1000, max_json=1000, instant="seconds", date="seconds")
    field_values = {"id": _ID, "email": _EMAIL}
    refused_fields = {rf"(?!{_TOPIC}){_RESERVED}(\..*)?": f"is reserved. Remove it. A topic is {_TOPIC}topic_<id>."}
    max_fields = 300
    erases = "the person and their opt-outs"

    def problems(self) -> Iterator[str]:
        for name in self.sync.fields:
            if len(name.encode()) > 150:
                yield f"the name '{name}' is over 150 bytes. Shorten it."

    @cached_property
    def _other_identifiers(self) -> list[str]:
        mapped = self.sync.fields.keys() - set(self.sync.match)
        return list(self._identifying([name for name in _IDENTIFIERS if name in mapped]))

    def values_for(self, field: str) -> Values:
        if field == "unsubscribed" or field.startswith(_TOPIC):
            return people.consent(opt_in=field != "unsubscribed", resubscribe=self.options.resubscribe)
        return super().values_for(field)

    def needs_lookup(self, row: Row) -> bool:
        # An identifier changes only where the person is addressed by `cio_id`.
        return super().needs_lookup(row) or any(name in row.fields for name in self._other_identifiers)

    @_reading
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        for each in self.destination.app.post(_READ, key, json={"ids": values}, reads=True).json()["customers"] or ():
            person = each["customer"]
            held = {**person["attributes"], "unsubscribed": person["unsubscribed"]}
            held |= {name: value for name, value in person["identifiers"].items() if value}
            topics = exact_json.loads(held.get(_PREFERENCES) or "{}").get("topics") or {}
            held |= {_TOPIC + name: value for name, value in topics.items()}
            yield Record(held["cio_id"], {name: held.get(name) for name in (*fields, *_IDENTIFIERS)})

    @_batch
    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        clashes = people.clashes(self, rows, self._other_identifiers)
        yield from clashes.values()
        rows = [row for row in rows if row not in clashes]
        batch = [self._action(row, "identify", attributes=row.fields) for row in rows]
        yield from self._write(rows, "v2/batch", {"batch": batch})

    @_batch
    def delete(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        return self._write(rows, "v2/batch", {"batch": [self._action(row, "delete") for row in rows]})


class Segment(people.Membership[CustomerIoSettings, CustomerIoOptions], _Confirmed):
    id_form = kit.Form("[0-9]+", "segments/12")

    @_reading
    def _types(self, ids: list[str]) -> Iterator[str]:
        return (self.destination.app.get("segments/{}", id).json()["segment"]["type"] for id in ids)

    def begin(self) -> None:
        super().begin()
        if list(self._types([self.params["id"]])) != ["manual"]:
            raise Fatal(f"{self.object} is data-driven, and takes no members. Set `object` to a manual segment.")

    @_reading
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        spellings = dict.fromkeys([*values, *(self.identity(self.key(key), value) for value in values)])
        wanted = {"or": [{"attribute": {"field": key, "operator": "eq", "value": value}} for value in spellings]}
        body = {"filter": {"and": [{"segment": {"id": int(self.params["id"])}}, wanted]}}
        # An identifier has one person, so that one page holds them all.
        page = self.destination.app.post("customers", params={"limit": 1000}, json=body, reads=True).json()
        return (Record(person["cio_id"], {"email": None, **person}) for person in page["identifiers"] or ())

    @_batch
    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        # An ID that is not known would create a person.
        found = yield from people.owners(self, rows)
        path = f"v1/segments/{self.params['id']}/add_customers?id_type=cio_id"
        yield from self._write(list(found), path, {"ids": [person.id for person in found.values()]})

    @_batch
    def delete(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        found = yield from people.owners(self, rows)
        ids = {row: id for row, person in found.items() if (id := person.fields.get("id"))}
        error = "The API removes only people who have an `id`. Give this person one, or remove them in Customer.io."
        yield from (row.rejected(error) for row in found if row not in ids)
        path = f"v1/segments/{self.params['id']}/remove_customers"
        yield from self._write(list(ids), path, {"ids": list(ids.values())})


class Events(_Base):
    values = Values(instant="seconds", date="seconds")
    field_values = {"event_name": Values(as_text=True, max_bytes=100), "timestamp": kit.EventTime(instant="seconds")}
    # An event with no time counts as new, so that a load of history would start campaigns.
    required = ("event_name", "timestamp")

    def problems(self) -> Iterator[str]:
        for name in self.sync.fields:
            if name in _ADDRESSES and not self.options.override_addresses:
                yield f"the field '{name}' redirects emails. Rename it, or set `options.override_addresses: true`."

    @_batch
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        batch = []
        for row in rows:
            attributes = row.attributes
            event = {"name": attributes.pop("event_name"), "timestamp": attributes.pop("timestamp")}
            batch.append(self._action(row, "event", id=_ulid(row.change_id), attributes=attributes, **event))
        refused = self._post(rows, "v2/batch", {"batch": batch})
        yield from refused.values()
        yield kit.all_succeeded(row for row in rows if row not in refused)


def _ulid(change_id: str) -> str:
    """The same for every attempt at a change. Its leading zeros keep the ULID's own time in the past."""
    digest = hashlib.sha256(change_id.encode()).digest()
    return "00" + "".join("0123456789ABCDEFGHJKMNPQRSTVWXYZ"[byte % 32] for byte in digest[:24])


class CustomerIo(kit.ResourceDestination[CustomerIoSettings, CustomerIoOptions]):
    resources = {"people": People, "events": Events, "segments/{id}": Segment}
    default_object = "people"
    limits = kit.Limits(rows=1000, rate="100/s")
    open_schema = True

    def base_url(self) -> str:
        return self.address({"us": "https://track.customer.io", "eu": "https://track-eu.customer.io"}) + "/api"

    def auth(self) -> kit.Auth:
        return kit.basic(self.settings.site_id, self.settings.api_key)

    @cached_property
    def app(self) -> kit.Client:
        host = self.address({"us": "https://api.customer.io", "eu": "https://api-eu.customer.io"})
        return kit.Client(self.context, f"{host}/v1", auth=kit.bearer(self.settings.app_api_key))

    def account(self) -> str:
        found = self.http.get("v1/accounts/region").json()
        if found["region"] != self.settings.region:
            raise Fatal(f"The workspace is hosted in another region. Set `region: {found['region']}` in retl.yml.")
        # A bad App API key is to show before the first write, and not after it.
        self.app.get("segments")
        return f"{found['region']}:{found['environment_id']}"

    def objects(self) -> list[str]:
        segments = self.app.get("segments").json()["segments"] or ()
        return ["people", "events", *(f"segments/{each['id']}" for each in segments if each["type"] == "manual")]
