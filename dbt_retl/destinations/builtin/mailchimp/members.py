"""The members of the audience, and what keeps their consent as it is."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from dbt_retl.destinations.builtin.mailchimp.base import Answer, Base, Request, email_hash
from dbt_retl.destinations.builtin.mailchimp.values import KINDS, OWN_FIELDS, Merge
from dbt_retl.destinations.kit import Fatal, FieldInfo, Job, Outcome, Record, Row, Values, limit
from dbt_retl.errors import nearest


class Members(Base):
    searchable = ("email",)
    also_read = ("status",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._archived: set[str] = set()
        """The hashes and IDs of the archived members that reading has come across. It reports them as gone."""

    @cached_property
    def _merge_fields(self) -> dict[str, dict[str, Any]]:
        path, params = f"lists/{self.destination.audience['id']}/merge-fields", {"count": 1000}
        fields = self.http.pages(path, params=params, items="merge_fields", offset="offset", size=1000)
        return {field["tag"]: field for field in fields}

    def describe(self) -> list[FieldInfo]:
        own = [FieldInfo(name, name, each.kind or "text") for name, each in OWN_FIELDS.items() if name != "email"]
        merged = [
            FieldInfo(tag, each["name"], KINDS.get(each["type"], "text"), required=each["required"])
            for tag, each in self._merge_fields.items()
        ]
        return super().describe() + own + merged

    def values_for(self, field: str) -> Values:
        if field in OWN_FIELDS:
            return OWN_FIELDS[field]
        if field not in self._merge_fields:
            # Mailchimp would ignore it.
            raise Fatal(f"The audience has no merge tag '{field}'. {nearest(field, self._merge_fields)}")
        described = self._merge_fields[field]
        type, options = described["type"], described.get("options") or {}
        return Merge(
            type=type,
            kind=KINDS.get(type),
            as_text=type != "number",
            max_bytes=255,
            choices=tuple(options["choices"]) if type in ("radio", "dropdown") else None,
            default=described.get("default_value") or "",
            us_phone=options.get("phone_format") == "US",
        )

    def review(self, row: Row) -> Outcome | None:
        """Keeps in `row.item` the status that the write is to force, if any."""
        if row.change.op == "delete" or (row.change.must_exist and not row.record):
            return None
        has = row.record.fields["status"] if row.record else None
        wants = row.fields.get("status")
        risk = None
        # With no record, the member may have been archived under another address.
        others = () if row.record else (*map(email_hash, row.former), row.change.record_id)
        if has == "archived" or not self._archived.isdisjoint((email_hash(row.key), *others)):
            # Mailchimp does not tell which status an archived member had.
            risk = "The member is archived, and may have unsubscribed before that."
            row.item = (wants or self.options.status_if_new) if has in (None, "archived") else None
        if has and wants not in (None, has):
            row.item = wants
            opted_out = has in ("unsubscribed", "cleaned") and wants not in ("unsubscribed", "cleaned")
            if opted_out or (has, wants) == ("subscribed", "pending"):
                risk = f"status: the member is {has}, and the row would make them {wants}."
        if risk and not self.options.resubscribe:
            return row.rejected(f"{risk} Correct the model, or set `options.resubscribe: true`.")
        return None

    @limit(rows=1000)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[Record]:
        return self._records([email_hash(email) for email in values])

    @limit(rows=1000)
    def get(self, ids: list[str], fields: Sequence[str]) -> Iterator[Record]:
        return self._records([id for id in ids if id.isalnum()])

    def _records(self, ids: list[str]) -> Iterator[Record]:
        wanted = "contact_id,email_address,status,language,vip,merge_fields"
        for _, _, member in self._read({id: id for id in ids}, fields=wanted):
            archived = member["status"] == "archived"
            names = (email_hash(member["email_address"]), member["contact_id"])
            if archived:
                self._archived.update(names)
            else:
                self._archived.difference_update(names)
            # An erasure has to reach an archived member too.
            if not archived or self.options.delete_permanently:
                yield Record(member["contact_id"], _flat(member))

    @limit(rows=1000)
    def create(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        def request(row: Row) -> Request:
            status = row.fields.get("status", self.options.status_if_new)
            return Request("PUT", email_hash(row.key), _member(row) | {"status_if_new": status})

        return self._write({row: request(row) for row in rows})

    @limit(rows=1000)
    def update(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        # Otherwise a required field that the member lacks refuses every update, even one that unsubscribes them.
        requests = {row: Request("PATCH", _path(row), _member(row)) for row in rows}
        return self._write(requests, skip_merge_validation="true")

    @limit(rows=1000)
    def delete(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        method, action = ("POST", "/actions/delete-permanent") if self.options.delete_permanently else ("DELETE", "")
        return self._write({row: Request(method, _path(row) + action) for row in rows})

    def _confirmed(self, row: Row, answer: Answer) -> Outcome:
        if row.change.op == "delete":
            return super()._confirmed(row, answer)
        return row.succeeded(answer.body["contact_id"], echo=_flat(answer.body))


def _path(row: Row) -> str:
    assert row.record
    return email_hash(row.record.fields["email"])


def _flat(member: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: member.get(name) for name in OWN_FIELDS}
    return {**member["merge_fields"], **own, "email": member["email_address"]}


def _member(row: Row) -> dict[str, Any]:
    body = {name: row.fields[name] for name in ("language", "vip") if name in row.fields}
    body["merge_fields"] = {name: value for name, value in row.fields.items() if name not in OWN_FIELDS}
    if not row.record or row.old_key is not None:
        body["email_address"] = row.key.strip()
    return body | ({"status": row.item} if row.item else {})
