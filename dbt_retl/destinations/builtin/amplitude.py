"""Amplitude: user properties, group properties and events. None of them can be read back in bulk."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import Invalid, Key, Outcome, Row, Values, limit, plain
from dbt_retl.errors import nearest
from dbt_retl.validation import listed

PLACEHOLDERS = {
    "", '""', "anonymous", "nil", "none", "null", "n/a", "na", "undefined", "unknown", "0", "-1", "{}", "lmy47d",
    "00000000-0000-0000-0000-000000000000",
}  # fmt: skip
EVENT_FIELDS = (
    "device_id", "session_id", "insert_id", "price", "quantity", "revenue", "productId", "revenueType", "app_version",
    "platform", "os_name", "os_version", "device_brand", "device_manufacturer", "device_model", "carrier", "language",
    "country", "region", "city", "dma", "location_lat", "location_lng", "ip",
)  # fmt: skip
"""These take the prefix `event.`, so that a column which happens to be named `city` moves nobody."""
_NAMED_ROWS = {
    "events_with_invalid_fields": "is not valid",
    "events_with_missing_fields": "is missing",
    "events_with_invalid_id_lengths": "has a length that is not allowed",
}
_TIME = "%Y-%m-%dT%H:%M:%S"
_TEXT = Values(as_text=True, max_text=1024)


class AmplitudeSettings(kit.Settings):
    api_key: kit.Secret
    """The project's API key."""
    region: kit.Keyword[Literal["us", "eu"]] = "us"
    """Where the project's data is kept."""
    base_url: kit.SecretUrl | None = None
    """The address of the API, in place of `region`."""


def _operations(properties: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in properties.items() if value is not None}
    cleared = {name: "-" for name in properties if name not in values}
    return {name: operands for name, operands in (("$set", values), ("$unset", cleared)) if operands}


