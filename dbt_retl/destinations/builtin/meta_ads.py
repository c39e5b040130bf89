"""Meta's Custom Audiences and Conversions API."""

import hashlib
import hmac
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from string import ascii_lowercase
from typing import Any

from dbt_retl import exact_json, redaction
from dbt_retl.destinations import kit
from dbt_retl.destinations.builtin import ads
from dbt_retl.destinations.builtin.ads import DAY, Member, present
from dbt_retl.destinations.kit import (
    Fatal,
    HeaderSecret,
    Invalid,
    Job,
    Outcome,
    Reply,
    Row,
    Values,
    all_succeeded,
    plain,
)

# Each hashed field's name in an event. In an audience it is `_COLUMNS`.
_USER_DATA = {
    "email": "em", "phone": "ph", "first_name": "fn", "last_name": "ln", "city": "ct", "state": "st",
    "postal_code": "zp", "country": "country", "gender": "ge",
}  # fmt: skip
_COLUMNS = dict(zip(_USER_DATA, ("EMAIL", "PHONE", "FN", "LN", "CT", "ST", "ZIP", "COUNTRY", "GEN"), strict=True))
_GROUPS = (
    ("email",),
    ("phone",),
    ("first_name", "last_name", "postal_code"),
    ("first_name", "last_name", "city", "state"),
)
_OWN_IDS = ("external_id", "fbc", "fbp", "lead_id", "madid")
_BROWSER = ("client_ip_address", "client_user_agent")
_UNHASHED = (*_OWN_IDS, *_BROWSER)
_EVENT = ("event_id", "event_name", "event_time", "action_source", "event_source_url", "opt_out", "app_data")
_SOURCES = ("website", "app", "email", "phone_call", "chat", "physical_store", "system_generated", "other")
_NEEDS = {"website": ("event_source_url", "client_user_agent"), "app": ("app_data",)}
_THROTTLED = (4, 17, 32, 613, *range(80000, 80015))
_NO_SUCH_OBJECT, _FLAGGED, _TOO_SMALL = 33, 1713230, 1870047


class MetaAdsSettings(kit.Settings):
    access_token: HeaderSecret
    """A system user's token."""
    app_secret: kit.Secret | None = None
    """The secret of the token's app, if the app requires proof of it."""
    base_url: kit.SecretUrl | None = None
    """The address of the Graph API with its version, if not https://graph.facebook.com/v27.0."""


class _TooSmall(Fatal):
    """Meta refuses removals that would leave few members."""


@dataclass(frozen=True)
class _Code(Values):
    """A hash of one of a few short codes. Meta would take any other, and match nothing."""

    letters: str = ascii_lowercase
    length: int = 2
    wanted: str = "a two-letter country code"

    def convert(self, value: Any, kind: kit.Kind) -> Any:
        if value not in (None, "") and value not in _hashes(self.letters, self.length):
            raise Invalid(f"it is not {self.wanted}. Correct it in the model, or make it null.")
        return value


@cache
def _hashes(letters: str, length: int) -> frozenset[str]:
    return frozenset(hashlib.sha256("".join(code).encode()).hexdigest() for code in product(letters, repeat=length))


_FLAG = Values(kind="boolean")
_VALUES = {"country": _Code(), "gender": _Code(letters="mf", length=1, wanted="m or f"), "limited_data_use": _FLAG}


