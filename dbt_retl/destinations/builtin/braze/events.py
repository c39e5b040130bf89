"""Custom events."""

import time
from collections.abc import Iterator
from dataclasses import replace

from dbt_retl.destinations.builtin.braze.users import Users, accepted
from dbt_retl.destinations.builtin.braze.values import IDS, MOST_BYTES, Property, Standard, moment
from dbt_retl.destinations.kit import FieldInfo, Invalid, Limits, Outcome, Row, all_succeeded, limit
from dbt_retl.destinations.kit.values import check_size

_OWN = ("name", "time", "app_id")


class Events(Users):
    values = Property()
    required = ("name", "time")
    reserved = ("event_name",)

    def values_for(self, field: str) -> Standard | Property:
        return IDS.get(field, Standard()) if field in (*self.sync.match, "name", "app_id") else self.values

    def describe(self) -> list[FieldInfo]:
        return [*self.fixed_fields(), FieldInfo("app_id")]

    def limits_for(self, changes: int) -> Limits:
        limits = super().limits_for(changes)
        return replace(limits, rows=37, max_rows=37) if self.sync.match == ("user_alias",) else limits

    def prepare(self, row: Row) -> None:
        properties = {name: value for name, value in row.attributes.items() if value is not None}
        row.item = {name: properties.pop(name) for name in _OWN if name in properties}
        if not row.item.get("name", "").strip():
            raise Invalid("name is empty, and Braze needs one for each event. Fill it in the model.")
        check_size("the event's data", properties, MOST_BYTES)
        row.item["time"] = moment("time", row.item.get("time")).isoformat().replace("+00:00", "Z")
        row.item |= {"properties": properties, self.by: self.named(row.key), "_update_existing_only": False}

    @limit(rows=75, bytes=3_900_000)
    def append(self, rows: list[Row]) -> Iterator[Outcome]:
        # Five minutes allow for clocks that differ.
        early = [row for row in rows if moment("time", row.item["time"]).timestamp() > time.time() + 300]
        yield from (row.waiting("Its time is in the future, which Braze would move to the present.") for row in early)
        if not (rows := [row for row in rows if row not in early]):
            return
        body = {"events": [row.item for row in rows]}
        if self.by == "user_alias":
            # An event alone may not create an alias's profile. Attributes do, and are processed first.
            aliases = map(self.named, dict.fromkeys(row.key for row in rows))
            body["attributes"] = [{"user_alias": alias, "_update_existing_only": False} for alias in aliases]
        reply, errors, has_unplaced = self.track("events", body)
        yield from (rows[index].rejected(cause, in_doubt=reply.ok) for index, cause in errors.items())
        rest = [row for index, row in enumerate(rows) if index not in errors]
        if accepted(reply).get("events_processed", 0 if has_unplaced else len(rest)) >= len(rest):
            yield all_succeeded(rest)
        else:
            # Splitting would record the good events again and again.
            cause = f"Braze did not take every event of this batch, and did not say which: {reply.summary()}"
            yield from (row.rejected(cause, in_doubt=True) for row in rest)
