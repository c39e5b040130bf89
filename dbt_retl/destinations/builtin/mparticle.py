"""mParticle: user attributes and custom events. Each row is a batch of the Events API, which is about one user.

A bulk request gets a 202 even if some of its batches fail, so every rule is checked here first.
https://docs.mparticle.com/developers/server/json-reference
https://docs.mparticle.com/guides/default-service-limits
"""

import re
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import model_validator

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import FieldInfo, Invalid, Outcome, Row
from dbt_retl.destinations.kit.values import check_size
from dbt_retl.validation import keyword

USER_IDS = (
    *("customer_id", "email", "mobile_number", "phone_number_2", "phone_number_3", "other"),
    *(f"other_id_{number}" for number in range(2, 11)),
    *("facebook", "facebook_custom_audience_id", "twitter", "google", "microsoft", "yahoo", "alias"),
)
GUID_IDS = (
    *("ios_advertising_id", "ios_idfv", "android_advertising_id", "fire_advertising_id"),
    *("roku_advertising_id", "roku_publisher_id", "microsoft_advertising_id", "microsoft_publisher_id"),
)
IDENTIFIERS = (*USER_IDS, *GUID_IDS, "android_uuid", "push_token", "amp_id", "mpid")
_RESERVED = ("firstname", "lastname", "age", "gender", "mobile", "address", "city", "state", "zip", "country")
_EVENT_KEYS = ("event_name", "timestamp", "custom_event_type")
_EVENT_TYPES = ("navigation", "location", "search", "transaction", "user_content", "user_preference", "social", "other")
_MILLISECONDS = kit.Values(kind="instant", instant="milliseconds")


class MParticleSettings(kit.Settings):
    api_key: kit.Secret
    """The server-to-server key of a feed or platform input."""
    api_secret: kit.Secret
    """The secret of that key."""
    pod: kit.Keyword[Literal["us1", "us2", "eu1", "au1"]] | None = None
    """Where the account is hosted."""
    base_url: kit.SecretUrl | None = None
    """The address of the Events API, in place of `pod`."""
    environment: kit.Keyword[Literal["production", "development"]] = "production"
    """The mParticle environment that the data is marked with."""

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        # No default: a guess could send personal data to another continent.
        if bool(self.pod) == bool(self.base_url):
            raise ValueError("give either `pod` (us1, us2, eu1 or au1) or `base_url`.")
        return self


def _text(name: str, value: Any, longest: int = 4096) -> str:
    """mParticle documents values as strings, and a string keeps every digit."""
    if isinstance(value, dict | list):
        raise Invalid(f"{name} is nested, which mParticle does not take. Flatten it or cast it to text.")
    text = exact_json.as_text(value)
    if (length := len(text.encode("utf-16-le")) // 2) > longest:
        raise Invalid(f"{name} holds text of {length:,} characters; mParticle takes {longest:,}. Shorten it.")
    return text


class Batches(kit.Resource[MParticleSettings, kit.Options]):
    # Only the Identity API can change an identity, and it takes a platform's key, not a feed's.
    keys = tuple(
        kit.Key(name, case_insensitive=name in ("email", *GUID_IDS), on_change="invalid") for name in IDENTIFIERS
    )
    values = kit.Values(kind="text", max_items=1000)
    own_fields: tuple[str, ...] = ()

    def describe(self) -> list[FieldInfo]:
        ids = [FieldInfo(name, matchable=True, recommended=name == "customer_id") for name in IDENTIFIERS]
        names = self.own_fields or [f"${name}" for name in _RESERVED]
        return ids + [FieldInfo(name, required=name in self.required) for name in names]

    def problems(self) -> Iterator[str]:
        ids = (*self.sync.match, *self.sync.identifiers)
        names = [name for name in self.sync.fields if name not in (*ids, *self.own_fields)]
        if not ids:
            yield "mParticle needs a `match` or `identifiers` to find the user. Add one, such as customer_id."
        if len(names) > 100:
            yield f"{len(names)} attributes are mapped; mParticle takes 100. Map fewer."
        for name in names:
            if len(name) > 256:
                yield f"the name '{name[:40]}...' is over 256 characters. Shorten it."

    def limits_for(self, changes: int) -> kit.Limits:
        return MParticle.limits

    def _batch(self, row: Row, **parts: Any) -> dict[str, Any]:
        ids: dict[str, Any] = {}
        for name in (*self.sync.match, *self.sync.identifiers):
            # A blank identity would join every user who lacks one.
            if (value := row.fields.get(name)) is None or not (text := _text(name, value)).strip():
                continue
            if name == "mpid":
                if not re.fullmatch(r"-?[0-9]{1,19}", text) or not -(2**63) <= int(text) < 2**63:
                    raise Invalid("mpid must be a 64-bit integer. Correct it in the model.")
                ids[name] = int(text)
            elif name in GUID_IDS and not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text.lower()):
                raise Invalid(f"{name} must be a GUID with dashes, or null. Correct it in the model.")
            # All zeros is what every device reports when tracking is off.
            elif name not in GUID_IDS or text.strip("0-"):
                ids.setdefault("user_identities" if name in USER_IDS else "device_info", {})[name] = text
        if not ids:
            raise Invalid("the row has no identifier that names a user. Fill one in the model.")
        batch = {"environment": self.settings.environment, "source_request_id": row.change_id, **ids}
        batch |= {name: part for name, part in parts.items() if part}
        # mParticle takes 128 KB. The rest is room for its own way of counting.
        check_size("the row", batch, 125_000)
        return batch

    def _upload(self, path: str, rows: list[Row]) -> Outcome:
        reply = self.http.post(path, json=[row.item for row in rows], cost=len(rows), expect=202)
        # Errors name no row. Splitting finds it, and mParticle drops the repeats by their request ID.
        if (reply.json() or {}).get("errors"):
            raise kit.BatchRefused(reply.summary())
        return kit.all_succeeded(rows)


