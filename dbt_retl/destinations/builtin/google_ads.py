"""Google Ads, through the Data Manager API: Customer Match lists and offline conversions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator

from dbt_retl.destinations import kit
from dbt_retl.destinations.builtin import ads
from dbt_retl.destinations.builtin.ads import DAY, present
from dbt_retl.destinations.google_auth import GoogleSettings
from dbt_retl.destinations.kit import Fatal, Invalid, Job, Kind, Outcome, Reply, Row, Values, all_succeeded
from dbt_retl.destinations.kit.limits import set_positions

_ADDRESS = {"first_name": "givenName", "last_name": "familyName", "country": "regionCode", "postal_code": "postalCode"}
_CONTACTS = {"email": "emailAddress", "phone": "phoneNumber"}
_GROUPS = (("email",), ("phone",), tuple(_ADDRESS))
_CONSENTS = {"ad_user_data": "adUserData", "ad_personalization": "adPersonalization"}
_CLICKS = ("gclid", "gbraid", "wbraid")
_GRANTED, _DENIED = "CONSENT_GRANTED", "CONSENT_DENIED"
_ANSWERS = {"true": _GRANTED, "granted": _GRANTED, "false": _DENIED, "denied": _DENIED, "unspecified": ""}
_ROW = re.compile(r"\b(?:events|audience_members)\[(\d+)\]")
_TRANSIENT = ("INTERNAL_ERROR", "TOO_RECENT_CLICK", "TOO_RECENT_CALL", "DESTINATION_TOO_RECENTLY_CREATED")
_ACCOUNT_FAULTS = ("NO_CONSENT", "DESTINATION_ACCOUNT_ENHANCED_CONVERSIONS_TERMS_NOT_SIGNED")
_ALREADY_COUNTED = "DUPLICATE_TRANSACTION_ID"
_TIME = "%Y-%m-%dT%H:%M:%S.%fZ"
_LONGEST_MEMBERSHIP = 540 * DAY


def _customer_id(text: str) -> str:
    if not re.fullmatch(r"[0-9]{10}", digits := text.strip().replace("-", "")):
        raise ValueError("must be the ten digits that Google Ads shows, such as 123-456-7890")
    return digits


class GoogleAdsSettings(GoogleSettings):
    customer_id: Annotated[str, AfterValidator(_customer_id)]
    """The Google Ads account that owns the lists and conversion actions."""
    login_customer_id: Annotated[str, AfterValidator(_customer_id)] | None = None
    """The manager account, if the credentials reach that account through one."""
    accept_customer_match_terms: bool = False
    """Tells Google that you accept its Customer Match terms. Audiences need it."""
    base_url: kit.SecretUrl | None = None
    """The address of the Data Manager API, if not https://datamanager.googleapis.com/v1."""


class _Consent(Values):
    def convert(self, value: Any, kind: Kind) -> str | None:
        if value is None:
            return None
        if (word := str(value).lower().removeprefix("consent_")) not in _ANSWERS:
            raise Invalid("it is not true, false, granted, denied or unspecified. Map it to one.")
        return _ANSWERS[word]


class _Trimmed(Values):
    def convert(self, value: Any, kind: Kind) -> str | None:
        return None if value is None else str(super().convert(value, kind)).strip()


_TEXT = _Trimmed(as_text=True)
_VALUES = {**dict.fromkeys(_CONSENTS, _Consent()), "country": ads.IsoCode(), "postal_code": _TEXT}


def _renamed(fields: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names[name]: value for name, value in present(fields, names).items()}


def _user_data(person: Mapping[str, Any]) -> dict[str, Any]:
    address = [{"address": _renamed(person, _ADDRESS)}] if "last_name" in person else []
    return {"userIdentifiers": [{name: value} for name, value in _renamed(person, _CONTACTS).items()] + address}


def _consent(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"consent": consent} if (consent := _renamed(fields, _CONSENTS)) else {}


def _by_row(notes: Sequence[Mapping[str, str]]) -> dict[int, str]:
    return {
        int(found[1]): f"{note['field'][found.end() :].lstrip('.')}: {note.get('description')} ({note.get('reason')})"
        for note in notes
        if (found := _ROW.search(note.get("field", "")))
    }