class Audience(ads.Members[MetaAdsSettings]):
    kinds = {**dict.fromkeys(_COLUMNS, "text"), "limited_data_use": "boolean"}
    details = ("country", "gender")
    required = ("limited_data_use",)
    field_values = _VALUES

    def describe(self) -> Sequence[kit.FieldInfo]:
        reply = self.http.get("{}", self.params["id"], params=self.destination.with_proof(fields="subtype"))
        if reply.json()["subtype"] != "CUSTOM":
            raise Fatal(f"{self.object} is not a customer list. Make a custom audience of that kind, and use its ID.")
        return super().describe()

    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        self._send(member for row in rows for member in row.item.members)
        yield all_succeeded(row for row in rows if not row.item.follows_removal)
        if any(row.item.follows_removal for row in rows):
            yield Job(ads.with_start_time(uuid.uuid4().hex), wait=False)

    def remove(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        try:
            self._send((member for row in rows for member in row.item.members), removes=True)
        except _TooSmall as error:
            yield from (row.waiting(error) for row in rows)
        else:
            yield all_succeeded(rows)

    def poll(self, job: Job) -> bool | None:
        """A removal takes up to a day, and Meta documents no way to tell when it is done."""
        return True if ads.age(job) >= DAY else None

    def results(self, job: Job, status: bool, rows: list[Row]) -> Iterator[Outcome]:
        # Adding is the quicker, so the removal of an old identifier may have taken the person out afterwards.
        try:
            self._send(member for row in rows if row.item for member in row.item.members)
        except kit.BatchRefused as refusal:
            yield from (row.again(refusal) for row in rows)
        else:
            yield all_succeeded(rows)

    def _send(self, members: Iterable[Member], removes: bool = False) -> None:
        for place, some in enumerate(ads.in_requests(members)):
            if place:
                self.context.wrote()
            self._request(some, removes)

    def _request(self, members: list[Member], removes: bool) -> None:
        names = [name for name in _COLUMNS if any(name in member.person for member in members)]
        schema = [_COLUMNS[name] for name in names]
        data = [[member.person.get(name, "") for name in names] for member in members]
        if any(member.fields.get("limited_data_use") for member in members):
            schema.append("DATA_PROCESSING_OPTIONS")
            for member, cells in zip(members, data, strict=True):
                cells.append(["LDU"] if member.fields.get("limited_data_use") else [])
        # With no session, the counts in the reply are of this request alone.
        payload = exact_json.dumps({"schema": schema, "is_raw": True, "data": data})
        form = self.destination.with_proof(payload=payload, method="DELETE" if removes else None)
        reply = self.http.post("{}/users", self.params["id"], data=form).json()
        if reply["num_invalid_entries"]:
            self.context.wrote()
            raise kit.BatchRefused(f"Meta dropped it as invalid: {reply.get('invalid_entry_samples')}")
        if reply["num_received"] != len(members):
            raise kit.UnexpectedReply(f"it counts {reply['num_received']} of {len(members)} rows")


class Conversions(ads.AdResource[MetaAdsSettings]):
    kinds = {
        **dict.fromkeys((*_EVENT, *_USER_DATA, *_UNHASHED, "currency"), "text"),
        "event_time": "instant", "value": "number", "custom_data": "json", "app_data": "json",
        "opt_out": "boolean", "limited_data_use": "boolean",
    }  # fmt: skip
    id_field = "event_id"
    required = ("event_id", "event_name", "event_time", "action_source", "limited_data_use")
    any_of = (*_GROUPS, *_OWN_IDS, _BROWSER)
    field_values = {
        **_VALUES,
        **dict.fromkeys(("event_id", "event_name", *_UNHASHED), Values(as_text=True)),
        "currency": ads.IsoCode(length=3),
        "event_time": Values(kind="instant", instant="seconds"),
        "action_source": Values(choices=_SOURCES),
        "value": Values(kind="number"),
        "opt_out": _FLAG,
    }

    def prepare(self, row: Row) -> None:
        # A primary key that happens to be called lead_id is not Meta's.
        fields = {n: value for n, value in row.fields.items() if n == "event_id" or n not in self.sync.match_only}
        source = fields["action_source"]
        days = 62 if source == "physical_store" else 7
        # One such event would fail its whole request.
        if not isinstance(fields["event_time"], int) or not -600 <= time.time() - fields["event_time"] <= days * DAY:
            raise Invalid(f"event_time: Meta takes only times in the last {days} days. Leave the row out of the model.")
        if not isinstance(custom := fields.get("custom_data") or {}, dict):
            raise Invalid("custom_data: it is not an object. Map it with `object`, or from a JSON column.")
        custom = custom | {name: code.lower() for name, code in present(fields, ("currency",)).items()}
        custom |= present(fields, ("value",))
        needed = {name: fields.get(name) for name in _NEEDS.get(source, ())}
        if fields["event_name"] == "Purchase" or "value" in custom:
            needed |= {name: custom.get(name) for name in ("value", "currency")}
        for name, value in needed.items():
            if value in (None, ""):
                raise Invalid(f"{name}: Meta requires it for this event. Give it a value.")
        user = {_USER_DATA[name]: [value] for name, value in present(fields, _USER_DATA).items()}
        row.item = {**present(fields, _EVENT), "user_data": user | present(fields, _UNHASHED), "custom_data": custom}
        if fields["limited_data_use"]:
            # Zeros leave it to Meta to tell which state's law applies.
            place = {"data_processing_options_country": 0, "data_processing_options_state": 0}
            row.item |= {"data_processing_options": ["LDU"], **place}

    @kit.limit(rows=1000)
    def append(self, rows: list[Row]) -> Outcome:
        try:
            body = self.destination.with_proof(data=[row.item for row in rows])
            received = self.http.post("{}/events", self.params["id"], json=body).json()["events_received"]
        except kit.BatchRefused:
            # The valid events are stored all the same. Meta knows them by their IDs when they come again.
            if len(rows) > 1:
                self.context.wrote()
            raise
        if received != len(rows):
            raise kit.UnexpectedReply(f"it counts {received} of {len(rows)} events")
        return all_succeeded(rows)


class MetaAds(ads.AdPlatform[MetaAdsSettings]):
    resources = {"audiences/{id}": Audience, "conversions/{id}": Conversions}
    modes = ("upsert", "mirror", "append_only")
    url = "https://graph.facebook.com/v27.0"
    identifier_groups = _GROUPS
    hashed = {
        "email": "email", "phone": "phone_digits", "first_name": "name_joined", "last_name": "name_joined",
        "city": "letters", "state": "letters", "postal_code": "zip", "country": "letters", "gender": "letters",
    }  # fmt: skip

    def auth(self) -> kit.Auth:
        return kit.bearer(self.settings.access_token)

    def with_proof(self, **parameters: Any) -> dict[str, Any]:
        """A request's parameters, with the proof of the app's secret."""
        if secret := self.settings.app_secret:
            proof = hmac.new(plain(secret).encode(), plain(self.settings.access_token).encode(), "sha256").hexdigest()
            redaction.register_token(proof)
            parameters["appsecret_proof"] = proof
        return parameters

    def account(self) -> str:
        """An ID is unique in all of Meta, so the `object` says whose it is. The request only tries the token."""
        self.http.get("me", params=self.with_proof(fields="id")).json()["id"]
        return "meta"

    def judge(self, reply: Reply) -> None:
        body = None if reply.ok else reply.json()
        if isinstance(body, dict) and isinstance(error := body.get("error"), dict):
            code, subcode = error.get("code"), error.get("error_subcode")
            if code in _THROTTLED:
                raise kit.Throttled(reply.summary(), retry_after=_pause(reply))
            if code in (102, 190):
                raise kit.Unauthorized(f"{reply.summary()}. Check `access_token` in retl.yml.")
            # A negative code is an internal error.
            if int(code or 0) < 0 or code in (1, 2) or error.get("is_transient"):
                raise kit.Unavailable(reply.summary())
            if reply.status == 429 or reply.status >= 500:
                super().judge(reply)
            if subcode == _TOO_SMALL:
                raise _TooSmall("Meta removes nobody from an audience that would become too small. Add members.")
            if code != 100 or subcode in (_NO_SUCH_OBJECT, _FLAGGED) or reply.request.method == "GET":
                raise Fatal(
                    f"{reply.summary()}. Check the ID in `object`, its state at Meta, and what the token may do."
                )
        super().judge(reply)


def _pause(reply: Reply) -> float | None:
    try:
        usage = exact_json.loads(reply.headers["x-business-use-case-usage"])
        return 60.0 * max(each["estimated_time_to_regain_access"] for uses in usage.values() for each in uses) or None
    except (LookupError, ValueError, TypeError, AttributeError):
        return reply.retry_after()