class UserAttributes(Batches):
    def prepare(self, row: Row) -> None:
        values = {
            name: [_text(name, v, 512) for v in value if v is not None] if type(value) is list else _text(name, value)
            for name, value in row.attributes.items()
            if value is not None
        }
        # A null would be stored as a tag.
        deleted = [name for name in row.attributes if name not in values]
        row.item = self._batch(row, user_attributes=values, deleted_user_attributes=deleted)
        # Clearing changes no identity.
        if row.change.clears:
            row.former = ()

    @kit.limit(bytes=255_000)
    def upsert(self, rows: list[Row]) -> Outcome:
        return self._upload("bulkevents", rows)

    # For `on_remove: clear` alone, as nothing tells whether a profile exists.
    update = upsert


class Events(Batches):
    required = ("event_name",)
    own_fields = _EVENT_KEYS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._event_names: set[str] = set()

    def prepare(self, row: Row) -> None:
        fields = row.attributes
        if not (name := _text("event_name", fields.get("event_name", ""), 256)).strip():
            raise Invalid("event_name is empty, and mParticle needs one for each event. Fill it in the model.")
        if (kind := keyword(fields.get("custom_event_type") or "other")) not in _EVENT_TYPES:
            raise Invalid(f"custom_event_type must be one of {', '.join(_EVENT_TYPES)}.")
        data: dict[str, Any] = {"event_name": name, "custom_event_type": kind}
        data["source_message_id"] = str(uuid.uuid5(uuid.NAMESPACE_OID, row.change_id))
        data["custom_attributes"] = {
            n: _text(n, v) for n, v in fields.items() if n not in _EVENT_KEYS and v is not None
        }
        if "timestamp" in fields:
            given = fields["timestamp"]
            moment = data["timestamp_unixtime_ms"] = _MILLISECONDS.convert(given, "instant")
            # Outside this range a number is in another unit.
            if type(moment) is not int or (str(given) == str(moment) and not 10**11 <= moment < 10**14):
                raise Invalid("timestamp must be a date, a timestamp or epoch milliseconds. Fill or cast it.")
        row.item = self._batch(row, events=[{"event_type": "custom_event", "data": data}])
        if name not in self._event_names and len(self._event_names) >= 1000:
            raise Invalid("event_name: mParticle drops events past 1,000 distinct names. Move what varies to a field.")
        self._event_names.add(name)

    @kit.limit(bytes=255_000)
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        # Events over 30 days old disturb audiences. An hour is allowed for the request to get through.
        oldest = (time.time() - 30 * 86400 + 3600) * 1000
        old = [row for row in rows if row.item["events"][0]["data"].get("timestamp_unixtime_ms", oldest) < oldest]
        parts = {"bulkevents/historical": old, "bulkevents": [row for row in rows if row not in old]}
        return (self._upload(path, part) for path, part in parts.items() if part)


class MParticle(kit.ResourceDestination[MParticleSettings, kit.Options]):
    resources = {"user_attributes": UserAttributes, "events": Events}
    default_object = "user_attributes"
    modes = ("upsert", "append_only")
    # The rate counts rows, and keeps a third full request out of any one second, in which 270 are allowed.
    limits = kit.Limits(rows=100, bytes=220_000, rate="180/s")
    identifiers = IDENTIFIERS
    open_schema = True

    def base_url(self) -> str:
        return self.address(f"https://s2s.{self.settings.pod}.mparticle.com").removesuffix("/v2") + "/v2"

    def auth(self) -> kit.Auth:
        return kit.basic(self.settings.api_key, self.settings.api_secret)

    def judge(self, reply: kit.Reply) -> None:
        if reply.status in (401, 403):
            raise kit.Fatal(f"{reply.summary()}. Check api_key, api_secret and pod in retl.yml.")
        super().judge(reply)

    def account(self) -> str:
        # The API does not name a key's workspace, so only the secret can change unnoticed.
        return f"{self.settings.environment} {kit.plain(self.settings.api_key)}"
