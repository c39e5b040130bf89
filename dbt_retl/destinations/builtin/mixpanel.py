"""Mixpanel: user profiles, group profiles and events, through the Ingestion API."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import model_validator

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import Invalid, Key, Outcome, Record, Row, Values, limit, plain
from dbt_retl.destinations.kit.links import Doubles

INGESTION = {"us": "https://api.mixpanel.com", "eu": "https://api-eu.mixpanel.com", "in": "https://api-in.mixpanel.com"}
QUERIES = {"us": "https://mixpanel.com", "eu": "https://eu.mixpanel.com", "in": "https://in.mixpanel.com"}
PLACEHOLDERS = {
    "", "anon", "anonymous", "nil", "<nil>", "none", "null", "n/a", "na", "undefined", "unknown", "0", "-1", "true",
    "false", "[]", "{}", "00000000-0000-0000-0000-000000000000",
}  # fmt: skip
LARGEST_REQUEST = 2_000_000
"""The docs allow 10 MB, and the API's own error names 2 MiB."""
_TIME = "%Y-%m-%dT%H:%M:%S"
_NAME = Values(as_text=True, max_bytes=255)
_PROPERTY = Doubles(max_bytes=255, max_depth=3, max_keys=254, max_integer=2**53, instant=_TIME, date=_TIME)
_RESERVED = "is reserved, and Mixpanel would lose it or the row. Give it another name."
_PHONE = kit.Form(r"\+.*", "a number with its country code, such as +14155550123, or Mixpanel would guess one")


