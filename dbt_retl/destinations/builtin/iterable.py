"""Iterable: users, static lists and custom events."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import (
    Fatal,
    FieldInfo,
    HeaderSecret,
    Job,
    Key,
    Kind,
    Outcome,
    Record,
    Row,
    Values,
    limit,
    people,
)

_TIME = "%Y-%m-%d %H:%M:%S +00:00"
_KINDS: dict[str, Kind] = {"long": "integer", "double": "number", "boolean": "boolean", "date": "instant"}
_CONSENT = ("emailListIds", "unsubscribedChannelIds", "unsubscribedMessageTypeIds", "subscribedMessageTypeIds")
_MANAGED = (
    "itblInternal", "itblDS", "itblUserId", "profileUpdatedAt", "receivedSMSDisclaimer", "signupDate", "signupSource",
)  # fmt: skip
_USER_ID = kit.Form(r"[ -~]*[!-~]", "printable ASCII with no space at its end")
_FORMS = {"email": kit.EMAIL, "userId": _USER_ID, "phoneNumber": kit.PHONE}
_NO_USER = (
    "error.users.noUserWithIdExists", "UnknownUserIdError", "UnknownEmailError", "InvalidEmailAddressError",
    "InvalidUserIdError",
)  # fmt: skip
_SETTLING = 60
"""Seconds that Iterable asks for between a write and a request that depends on it."""


class IterableSettings(kit.Settings):
    api_key: HeaderSecret
    """A server-side API key of the project."""
    project_type: kit.Keyword[Literal["email", "user_id", "hybrid"]]
    """What identifies a user, as the project's settings show. The API does not tell."""
    region: kit.Keyword[Literal["us", "eu"]] = "us"
    """The project's data centre."""
    base_url: kit.SecretUrl | None = None
    """The API's address, up to and with `/api`, in place of the region's."""


class IterableOptions(kit.Options):
    delete_permanently: bool = False
    """Lets the sync delete users, with their history."""
    create_users: bool = False
    """Lets a list's sync create the users that it does not find."""
    create_fields: bool | None = None
    """Whether unknown fields are created. By default the project's setting decides."""


class _Field(Values):
    def convert(self, value: Any, kind: Kind) -> Any:
        if isinstance(value, list):
            return [self.convert(item, kind) for item in value]
        value = super().convert(value, kind)
        # The first value fixes a new field's type for good, and a whole number would make it `long`.
        if (self.kind or kind) == "number" and type(value) in (int, Decimal) and value == int(value):
            return Decimal(f"{int(value)}.0")
        return value

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        # Objects are merged, so that what others put in them is no difference.
        if isinstance(sent, dict) and isinstance(found, dict):
            return all(self.same(value, found.get(name), "unknown") for name, value in sent.items())
        if isinstance(sent, list) and isinstance(found, list) and self.kind:
            return len(sent) == len(found) and all(self.same(*pair, kind) for pair in zip(sent, found, strict=True))
        return super().same(sent, found, kind)