def _take(fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Removes the fields that have the prefix, and gives them without it."""
    return {name.removeprefix(prefix): fields.pop(name) for name in list(fields) if name.startswith(prefix)}


class AmplitudeResource(kit.Resource[AmplitudeSettings, kit.Options]):
    # Amplitude compares dates as text, and only in this form.
    values = Values(max_text=1024, max_depth=39, instant=_TIME, date=_TIME)


class Uploaded(AmplitudeResource):
    """What goes through the Batch API, as events."""

    keys = (
        Key("user_id", on_change="new_record", values=_TEXT),
        Key("device_id", on_change="new_record", recommended=False, values=_TEXT),
    )

    def problems(self) -> Iterator[str]:
        if sum(name.startswith("groups.") for name in self.sync.fields) > 5:
            yield "Amplitude drops the group types past the fifth. Map fewer."

    def _event(self, row: Row, fields: dict[str, Any]) -> dict[str, Any]:
        """What says whose event it is. It takes the groups out of `fields`."""
        if row.key is None or row.key.strip().lower() in PLACEHOLDERS:
            raise Invalid(f"Amplitude takes '{row.key}' for a placeholder and not an ID. Leave the row out.")
        groups = {
            type: [exact_json.as_text(each) for each in value] if isinstance(value, list) else exact_json.as_text(value)
            for type, value in _take(fields, "groups.").items()
            if value not in (None, "", [])
        }
        if sum(len(listed(value)) for value in groups.values()) > 10:
            raise Invalid("Amplitude drops the groups past the tenth. Send fewer.")
        return {self.sync.match[0]: row.key, "insert_id": row.change_id} | ({"groups": groups} if groups else {})

    def _upload(self, rows: list[Row]) -> Iterator[Outcome]:
        # By default an ID of under five characters is dropped.
        body = {"api_key": plain(self.settings.api_key), "options": {"min_id_length": 1}}
        reply = self.http.post("batch", json=body | {"events": [row.item for row in rows]}, accept=[400, 429])
        if reply.ok:
            if reply.json()["events_ingested"] != len(rows):
                raise kit.UnexpectedReply(f"it does not account for {len(rows)} events")
            yield kit.all_succeeded(rows)
            return
        answer = reply.json() or {}
        named = {
            index: rows[index].rejected(f"{field}: Amplitude says that it {problem}. {answer['error']}")
            for kind, problem in _NAMED_ROWS.items()
            for field, indexes in (answer.get(kind) or {}).items()
            for index in indexes
        }
        for index in answer.get("silenced_events") or ():
            named[index] = rows[index].rejected("Amplitude has silenced this user or device. Ask its support why.")
        spent = {id for kind in ("users", "devices") for id in answer.get(f"exceeded_daily_quota_{kind}") or ()}
        for row in rows:
            if row.key in spent or row.item.get("device_id") in spent:
                named[row.position] = row.waiting("This user or device has used up Amplitude's daily quota.")
        if not named:
            self.destination.judge(reply)
        # Nothing was stored, and the kit sends the other rows again.
        yield from named.values()
        raise kit.BatchRefused(reply.summary())


class Users(Uploaded):
    def prepare(self, row: Row) -> None:
        fields = row.attributes
        for name in fields:
            if name.startswith("groups.") and fields[name] in (None, "", []) and row.previous.get(name):
                raise Invalid(f"{name}: Amplitude cannot take a user out of a group. Send another, or `skip_nulls`.")
        event = self._event(row, fields)
        row.item = event | {"event_type": "$identify", "user_properties": _operations(fields)}

    @limit(rows=2000, bytes=19_000_000)
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        return self._upload(rows)


class Events(Uploaded):
    field_values = {
        **dict.fromkeys(("event_type", "event.device_id", "event.insert_id"), _TEXT),
        # Epoch seconds would be stored as a day in 1970.
        "time": kit.EventTime(instant="milliseconds"),
    }
    required = ("event_type",)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name in _take(dict(self.sync.fields), "event."):
            if name not in EVENT_FIELDS:
                yield f"an event has no field '{name}' of its own. {nearest(name, EVENT_FIELDS)}"

    def prepare(self, row: Row) -> None:
        fields = {name: value for name, value in row.attributes.items() if value is not None}
        own = {name: fields.pop(name) for name in ("event_type", "time") if name in fields} | _take(fields, "event.")
        if own.get("event_type", "").startswith(("$identify", "$groupidentify", "[Amplitude]")):
            raise Invalid("event_type: Amplitude reserves this name. Choose another.")
        event = self._event(row, fields)
        # Events that shared an empty insert_id could count as one.
        own["insert_id"] = own.get("insert_id") or row.change_id
        row.item = event | own | {self.sync.match[0]: row.key, "event_properties": fields}

    @limit(rows=2000, bytes=19_000_000)
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        return self._upload(rows)


class Groups(AmplitudeResource):
    """The Batch API wants a user for each group's update, so these have an endpoint of their own."""

    keys = (Key("group_value", on_change="new_record", values=_TEXT),)

    def limits_for(self, changes: int) -> kit.Limits:
        # A request takes 1,024 properties, which may mean those of all its groups together.
        rows = max(1, 1024 // max(1, len(self.sync.fields) - 1))
        return replace(super().limits_for(changes), rows=rows, max_rows=rows)

    @limit(rows=1024, bytes=1_000_000)
    def upsert(self, rows: list[Row]) -> Outcome:
        type = self.params["group_type"]
        groups = [
            {"group_type": type, "group_value": row.key, "group_properties": _operations(row.attributes)}
            for row in rows
        ]
        form = {"api_key": plain(self.settings.api_key), "identification": exact_json.dumps(groups)}
        if self.http.post("groupidentify", data=form).text.strip().strip('"').lower() != "success":
            raise kit.UnexpectedReply("it does not say 'success'")
        return kit.all_succeeded(rows)


class Amplitude(kit.ResourceDestination[AmplitudeSettings, kit.Options]):
    resources = {"users": Users, "groups/{group_type}": Groups, "events": Events}
    default_object = "users"
    # https://amplitude.com/docs/apis/analytics/batch-event-upload limits each user's events, and not requests.
    limits = kit.Limits(rows=2000, timeout=60)
    needs_previous = True
    open_schema = True
    url = {"us": "https://api2.amplitude.com", "eu": "https://api.eu.amplitude.com"}

    def judge(self, reply: kit.Reply) -> None:
        if reply.status == 400 and re.search(r"invalid.api.key", reply.text, re.IGNORECASE):
            raise kit.Fatal(f"{reply.summary()}. Check `api_key` and `region` in retl.yml.")
        if reply.status == 429:
            raise kit.Throttled(reply.summary(), retry_after=30)
        super().judge(reply)

    def account(self) -> str:
        """No endpoint names a key's project. An upload of nothing gives Amplitude the chance to refuse the key."""
        key = plain(self.settings.api_key)
        with suppress(kit.BatchRefused):
            self.http.post("batch", json={"api_key": key, "events": []}, reads=True)
        return key