class _Upload(ads.AdResource[GoogleAdsSettings]):
    """Every write is a job, whose results come up to a day later."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.settings.key_problems()

    def _post(self, path: str, body: Mapping[str, Any]) -> Reply:
        ids = {"operatingAccount": self.settings.customer_id, "loginAccount": self.settings.login_customer_id}
        accounts = {role: {"accountType": "GOOGLE_ADS", "accountId": id} for role, id in ids.items() if id}
        request = {"destinations": [{**accounts, "productDestinationId": self.params["id"]}], "encoding": "HEX", **body}
        return self.http.post(path, json=request, accept=[400])

    def upload(
        self, path: str, rows: list[Row], body: Mapping[str, Any], more: Iterable[Mapping[str, Any]] = ()
    ) -> Iterator[Outcome | Job]:
        """`body` has one entry for each row. The `more` requests of the same job have what else the rows send."""
        reply = self._post(path, body)
        if not reply.ok:
            details = reply.json()["error"].get("details", ())
            if not (refused := _by_row([each for detail in details for each in detail.get("fieldViolations", ())])):
                raise Fatal(f"{reply.summary()}. Check the ID in `object`, and the account IDs in retl.yml.")
            yield from (rows[index].rejected(error) for index, error in refused.items())
            raise kit.BatchRefused(reply.summary())
        ids = [reply.json()["requestId"]]
        for further in more:
            self.context.wrote()
            if not (other := self._post(path, further)).ok:
                raise kit.BatchRefused(other.summary())
            ids.append(other.json()["requestId"])
        job = Job(ads.with_start_time(" ".join(ids)), wait=False, positions=True)
        for index, warning in _by_row(reply.json().get("fieldWarnings", ())).items():
            yield rows[index].rejected(f"Google took the row without {warning}", in_doubt=True)
        yield job

    def poll(self, job: Job) -> Any:
        statuses = [self._status(job, id) for id in job.id.rpartition("@")[0].split()]
        return None if None in statuses else statuses

    def _status(self, job: Job, id: str) -> Any:
        reply = self.http.get("requestStatus:retrieve", params={"requestId": id}, accept=[400, 404])
        if reply.ok:
            [status] = reply.json()["requestStatusPerDestination"]
            if status.get("requestStatus") in ("SUCCESS", "PARTIAL_SUCCESS", "FAILED"):
                return status
        elif not isinstance(reply.json()["error"], dict):
            raise kit.UnexpectedReply("it is no error of Google's")
        # A new request may not be known yet, and an old one is forgotten. A stuck one would hold its rows forever.
        if ads.age(job) < (3 * DAY if reply.ok else DAY):
            return None
        raise kit.JobExpired

    def results(self, job: Job, status: Any, rows: list[Row]) -> Iterator[Outcome]:
        status = status[0]
        by_position: dict[int, list[str]] = defaultdict(list)
        of_unnamed_rows: list[str] = []
        warnings = status.get("warningInfo", {}).get("warningCounts", ())
        counts = (*status.get("errorInfo", {}).get("errorCounts", ()), *warnings)
        for count in counts:
            reason = re.sub(r"^PROCESSING_[A-Z]+_REASON_", "", count["reason"])
            indices = count.get("recordIndices", ())
            for index in indices:
                by_position[index].append(reason)
            if int(count["recordCount"]) > len(indices):
                of_unnamed_rows.append(reason)
        state = status["requestStatus"]
        if not of_unnamed_rows and (state == "FAILED" or (state != "SUCCESS" and not counts)):
            of_unnamed_rows.append("no reason given")
        # A row with a warning has landed in part.
        warned = {index for count in warnings for index in count.get("recordIndices", ())}
        done = []
        for row in rows:
            if reasons := [
                reason for reason in by_position.get(row.position, of_unnamed_rows) if reason != _ALREADY_COUNTED
            ]:
                unsure = row.position not in by_position
                which = "some rows of its request, and does not say which" if unsure else "the row"
                fail = row.waiting if set(reasons) <= {*_TRANSIENT, *_ACCOUNT_FAULTS} else row.rejected
                error = f"Google dropped all or a part of {which}: {', '.join(reasons)}."
                yield fail(error, in_doubt=unsure or row.position in warned)
            else:
                done.append(row)
        yield all_succeeded(done)


class Audience(_Upload, ads.Members[GoogleAdsSettings]):
    kinds = dict.fromkeys((*_CONTACTS, *_ADDRESS, *_CONSENTS), "text")
    field_values = _VALUES

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name in _CONSENTS:
            if name not in self.sync.fields:
                yield f"the field '{name}' is required, as consent is never assumed. Map it."
        if not self.settings.accept_customer_match_terms:
            yield "Google requires its Customer Match terms. To accept them, set `accept_customer_match_terms: true`."

    def describe(self) -> Sequence[kit.FieldInfo]:
        found = self.destination.user_lists("/{}", self.params["id"]).json()
        if not found["id"] or "CONTACT_ID" not in found.get("ingestedUserListInfo", {}).get("uploadKeyTypes", ()):
            raise Fatal(f"{self.object} is not a customer list of contact details. Make one, and use its ID.")
        if found.get("membershipStatus") == "CLOSED":
            raise Fatal(f"{self.object} is closed, and takes no new members. Open it in Audience Manager.")
        seconds = float(found.get("membershipDuration", "0s").removesuffix("s")) or _LONGEST_MEMBERSHIP
        self.membership_duration = timedelta(seconds=min(seconds, _LONGEST_MEMBERSHIP))
        return super().describe()

    def check_member(self, fields: Mapping[str, Any]) -> None:
        for name in _CONSENTS:
            if fields.get(name) is None:
                raise Invalid(f"{name}: it is null, and consent is never assumed. Give it true, false or unspecified.")

    def consents(self, fields: Mapping[str, Any]) -> bool:
        return _DENIED not in present(fields, _CONSENTS).values()

    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        if outside := [row for row in rows if not row.item.members]:
            yield all_succeeded(outside)
        if not (rows := [row for row in rows if row.item.members]):
            return
        set_positions(rows)
        terms = {"customerMatchTermsOfServiceStatus": "ACCEPTED"} if self.settings.accept_customer_match_terms else {}
        yield from self._upload_members("audienceMembers:ingest", rows, {"termsOfService": terms})

    def remove(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        return self._upload_members("audienceMembers:remove", rows, {})

    def results(self, job: Job, status: Any, rows: list[Row]) -> Iterator[Outcome]:
        if any(further["requestStatus"] != "SUCCESS" for further in status[1:]):
            # Only the first request's entries can be traced to rows.
            error = "Google dropped an old identifier or a shared one in its batch, and does not say whose."
            unsure = {row for row in rows if row.item and row.item.follows_removal}
            yield from (row.waiting(error, in_doubt=True) for row in unsure)
            rows = [row for row in rows if row not in unsure]
        yield from super().results(job, status, rows)

    def _upload_members(self, path: str, rows: list[Row], rest: Mapping[str, Any]) -> Iterator[Outcome | Job]:
        def body(members: Iterable[ads.Member]) -> dict[str, Any]:
            entries = [{"compositeData": {"userData": _user_data(m.person)}, **_consent(m.fields)} for m in members]
            return {**rest, "audienceMembers": entries}

        more = ads.in_requests(member for row in rows for member in row.item.members[1:])
        return self.upload(path, rows, body(row.item.members[0] for row in rows), map(body, more))


class Conversions(_Upload):
    kinds = {
        **dict.fromkeys(("transaction_id", "event_source", "currency", *_CLICKS, *Audience.kinds), "text"),
        "event_time": "instant",
        "value": "number",
    }
    id_field = "transaction_id"
    required = ("transaction_id", "event_time", "event_source", *_CONSENTS)
    any_of = (*_CLICKS, *_GROUPS)
    field_values = {
        **_VALUES,
        **dict.fromkeys(("transaction_id", *_CLICKS), _TEXT),
        "event_time": kit.EventTime(instant=_TIME, max_age=timedelta(days=90), max_ahead=timedelta(minutes=10)),
        "event_source": Values(choices=("WEB", "APP", "IN_STORE", "PHONE", "MESSAGE", "OTHER")),
        "value": Values(kind="number"),
        "currency": ads.IsoCode(length=3),
    }

    def prepare(self, row: Row) -> None:
        fields = row.fields
        if fields.get("ad_user_data") == _DENIED:
            raise Invalid("ad_user_data: it is denied, so Google would drop the event. Leave the row out of the model.")
        if not fields["transaction_id"]:
            raise Invalid("transaction_id: it is blank. Give it a value.")
        names = {"transaction_id": "transactionId", "event_time": "eventTimestamp", "event_source": "eventSource"}
        row.item = _renamed(fields, names | {"currency": "currency", "value": "conversionValue"}) | _consent(fields)
        if clicks := present(fields, _CLICKS):
            row.item["adIdentifiers"] = clicks
        if person := ads.whole_groups(fields, _GROUPS):
            row.item["userData"] = _user_data(person)

    @kit.limit(rows=2000)
    def append(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        return self.upload("events:ingest", rows, {"events": [row.item for row in rows]})


class GoogleAds(ads.AdPlatform[GoogleAdsSettings]):
    resources = {"audiences/{id}": Audience, "conversions/{id}": Conversions}
    modes = ("upsert", "mirror", "append_only")
    limits = kit.Limits(rows=10_000, rate="4/s", timeout=120)
    url = "https://datamanager.googleapis.com/v1"
    identifier_groups = _GROUPS
    hashed = {"email": "email_gmail", "phone": "phone_e164", "first_name": "name", "last_name": "name"}

    def auth(self) -> kit.Auth:
        return self.sign_in(self.settings.token(["https://www.googleapis.com/auth/datamanager"]))

    def user_lists(self, path: str, *parts: str, **params: Any) -> Reply:
        accounts, manager = "accountTypes/GOOGLE_ADS/accounts", self.settings.login_customer_id
        headers = {"login-account": f"{accounts}/{manager}"} if manager else {}
        path = f"{accounts}/{self.settings.customer_id}/userLists{path}"
        return self.http.get(path, *parts, params=params, headers=headers)

    def account(self) -> str:
        # The request only tries the credentials.
        self.user_lists("", pageSize=1)
        return self.settings.customer_id

    def judge(self, reply: Reply) -> None:
        if reply.status == 429 and re.search(r'"quota_limit":\s*"[^"]*day', reply.text, re.IGNORECASE):
            raise Fatal(f"{reply.summary()}. The day's quota is used up. Run again after midnight, Pacific Time.")
        super().judge(reply)
