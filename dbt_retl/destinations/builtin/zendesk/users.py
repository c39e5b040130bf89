"""Zendesk's users, with their addresses, phone numbers and memberships."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dbt_retl.destinations import kit
from dbt_retl.destinations.builtin.zendesk.records import LINE, LINK, TEXT, ZendeskResource
from dbt_retl.destinations.kit import Invalid, Job, Key, Outcome, Record, Row, Values, limit
from dbt_retl.destinations.kit.links import Shared, last_written

IDENTITIES = {"email": "email", "phone": "phone_number"}


class Users(ZendeskResource):
    noun = "user"
    keys = (Key("external_id", case_insensitive=True), Key("email", case_insensitive=True))
    searchable = ("external_id", "email", "id")
    field_values = {
        **dict.fromkeys(("external_id", "name", "alias"), LINE),
        **dict.fromkeys(("email", "time_zone", "locale"), replace(LINE, withheld=(None, ""))),
        "phone": Values(kind="text", form=kit.PHONE, null=""), "suspended": Values(kind="boolean", withheld=(None,)),
        "details": TEXT, "notes": TEXT, "tags": Shared(), LINK: Shared(),
    }  # fmt: skip
    refused_fields = {"organization_id": f"would end a user's other memberships. Map the ID to '{LINK}' instead."}
    erases = "the user"

    def _list(self, user: Any, what: str) -> list[Any]:
        return list(self.http.pages(f"users/{{}}/{what}", user, items=what, next="next_page"))

    def _identities(self, user: Any, field: str) -> dict[str, int]:
        found = self._list(user, "identities")
        return {each["value"].lower(): each["id"] for each in found if each["type"] == IDENTITIES[field]}

    def _memberships(self, user: Record) -> dict[str, int]:
        """A user shows only their default organization, and has one if they have any."""
        memberships = self._list(user.id, "organization_memberships") if user.fields[".organization_id"] else ()
        return {str(each["organization_id"]): each["id"] for each in memberships}

    def _search(self, value: str, fields: Sequence[str]) -> Iterator[Record]:
        address = value.strip().lower()
        query = {"query": 'email:"{}"'.format(address.replace('"', ""))}
        # The search matches fragments, and secondary addresses too.
        for user in self.http.pages("users/search", params=query, items="users", next="next_page"):
            secondary = (user["email"] or "").lower() != address
            if user["active"] and (not secondary or address in self._identities(user["id"], "email")):
                yield self._record(user | {"email": address, "secondary": secondary}, fields)

    def _record(self, found: Mapping[str, Any], fields: Sequence[str]) -> Record:
        user = super()._record(found, fields)
        return Record(user.id, {**user.fields, LINK: [*self._memberships(user)] or None}) if LINK in fields else user

    def review(self, row: Row) -> Outcome | None:
        user = row.record.fields if row.record else {}
        deletes = row.change.op == "delete"
        changes_email = not self.same_value("email", row.fields.get("email"), user.get("email"))
        if user and user[".role"] != "end-user" and (deletes or changes_email or row.fields.get("suspended")):
            return row.rejected(
                f"The user {row.id} is an agent or an admin, so no sync deletes them, suspends them or changes "
                "their email. Do that in Zendesk, or leave the row out."
            )
        if deletes and user.get(".secondary"):
            # After a merge the user can be another row's too.
            return row.rejected(f"This is a secondary address of the user {row.id}. Remove it or the user in Zendesk.")
        return super().review(row)

    def _body(self, row: Row) -> dict[str, Any]:
        body = super()._body(row)
        organizations = body.pop(LINK, None)
        if row.record:
            # In an update, it would only add a secondary address.
            body.pop("email", None)
            return body
        return body | {"skip_verify_email": True} | ({"organization_id": organizations[0]} if organizations else {})

    def prepare(self, row: Row) -> None:
        super().prepare(row)
        row.drop_if_repeated("suspended", False)
        if not all(id.isdecimal() for id in row.fields.get(LINK, ())):
            raise Invalid(f"{LINK}: it takes Zendesk's own ID. Add a `lookup` to find that by external_id or name.")

    @limit(rows=100)
    def create(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        if self.options.bulk_create:
            reply = self.http.post("users/create_many", json={"users": [self._body(row) for row in rows]}, accept=[403])
            # Bulk imports are off until the account's owner asks Zendesk for them.
            if reply.ok:
                yield self._start("create", reply)
                return
        for row in rows:
            reply = self.http.post("users", json={"user": self._body(row)}, accept=(400, 409, 422))
            if reply.ok:
                yield from self._confirm([(row, self._record(reply.json()["user"], ()))])
            else:
                yield self._not_created(row, reply.summary())

    def _confirm(self, written: list[tuple[Row, Record]]) -> Iterator[Outcome]:
        """Identities and memberships are records of their own, and are written here, after the user."""
        before = self.linked_before([row for row, _ in written if LINK in row.fields], LINK)
        for row, user in written:
            try:
                changed = [self._make_primary(row, user, field) for field in IDENTITIES if field in row.fields]
                if any(changed):
                    user = next(iter(self.get([user.id], ())), user)
                if row in before and (absent := self._join(user, set(row.fields[LINK]), before[row])):
                    yield row.waiting(f"{LINK}: no organization has the ID {min(absent)}.", in_doubt=True)
                    continue
            except kit.BatchRefused as refusal:
                yield row.rejected(refusal, in_doubt=True)
            else:
                found_by = {"email": row.key} if self._found_by_address(row) else {}
                yield row.succeeded(user.id, echo={**user.fields, **found_by, LINK: row.fields.get(LINK)})

    def _found_by_address(self, row: Row) -> bool:
        """If so, the address may stay a secondary one, as the row asks for no change."""
        return self.sync.match == ("email",) and not row.former and row.old_key is None

    def _make_primary(self, row: Row, user: Record, field: str) -> bool:
        """Removes only the values that the row itself had before. Returns whether it may have changed the user."""
        value, shown = row.fields[field].strip().lower(), (user.fields[field] or "").lower()
        former = row.former if field in self.sync.match else ()
        ours = {each.strip().lower() for each in (*former, *last_written(row, field))} - {value}
        if (value == shown and not ours) or (field == "email" and user.fields[".role"] != "end-user"):
            return False
        ids = self._identities(user.id, field)
        if field == "email" and value in ids and self._found_by_address(row):
            return False
        if value and value != shown:
            if value not in ids:
                body = {"identity": {"type": IDENTITIES[field], "value": value, "skip_verify_email": True}}
                ids[value] = self.http.post("users/{}/identities", user.id, json=body).json()["identity"]["id"]
            self.http.put("users/{}/identities/{}/make_primary", user.id, ids[value])
        for old in ours & ids.keys():
            self.http.delete("users/{}/identities/{}", user.id, ids[old], accept=[404])
        return True

    def _join(self, user: Record, wanted: set[str], before: set[str]) -> set[str]:
        """Returns the organizations that do not exist, and changes nothing if there are any."""
        if before <= wanted <= {str(user.fields[".organization_id"])}:
            return set()
        present = self._memberships(user)
        new = wanted - present.keys()
        if LINK not in self.sync.lookups:
            known = self.destination.resource_for("organizations").get(list(new), ())
            if absent := new - {str(each.id) for each in known}:
                return absent
        # Leaving detaches tickets for good, yet it comes first, as some plans allow a user only one organization.
        for id in (before - wanted) & present.keys():
            self.http.delete("organization_memberships/{}", present[id], accept=[404])
        for id in new:
            body = {"organization_membership": {"user_id": user.id, "organization_id": int(id)}}
            if not self.http.post("organization_memberships", json=body).json()["organization_membership"]:
                raise kit.UnexpectedReply("it holds no membership")
        return set()