class _Base(kit.Resource[IterableSettings, IterableOptions]):
    keys: Sequence[Key] = (Key("email", case_insensitive=True), Key("userId"))
    values = _Field(max_text=32_000, max_integer=2**63 - 1, instant=_TIME, date=_TIME)
    field_values = {name: Values(as_text=True, form=form) for name, form in _FORMS.items()}
    refused_fields = {r".*\..*": "has a dot, which Iterable reads as nesting. Map it as an `object`."}

    def _not_unique(self) -> str | None:
        return {"email": "userId", "user_id": "email"}.get(self.settings.project_type)

    def problems(self) -> Iterator[str]:
        if (name := self._not_unique()) in self.sync.match:
            other = "userId" if name == "email" else "email"
            yield f"'{name}' is not unique in a project of this type. Set `match` to {other}."

    def fixed_fields(self) -> list[FieldInfo]:
        return [FieldInfo(f.name, kind="text") if f.name == self._not_unique() else f for f in super().fixed_fields()]

    def needs_lookup(self, row: Row) -> bool:
        # A read can lag behind a write, and would then miss what is to be deleted.
        return row.change.op != "delete" and super().needs_lookup(row)

    def _new_fields(self) -> dict[str, bool]:
        return {} if self.options.create_fields is None else {"createNewFields": self.options.create_fields}

    @limit(rate="90/s", group="read")
    def _users(self, values: list[Any], key: str) -> Iterator[dict[str, Any] | None]:
        """For each value in turn, its user's fields or None."""
        for value in values:
            path = "users/getByEmail" if key == "email" else "users/byUserId"
            reply = self.http.get(path, params={key: value}, accept=[400, 404, 500])
            if reply.ok and reply.json() != {}:
                user = dict(reply.json()["user"])
                yield {**user.pop("dataFields", {}), **user}
            elif reply.ok or (reply.json() or {}).get("code") in _NO_USER:
                yield None
            else:
                kit.judge_status(reply)
                raise Fatal(f"{reply.summary()}. A user could not be read: check the address in retl.yml.")

    def _field_and_value(self, field: str, value: Any) -> tuple[str, str]:
        return field, self.identity(self.key(field), value)

    def _reasons(self, answer: dict[str, Any]) -> dict[tuple[str, str], str]:
        """For each value that the reply lists as failed, the name of its list, such as `invalidEmails`."""
        lists = {**(answer.get("failedUpdates") or {}), "disallowedEventNames": answer.get("disallowedEventNames")}
        reasons: dict[tuple[str, str], str] = {}
        for reason, values in lists.items():
            field = "email" if "Emails" in reason else "userId" if "UserIds" in reason else "event_name"
            reasons |= {self._field_and_value(field, value): reason for value in values or ()}
        return reasons

    def _bulk(self, rows: list[Row], path: str, body: Any) -> Iterator[Outcome]:
        """The reply counts the failures and names their identifiers, but not their rows."""
        answer = self.http.post(path, json=body).json()
        failed = max(len(rows) - answer["successCount"], answer.get("failCount") or 0)
        reasons = self._reasons(answer)
        named = {
            row: reason
            for row in (rows if reasons else ())
            for name in row.fields.keys() & {"email", "userId", "event_name"}
            if (reason := reasons.get(self._field_and_value(name, row.fields[name])))
        }
        # A conflict may be listed under the other user's identifier, who can be in this request too.
        if len(named) != failed or any(reason.startswith("conflict") for reason in reasons.values()):
            if len(rows) == 1 and path.startswith("lists") and not answer.get("failCount"):
                yield rows[0].missing()
                return
            raise kit.BatchRefused(f"Iterable did not apply it: {', '.join(sorted({*reasons.values()})) or answer}")
        dropped = answer.get("filteredOutFields") or ()
        for row in rows:
            if (reason := named.get(row, "")).startswith("notFound"):
                yield row.missing()
            elif reason:
                yield row.rejected(f"Iterable lists it in {reason}.")
            elif lost := [name for name in dropped if row.fields.get(name.partition(".")[0]) is not None]:
                remedy = "Add it to the project's schema, or set `options.create_fields: true`."
                yield row.rejected(f"{lost[0]}: Iterable dropped this unknown field. {remedy}", in_doubt=True)
            else:
                yield row.succeeded()