class MixpanelSettings(kit.Settings):
    project_token: kit.Secret
    """The project's token."""
    region: kit.Keyword[Literal["us", "eu", "in"]] | None = None
    """Where the project's data is kept."""
    base_url: kit.SecretUrl | None = None
    """One address for writing and reading, in place of `region`."""
    project_id: int | None = None
    """The project's number, for reading profiles."""
    service_account: str | None = None
    """The username of a service account, for reading profiles."""
    service_account_secret: kit.Secret | None = None
    """The secret of that service account."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        # No default: another region's host ingests nothing, and may not say so.
        if bool(self.region) == bool(self.base_url):
            raise ValueError("give either `region` (us, eu or in) or `base_url`.")
        sign_in = (self.service_account, self.service_account_secret)
        if any(sign_in) and not (all(sign_in) and self.project_id):
            raise ValueError("reading needs `project_id`, `service_account` and `service_account_secret`.")
        return self


class MixpanelOptions(kit.Options):
    delete_permanently: bool = False
    """Allows the modes that delete. A deleted profile cannot be restored."""
    data_group_id: str | None = None
    """The ID of the group key, for reading group profiles."""


class MixpanelResource(kit.Resource[MixpanelSettings, MixpanelOptions]):
    keys: Sequence[Key] | None = (Key("distinct_id", on_change="new_record", values=_NAME),)

    def prepare(self, row: Row) -> None:
        if row.key is None or row.key.strip().lower() in PLACEHOLDERS:
            raise Invalid(f"Mixpanel takes '{row.key}' for a placeholder and not an ID. Leave the row out.")

    def begin(self) -> None:
        self.destination.account()


class Profiles(MixpanelResource):
    searchable = ("distinct_id",)
    values = replace(_PROPERTY, max_json=256_000)
    field_values = {"$phone": replace(_PROPERTY, form=_PHONE)}
    refused_fields = {r"\$distinct_id": _RESERVED}
    max_fields = 2000
    erases = "the profile"
    path = "engage"

    def has(self, method: str) -> bool:
        return super().has(method) and (method != "find" or bool(self.settings.service_account))

    def problems(self) -> Iterator[str]:
        if (self.sync.clears or self.sync.mode == "update_only") and not self.has("find"):
            yield "it has to read profiles. Set `service_account` in retl.yml, and for groups `options.data_group_id`."

    def needs_lookup(self, row: Row) -> bool:
        # Queries are scarce and lag behind writes, so a delete is sent whatever they say.
        return row.change.must_exist

    @limit(rows=1000, rate="60/h", group="query")
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        names = [name for name in fields if name != key] or ["$last_seen"]
        form = {"distinct_ids": exact_json.dumps(values), "output_properties": exact_json.dumps(names)}
        group = {"data_group_id": self.options.data_group_id if self.params else None}
        paging: dict[str, Any] = {}
        asked = set(values)
        while True:
            reply = self.destination.queries.post(
                "api/query/engage", params={"project_id": self.settings.project_id}, data=form | group | paging,
                reads=True,
            ).json()  # fmt: skip
            for profile in reply["results"]:
                if (id := str(profile["$distinct_id"])) not in asked:
                    # Taking its row for one with no profile would overwrite it unread, and let an undo delete it.
                    raise kit.Fatal(
                        f"Mixpanel has merged one of the rows' IDs into the profile '{id}', and does not say which. "
                        "Match on the ID that profiles show, or remove `service_account` to sync without reading."
                    )
                yield Record(id, {name: profile["$properties"].get(name) for name in names} | {key: id})
            if len(reply["results"]) < reply["page_size"] or (reply["page"] + 1) * reply["page_size"] >= len(values):
                return
            paging = {"session_id": reply["session_id"], "page": reply["page"] + 1}

    # A request takes 2,000 operations, and a row can need two.
    @limit(rows=1000, bytes=LARGEST_REQUEST)
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        operations: list[tuple[Row, dict[str, Any]]] = []
        for row in rows:
            attributes = row.attributes
            cleared = [name for name, value in attributes.items() if value is None]
            if (values := {name: value for name, value in attributes.items() if value is not None}) or not cleared:
                operations.append((row, {"$set": values}))
            if cleared:
                operations.append((row, {"$unset": cleared}))
        yield from self._send(operations)
        yield kit.all_succeeded(rows)

    @limit(rows=2000, bytes=LARGEST_REQUEST)
    def delete(self, rows: list[Row]) -> Iterator[Outcome]:
        # Without $ignore_alias, deleting a duplicate can delete the original.
        operation = {"$delete": "", **({} if self.params else {"$ignore_alias": True})}
        yield from self._send([(row, operation) for row in rows])
        for row in rows:
            was_read = row.change.found is not None
            yield row.missing() if was_read and not row.change.found else row.succeeded()

    def _address(self, row: Row) -> dict[str, Any]:
        # By default an update moves the person's last-seen time to now, and their location to ours.
        return {"$distinct_id": row.key, "$ip": "0", "$ignore_time": True}

    def _send(self, operations: list[tuple[Row, dict[str, Any]]]) -> Iterator[Outcome]:
        """Returns only if every operation was taken."""
        token = plain(self.settings.project_token)
        body = [{"$token": token, **self._address(row), **operation} for row, operation in operations]
        reply = self.http.post(self.path, params={"ip": 0, "verbose": 1, "strict": 1}, json=body, accept=[400])
        answer = reply.json()
        failed = {operations[each["index"]][0]: each["message"] for each in answer.get("failed_records") or ()}
        yield from (row.rejected(message, in_doubt=True) for row, message in failed.items())
        # What becomes of the other rows is not documented, and sending them again does no harm.
        if failed or not reply.ok or answer["status"] != 1 or answer.get("num_good_events", len(body)) != len(body):
            raise kit.BatchRefused(reply.summary())


class Groups(Profiles):
    keys = (Key("group_id", on_change="new_record", values=_NAME),)
    searchable = ("group_id",)
    path = "groups"

    def has(self, method: str) -> bool:
        return super().has(method) and (method != "find" or bool(self.options.data_group_id))

    def _address(self, row: Row) -> dict[str, Any]:
        return {"$group_key": self.params["group_key"], "$group_id": row.key}


class Events(MixpanelResource):
    values = replace(_PROPERTY, max_items=254, max_json=8_000)
    field_values = {
        "event": _NAME,
        # Mixpanel would replace a time in the future with the present.
        "time": kit.EventTime(instant="milliseconds", max_ahead=timedelta(minutes=1)),
    }
    required = ("event", "time")
    refused_fields = {r"\$(distinct_id|time|ignore|bucket)|bucket|token": _RESERVED}
    max_fields = 253

    def prepare(self, row: Row) -> None:
        super().prepare(row)
        properties = {name: value for name, value in row.fields.items() if value is not None}
        if properties.get("event") in ("$identify", "$create_alias", "$merge"):
            raise Invalid("event: with this name Mixpanel would merge people for good. Choose another.")
        id = str(properties.get("$insert_id", hashlib.sha256(row.change_id.encode()).hexdigest()[:32]))
        if not re.fullmatch(r"[A-Za-z0-9-]{1,36}", id) or id.lower() in PLACEHOLDERS:
            raise Invalid("$insert_id: it must be an ID of up to 36 letters, digits and dashes. Hash it in the model.")
        # Without `ip`, the event is located where the runner is.
        row.item = {"event": properties.pop("event", None), "properties": {"ip": 0, **properties, "$insert_id": id}}

    @limit(rows=2000, bytes=LARGEST_REQUEST)
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        reply = self.http.post("import", params={"strict": 1}, json=[row.item for row in rows], accept=[400])
        answer = reply.json()
        failed = {rows[each["index"]]: each for each in answer.get("failed_records") or ()}
        if not (reply.ok or failed):
            raise kit.BatchRefused(reply.summary())
        # A 400 has still imported the valid events.
        if answer["num_records_imported"] != len(rows) - len(failed):
            raise kit.UnexpectedReply(f"it does not account for {len(rows)} events")
        yield from (row.rejected(f"{each['field']}: {each['message']}") for row, each in failed.items())
        yield kit.all_succeeded(row for row in rows if row not in failed)


class Mixpanel(kit.ResourceDestination[MixpanelSettings, MixpanelOptions]):
    resources = {"profiles": Profiles, "groups/{group_key}": Groups, "events": Events}
    default_object = "profiles"
    # https://developer.mixpanel.com/reference/import-events allows 2 GB a minute, which 15 full requests a second keep.
    limits = kit.Limits(rows=1000, rate="15/s", timeout=60)
    open_schema = True
    url = INGESTION

    def auth(self) -> kit.Auth:
        return kit.basic(self.settings.project_token)

    @cached_property
    def queries(self) -> kit.Client:
        auth = kit.basic(self.settings.service_account or "", self.settings.service_account_secret or "")
        return kit.Client(self.context, self.address(QUERIES), auth=auth)

    def account(self) -> str:
        return self.context.shared("checked token", self._checked_token)

    def _checked_token(self) -> str:
        """Profile updates succeed with any token. An import checks it, and this one is too incomplete to be stored."""
        nothing = [{"event": "", "properties": {}}]
        reply = self.http.post("import", params={"strict": 1}, json=nothing, accept=[400], reads=True)
        if not (reply.json() or {}).get("failed_records"):
            raise kit.Fatal(
                f"Mixpanel did not confirm the token: {reply.summary()}. Check `project_token` and `region`."
            )
        return plain(self.settings.project_token)
