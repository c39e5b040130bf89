"""Profiles: finding, writing, renaming and deleting them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dbt_retl.destinations.builtin.braze.users import Users, accepted
from dbt_retl.destinations.builtin.braze.values import EXPORTED, IDS, Custom, Standard
from dbt_retl.destinations.kit import BatchRefused, Fatal, FieldInfo, Invalid, Limits, Outcome, Record, Row
from dbt_retl.destinations.kit.limits import limit
from dbt_retl.destinations.kit.rows import all_succeeded
from dbt_retl.validation import listed

_LISTS = {"external_id": "external_ids", "user_alias": "user_aliases", "braze_id": "braze_ids"}
_EXPORTED_AS = {name: name for name in EXPORTED} | {"external_id": "external_id", "user_alias": "user_aliases"}
_CONSENT = (
    *("email_subscribe", "push_subscribe", "subscription_groups", "marked_email_as_spam_at"),
    *("email_open_tracking_disabled", "email_click_tracking_disabled"),
)
_KEEPS_PROFILES = (
    "this mode deletes whole Braze profiles, which cannot be undone. Set `options: {delete_profiles: true}` "
    "to allow it, or use `upsert` with `on_remove: clear` to blank the mapped fields."
)


class Attributes(Users):
    values = Custom()
    field_values = {**EXPORTED, **IDS, "image_url": Standard(max_text=1024)}
    write_only = (
        *(name for name in _CONSENT if name not in EXPORTED),
        *("image_url", "current_location", "date_of_first_session", "date_of_last_session"),
        *("push_tokens", "facebook", "twitter"),
    )
    # These choose the profile, or how it is written.
    reserved = (*_LISTS, "alias_name", "alias_label", "_update_existing_only", "_merge_objects", "push_token_import")

    def describe(self) -> list[FieldInfo]:
        standard = [FieldInfo(n, kind="date" if n == "dob" else "text") for n in EXPORTED if n != "email"]
        return self.fixed_fields() + standard

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        deletes = self.sync.mode == "archive" or (self.sync.mode in ("mirror", "delete_only") and not self.sync.clears)
        if deletes and not self.options.delete_profiles:
            yield _KEEPS_PROFILES

    def has(self, method: str) -> bool:
        # An address changes as any attribute does.
        return super().has(method) and (method, self.sync.match) != ("rename", ("email",))

    def limits_for(self, changes: int) -> Limits:
        limits = super().limits_for(changes)
        if self.sync.mode == "update_only":
            return replace(limits, rows=50)
        # Three full reads and two full writes.
        return replace(limits, rows=150, max_rows=150) if self.sync.mode in ("upsert", "mirror") else limits

    def same_value(self, field: str, sent: Any, found: Any) -> bool:
        return (field in _CONSENT and sent is None) or super().same_value(field, sent, found)

    def prepare(self, row: Row) -> None:
        if row.change.op == "delete" and not self.options.delete_profiles:
            raise Fatal(f"{self.sync.name}: {_KEEPS_PROFILES}")
        previous, in_doubt, cut = row.previous, row.change.in_doubt, {}
        for name in row.fields.keys() & _CONSENT:
            # Sent again, a state would undo what the person has chosen since. Each group has a state of its own.
            states, before = listed(row.fields[name]), listed(previous.get(name))
            new = [state for state in states if state not in before or (in_doubt and "unsubscribed" in str(state))]
            if not new:
                del row.fields[name]
            elif new != states:
                cut[name], row.fields[name] = states, new
        # What was left out as unchanged.
        row.item = {n: value for n, value in previous.items() if n in self.sync.fields and n not in row.fields} | cut

    def needs_lookup(self, row: Row) -> bool:
        change = row.change
        if change.op == "delete":
            # An export can miss a new profile, so a delete does not depend on one where it need not.
            return self.by == "email" or bool(change.found)
        return self.by == "email" or bool(row.former or row.item or change.must_exist or change.found)

    def review(self, row: Row) -> Outcome | None:
        if row.record is None:
            # The profile was deleted in Braze, and needs every field again.
            try:
                for name, value in row.item.items():
                    row.fields[name] = self.values_for(name).convert(value, self.sync.fields[name])
            except Invalid as error:
                return row.invalid(error)
        elif row.change.op == "insert" and row.record.fields.get("external_id", row.key) not in (row.key, *row.former):
            return row.rejected(
                f"{row.key} is a deprecated external ID of the profile {row.id}. Remove it in Braze, or use another."
            )
        return None

    @limit(rows=50)
    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> list[tuple[Any, Record]]:
        if key == "email":
            # Braze looks up one address a request.
            return [(value, r) for value in values for r in self._export({"email_address": value}, fields)[0]]
        records, unknown = self._export({_LISTS[key]: list(map(self.named, values))}, fields)
        found = [(record.fields[key], record) for record in records]
        # A deprecated ID leads to a profile that does not show it, so it is asked for alone.
        for value in set(values) - {*unknown, *(r.fields[key] for r in records)} if key == "external_id" else ():
            alone = self._export({"external_ids": [value]}, fields)[0] if records and values[1:] else records
            found += [(value, record) for record in alone]
        return found

    def get(self, ids: list[str], fields: Sequence[str]) -> Iterator[Record]:
        return (record for id in ids for record in self._export({"braze_id": id}, fields)[0])

    def _export(self, query: dict[str, Any], fields: Sequence[str]) -> tuple[list[Record], list[str]]:
        """The profiles, and the identifiers that Braze says it does not know."""
        wanted = sorted({"braze_id", *(_EXPORTED_AS.get(name, "custom_attributes") for name in fields)})
        body = accepted(self.http.post("users/export/ids", json={**query, "fields_to_export": wanted}, reads=True))
        records = []
        for user in body["users"]:
            aliases = {alias["alias_label"]: alias["alias_name"] for alias in user.get("user_aliases", ())}
            user["user_alias"] = aliases.get(self.options.alias_label)
            custom = user.get("custom_attributes", {})
            held = {name: (user if name in _EXPORTED_AS else custom).get(name) for name in fields}
            records.append(Record(user["braze_id"], held))
        return records, body.get("invalid_user_ids", [])

    @limit(rows=75, bytes=3_900_000)
    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        reply, errors, has_unplaced = self.track("attributes", {"attributes": list(map(self._item, rows))})
        # Braze may have applied the object's other fields.
        yield from (rows[index].rejected(cause, in_doubt=reply.ok) for index, cause in errors.items())
        accepted(reply)
        if has_unplaced:
            raise BatchRefused(reply.summary())
        if errors or any(row.record for row in rows):
            yield from (row.succeeded() for row in rows if row.position not in errors)
        else:
            yield all_succeeded(rows)

    def _item(self, row: Row) -> dict[str, Any]:
        item, id = row.attributes, row.id
        for name in item.keys() & _CONSENT:
            # A null would take back a person's choice.
            if item[name] is None:
                del item[name]
        if id is None or self.by == "email":
            item[self.by] = self.named(row.key)
        if id:
            item["braze_id"] = id
        # Braze applies a rename in its own time, and until then the new name would make a new profile.
        item["_update_existing_only"] = id is not None
        return item

    @limit(rows=50)
    def rename(self, rows: list[Row]) -> Iterator[Outcome]:
        """An old external ID stays as a deprecated one, since apps may still sign in with it."""
        pairs = [(row.record.fields[self.by], row.key) for row in rows if row.record]
        if self.by == "user_alias":
            label = self.options.alias_label
            updates = [{"alias_label": label, "old_alias_name": a, "new_alias_name": b} for a, b in pairs]
            body = accepted(self.http.post("users/alias/update", json={"alias_updates": updates}))
        else:
            # Going back to an ID that the profile once had, it must first give that up. If it cannot, the rename fails.
            owners = {value: record.id for value, record in self.find([b for _, b in pairs], self.by, [self.by])}
            if back := [row.key for row in rows if owners.get(row.key) == row.id]:
                accepted(self.http.post("users/external_ids/remove", json={"external_ids": back}))
            renames = [{"current_external_id": a, "new_external_id": b} for a, b in pairs]
            body = accepted(self.http.post("users/external_ids/rename", json={"external_id_renames": renames}))
        errors = {rows[index]: cause for index, cause in body.get("rename_errors") or body.get("errors") or ()}
        for row in rows:
            yield row.rejected(f"Braze refused the rename: {errors[row]}") if row in errors else row.succeeded()

    @limit(rows=50)
    def delete(self, rows: list[Row]) -> Iterator[Outcome]:
        # A request takes one kind of ID. Given a shared address, Braze deletes nobody or picks a profile in silence.
        for by, part in (("braze_id", [r for r in rows if r.id]), (self.by, [r for r in rows if not r.id])):
            ids = [row.id or self.named(row.key) for row in part]
            if ids and self.http.post("users/delete", json={_LISTS[by]: ids}).json()["deleted"] != len(ids):
                raise BatchRefused("Braze did not queue the profile for deletion.")
            yield from (row.succeeded() if row.id or row.change.found is None else row.missing() for row in part)