class Users(_Base, people.Queued[IterableSettings, IterableOptions]):
    searchable = ("email", "userId")
    refused_fields = {
        **_Base.refused_fields,
        "|".join(_CONSENT): "would overwrite people's subscriptions. Remove it.",
        "|".join(_MANAGED): "is managed by Iterable. Remove it.",
    }
    erases = "the user and their history"

    @cached_property
    def _types(self) -> dict[str, str]:
        return dict(self.http.get("users/getFields").json()["fields"])

    def describe(self) -> Sequence[FieldInfo]:
        # A field of any type can hold a list.
        kinds = {n: _KINDS.get(t, "unknown") for n, t in self._types.items() if self.sync.fields.get(n) != "json"}
        names = [name for name in self._types if "." not in name and name not in ("email", "userId")]
        rest = [FieldInfo(n, kind=kinds.get(n, "unknown"), writable=n not in (*_CONSENT, *_MANAGED)) for n in names]
        return self.fixed_fields() + rest

    def values_for(self, field: str) -> Values:
        return self.field_values.get(field) or replace(self.values, kind=_KINDS.get(self._types.get(field, "")))

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[tuple[Any, Record]]:
        for value, user in zip(values, self._users(values, key), strict=True):
            if user:
                yield value, Record(user.get("itblUserId") or user[key], {name: user.get(name) for name in fields})

    @limit(rows=1000, bytes=4_000_000, rate="4/s")
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        key = self.sync.match[0]
        users = [{key: row.key, "dataFields": row.attributes, "mergeNestedObjects": True} for row in rows]
        return self._bulk(rows, "users/bulkUpdate", {"users": users, **self._new_fields()})

    @limit(rows=1000, rate="90/s")
    def rename(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        """A job, so that the fields follow only once the new value leads to the user."""
        key, queued = self.sync.match[0], []
        for row in rows:
            path, body = "users/update", {key: row.old_key, "dataFields": {key: row.key}}
            if self.settings.project_type == "email":
                path, body = "users/updateEmail", {"currentEmail": row.old_key, "newEmail": row.key}
            reply = self.http.post(path, json=body, accept=[400, 409])
            if reply.json()["code"] == "Success":
                queued.append(row)
            else:
                yield row.rejected(reply.summary())
        if queued:
            yield Job(queued[0].change_id, pause=_SETTLING)

    @limit(rows=1000, rate="90/s")
    def delete(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        key, queued = self.sync.match[0], []
        for row in rows:
            reply = self.http.delete("users/{}" if key == "email" else "users/byUserId/{}", row.key, accept=[400, 404])
            if reply.ok and reply.json()["code"] == "Success":
                queued.append(row)
            else:
                yield row.rejected(reply.summary()) if any(self._users([row.key], key)) else row.missing()
        yield from self.confirm(queued, (5, 15, _SETTLING - 20))

    def look(self, rows: list[Row]) -> dict[Row, Outcome]:
        """At deletes and renames. A renamed user's fields are sent afterwards."""
        error = "Iterable has not applied it yet."
        return people.read_back(self, rows, lambda row: row.waiting(error, in_doubt=True), self.sync.fields)


class StaticList(people.Membership[IterableSettings, IterableOptions], _Base):
    id_form = kit.Form("[0-9]+", "lists/12")

    def begin(self) -> None:
        # Joining or leaving a suppression list would stop or resume a person's messages.
        if self.object.lower() not in self.destination.objects():
            raise Fatal(f"{self.object} is not a static list of this project. Set `object` to one that is.")

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        for value, user in zip(values, self._users(values, key), strict=True):
            if user and int(self.params["id"]) in (user.get("emailListIds") or ()):
                yield Record(user.get("itblUserId") or user[key], {key: value})

    def _members(self, rows: list[Row]) -> dict[str, Any]:
        return {"listId": int(self.params["id"]), "subscribers": [{self.sync.match[0]: row.key} for row in rows]}

    @limit(rows=1000, bytes=4_000_000, rate="4/s", group="lists")
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        creates = self.options.create_users
        # A project of this type ignores `updateExistingUsersOnly`.
        if self.settings.project_type == "email" and not creates:
            users = dict(zip(rows, self._users([row.key for row in rows], "email"), strict=True))
            yield from (row.missing() for row in rows if not users[row])
            rows = [row for row in rows if users[row]]
        if rows:
            body = self._members(rows) | {"updateExistingUsersOnly": not creates}
            yield from self._bulk(rows, "lists/subscribe", body)

    @limit(rows=1000, bytes=4_000_000, rate="4/s", group="lists")
    def delete(self, rows: list[Row]) -> Iterator[Outcome]:
        return self._bulk(rows, "lists/unsubscribe", self._members(rows) | {"channelUnsubscribe": False})


class Events(_Base):
    field_values = {
        **_Base.field_values,
        "event_name": Values(as_text=True),
        "timestamp": kit.EventTime(instant="seconds"),
    }
    required = ("event_name", "timestamp")

    @limit(rows=1000, bytes=4_000_000, rate="9/s")
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        events = []
        for row in rows:
            data = row.attributes
            event = {"id": row.change_id, "eventName": data.pop("event_name"), "createdAt": data.pop("timestamp")}
            events.append({self.sync.match[0]: row.key, **event, "dataFields": data, **self._new_fields()})
        return self._bulk(rows, "events/trackBulk", {"events": events})


class Iterable(kit.ResourceDestination[IterableSettings, IterableOptions]):
    resources = {"users": Users, "events": Events, "lists/{id}": StaticList}
    default_object = "users"
    limits = kit.Limits(rows=1000, timeout=60)
    open_schema = True
    url = {"us": "https://api.iterable.com/api", "eu": "https://api.eu.iterable.com/api"}

    def auth(self) -> kit.Auth:
        return kit.header("api-key", self.settings.api_key)

    def account(self) -> str:
        """No call names the project, so its oldest message type stands for it."""
        types = self.http.get("messageTypes").json()["messageTypes"]
        if not types:
            return self.settings.api_key.get_secret_value()
        oldest = min(types, key=lambda each: each["id"])
        return f"{self.settings.region}:{oldest['id']}:{oldest.get('createdAt')}"

    def objects(self) -> list[str]:
        lists = self.http.get("lists").json()["lists"]
        return ["users", "events", *(f"lists/{each['id']}" for each in lists if each["listType"] == "Standard")]
