"""What Zendesk's users and organizations share: settings, fields, lookups and jobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, model_validator

from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import FieldInfo, Invalid, Job, Key, Outcome, Record, Row, Values, limit, plain
from dbt_retl.destinations.kit.links import Doubles, LinkedResource, Selection, Shared, last_written

LINK = "organization"
LINE = Values(kind="text", as_text=True, max_text=255)
TEXT = Values(kind="text", as_text=True)
FLAG = Values(kind="boolean", null=False, omits_empty=True)
TYPES = {
    "checkbox": FLAG, "date": Values(kind="date"), "integer": Values(kind="integer"),
    "decimal": Doubles(kind="number"), "dropdown": Values(kind="text"), "multiselect": Selection(),
}  # fmt: skip
LISTS = {"tags", "domain_names"}


class ZendeskSettings(kit.Settings):
    subdomain: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9-]*$")
    """The `acme` of acme.zendesk.com."""
    base_url: kit.SecretUrl | None = None
    """The account's address, in place of `subdomain`."""
    client_id: str | None = None
    """The identifier of a confidential OAuth client."""
    client_secret: kit.Secret | None = None
    """The secret of that client."""
    email: str | None = None
    """An admin's address, for signing in with `api_token` in place of a client."""
    api_token: kit.Secret | None = None
    """An API token. Zendesk is retiring them."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.subdomain) == bool(self.base_url):
            raise ValueError("give either `subdomain` or `base_url`.")
        if bool(self.client_id and self.client_secret) == bool(self.email and self.api_token):
            raise ValueError("give either `client_id` and `client_secret`, or `email` and `api_token`.")
        return self

    def url(self) -> str:
        return plain(self.base_url or f"https://{self.subdomain}.zendesk.com".lower()).rstrip("/")


class ZendeskOptions(kit.Options):
    delete_permanently: bool = False
    """Allows the modes that delete. A deleted user or organization cannot be restored."""
    bulk_create: bool = False
    """Creates users 100 a request. Zendesk does not promise that this sends no verification email."""


class ZendeskResource(LinkedResource[ZendeskSettings, ZendeskOptions]):
    id_key = "id"

    def custom_fields(self) -> dict[str, Values]:
        path, rules = f"{self.noun}_fields", {}
        for each in self.http.pages(
            path, params={"page[size]": 100}, items=path, next="links.next", more="meta.has_more"
        ):
            if each["active"]:
                options = tuple(option["value"] for option in each.get("custom_field_options") or ())
                rules[each["key"]] = replace(TYPES.get(each["type"], TEXT), choices=options or None)
        return rules

    def describe(self) -> list[FieldInfo]:
        return [replace(field, required=field.name == "name") for field in super().describe()]

    def prepare(self, row: Row) -> None:
        fields = row.fields
        if row.change.clears and not fields.get("name"):
            fields.pop("name", None)
        if "name" in fields and not fields["name"]:
            raise Invalid("name: Zendesk requires one. Give the row a name, or set `skip_nulls`.")
        if self.sync.match == ("external_id",) and "," in row.key:
            raise Invalid("external_id: Zendesk cannot look up an ID that holds a comma. Replace it in the model.")
        for name in LISTS & fields.keys() & self.field_values.keys():
            if odd := [item for item in fields[name] if item != item.lower() or re.search(r"[\s,]", item)]:
                raise Invalid(f"{name}: Zendesk would rewrite '{odd[0]}'. Use lower case, and no spaces or commas.")

    def review(self, row: Row) -> Outcome | None:
        if not (row.record or row.change.op == "delete" or row.change.must_exist or "name" in row.fields):
            return row.invalid(f"name: Zendesk creates no {self.noun} without one. Map it, or use `update_only`.")
        return None

    @limit(rows=100, bytes=6000)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record | tuple[Any, Record]]:
        if key in ("id", "external_id"):
            reply = self.http.get(f"{self.noun}s/show_many", params={f"{key}s": ",".join(map(str, values))})
            yield from (self._record(each, fields) for each in reply.json()[f"{self.noun}s"] if each.get("active", 1))
        else:
            yield from ((value, record) for value in values for record in self._search(value, fields))

    def _search(self, value: str, fields: Sequence[str]) -> Iterator[Record]:
        """By the key that is not `external_id`."""
        raise NotImplementedError

    def _record(self, found: Mapping[str, Any], fields: Sequence[str]) -> Record:
        # The dots keep these apart from any custom field.
        extra = {f".{name}": found.get(name) for name in ("role", "organization_id", "secondary")}
        return Record(found["id"], self.flat(found, f"{self.noun}_fields") | extra)

    def _body(self, row: Row) -> dict[str, Any]:
        body = self.nested(row.fields, f"{self.noun}_fields")
        for name in LISTS & body.keys():
            # A write replaces the whole list.
            ours = {*last_written(row, name), *body[name]}
            present = row.record.fields[name] if row.record else None
            body[name] = [*(item for item in present or () if item not in ours), *body[name]]
        return body

    def _start(self, action: str, reply: kit.Reply) -> Job:
        return Job(f"{action}:{reply.json()['job_status']['id']}", pause=2)

    @limit(rows=100)
    def create(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        # Unlike create_or_update_many, it cannot take over a record that shares another identifier.
        body = {f"{self.noun}s": [self._body(row) for row in rows]}
        yield self._start("create", self.http.post(f"{self.noun}s/create_many", json=body))

    @limit(rows=100)
    def update(self, rows: list[Row]) -> Job:
        body = {f"{self.noun}s": [{"id": row.id, **self._body(row)} for row in rows]}
        return self._start("update", self.http.put(f"{self.noun}s/update_many", json=body))

    @limit(rows=100)
    def delete(self, rows: list[Row]) -> Job:
        ids = ",".join(str(row.id) for row in rows)
        return self._start("delete", self.http.delete(f"{self.noun}s/destroy_many", params={"ids": ids}))

    def poll(self, job: Job) -> Any:
        if not (reply := self.http.get("job_statuses/{}", job.id.partition(":")[2], accept=[404])).ok:
            raise kit.JobExpired
        status = reply.json()["job_status"]
        return None if status["status"] in ("queued", "working") else status

    def results(self, job: Job, status: Any, rows: list[Row]) -> Iterator[Outcome]:
        """Entries have no documented order and name no match value, so the records are read back."""
        key, entries = self.destination.key, status["results"] or ()
        errors = [entry for entry in entries if entry.get("error") or entry.get("success") is False]
        completed, deletes = status["status"] == "completed", job.id.startswith("delete:")
        # What the entries of a delete hold is not documented. After a crash a row has no ID.
        ids = [row.id for row in rows if row.id] if deletes else [each["id"] for each in entries if each not in errors]
        by_id = {record.id: record for record in self.get(ids, ())}
        by_key = {self.identity(key, record.fields[key.name]): record for record in by_id.values()}
        written = []
        for row in rows:
            record = by_id.get(row.id) if row.id else by_key.get(self.identity(key, row.key))
            own_errors = (e for e in errors if e.get("index") == row.position or (row.id and e.get("id") == row.id))
            is_gone = record is None if row.id else (completed and not errors)
            if deletes and is_gone:
                yield row.succeeded()
            elif record and not deletes:
                written.append((row, record))
            elif error := next(own_errors, None):
                reason = f"{error.get('error')}: {error.get('details')}"
                yield self._not_created(row, reason) if job.id.startswith("create:") else row.rejected(reason)
            elif not completed:
                yield row.waiting(f"Zendesk's job ended as {status['status']}: {status['message']}", in_doubt=True)
        yield from self._confirm(written)

    def _not_created(self, row: Row, reason: str) -> Outcome:
        """A record in the way may be the row's own, from an earlier attempt or one that the search lags behind."""
        if re.search("DuplicateValue|already", reason):
            if self.destination.find(self.object, self.sync.match[0], [row.key], ())[0]:
                return row.again(reason)
            if self.sync.match == ("email",):
                return row.waiting(reason)
        return row.rejected(reason)

    def _confirm(self, written: list[tuple[Row, Record]]) -> Iterator[Outcome]:
        return (row.succeeded(record.id, echo=record.fields) for row, record in written)


class Organizations(ZendeskResource):
    noun = "organization"
    keys = (Key("external_id", case_insensitive=True), Key("name", case_insensitive=True))
    searchable = ("external_id", "name", "id")
    erases = "the organization"
    field_values = {
        "external_id": LINE, "name": LINE, "details": TEXT, "notes": TEXT, "group_id": Values(kind="integer"),
        "shared_tickets": FLAG, "shared_comments": FLAG, "tags": Shared(), "domain_names": Shared(),
    }  # fmt: skip

    def _search(self, value: str, fields: Sequence[str]) -> Iterator[Record]:
        reply = self.http.get("organizations/search", params={"name": value})
        return (self._record(each, fields) for each in reply.json()["organizations"])
