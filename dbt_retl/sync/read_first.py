"""Reads a record before the sync first writes a field of it or deletes it, and saves what was there."""

import json
from collections.abc import Mapping, Sequence

from dbt_retl import exact_json
from dbt_retl.delivery.shaping import may_go_in_part
from dbt_retl.destinations.changes import Change, Outcome, Record, invalid, succeeded
from dbt_retl.store.observed import Observation, ObservedWriter
from dbt_retl.sync.comparing import Comparer, Reading, as_json
from dbt_retl.sync.outcome_writer import Seen

_UNSAVED = (
    "the record holds more than the warehouse can store as one text, so this change could not be undone. "
    "Shorten it at the destination, or set `read_first: false`"
)


class ReadFirst:
    """A `Shape.prepare`. With `always` it reads every row, as a repair must.

    With `only_changed` it also looks for the record of each partial update, as one that has gone needs every field.
    """

    def __init__(
        self,
        comparer: Comparer,
        observed: ObservedWriter,
        seen: bytearray,
        already_read: Mapping[int, Sequence[Record]],
        always: bool = False,
        only_changed: bool = False,
    ) -> None:
        self._comparer, self._observed, self._seen, self._always = comparer, observed, seen, always
        self._already_read, self._only_changed = dict(already_read), only_changed
        self._labels = [f"{json.dumps(name)}:" for name in comparer.names]

    def __call__(self, changes: Sequence[Change]) -> tuple[Sequence[Change], list[Outcome]]:
        changes, settled = self._read_originals(changes)
        if self._only_changed and (partial := [c for c in changes if c.found is None and may_go_in_part(c)]):
            found = dict(zip(partial, self._comparer.read(partial), strict=True))
            changes = [change._replace(found=found[change]) if change in found else change for change in changes]
        return changes, settled

    def _read_originals(self, changes: Sequence[Change]) -> tuple[Sequence[Change], list[Outcome]]:
        seen = self._seen
        # After a write that may have landed, a second look could take the sync's own values for the original.
        due = [
            change
            for change in changes
            if change.found is None
            and not (change.in_doubt and seen[change.seq])
            and (change.previous_json is None or self._is_first_write(change, change.previous_json))
        ]
        if not due:
            return changes, []
        known = all(change.seq in self._already_read for change in due)
        found = [self._already_read.pop(change.seq) for change in due] if known else self._comparer.read(due)
        if len(due) == len(changes) and not any(found):
            for change in due:
                seen[change.seq] = Seen.ABSENT
            # An update that finds no record must say so, to be sent whole.
            is_told = self._comparer.uses_found or due[0].op != "insert"
            return [change._replace(found=()) for change in due] if is_told else due, []
        settled = self._note(self._comparer.compare(due, found))
        read = {change.seq: self._prepared(change, records) for change, records in zip(due, found, strict=True)}
        return [read.get(change.seq, change) for change in changes if change.seq not in settled], [*settled.values()]

    def _is_first_write(self, change: Change, previous: str) -> bool:
        if self._always or change.clears or change.op == "delete":
            return True
        if previous.find("{", 1) > 0:
            # A key within a field's value can look like another field's label.
            unwritten = set(self._comparer.names) - exact_json.loads(previous).keys()
            return bool(unwritten and unwritten & change.fields().keys())
        return any(label not in previous and label in change.fields_json for label in self._labels)

    def _prepared(self, change: Change, records: Sequence[Record]) -> Change:
        if self._always and len(records) == 1:
            # A repair replaces what is there, not what was confirmed.
            change = change._replace(previous_json=as_json(dict(records[0].fields)))
        return change._replace(found=records)

    def _note(self, readings: Sequence[Reading]) -> dict[int, Outcome]:
        """Saves what is about to be overwritten, and returns the outcomes of the rows that get no write."""
        settled, observations = {}, []
        for reading in readings:
            change, records = reading.change, reading.records
            if self._is_right(reading):
                settled[change.seq] = succeeded(change, destination_id=id_of(records[0]))
                self._seen[change.seq] = Seen.UNCHANGED
            elif len(records) == 1 and self._seen[change.seq] != Seen.SAVED:
                original = self._original(change, records[0])
                if self._observed.can_store(original.found):
                    self._seen[change.seq] = Seen.SAVED
                    observations.append(original)
                else:
                    settled[change.seq] = invalid(change, _UNSAVED)
            elif not records:
                self._seen[change.seq] = Seen.ABSENT
        if observations:
            self._observed.save(observations)
        return settled

    def _original(self, change: Change, record: Record) -> Observation:
        return Observation(
            "before",
            change.change_id,
            primary_key=change.primary_key,
            destination_id=id_of(record),
            expected=change.fields_json if change.in_doubt else None,
            found=as_json(self._comparer.snapshot(record)),
        )

    def _is_right(self, reading: Reading) -> bool:
        change = reading.change
        if change.op == "delete" or len(reading.records) != 1 or reading.differences or not self._comparer.reads_all:
            return False
        # A list at the destination can hold what the row has, and also what the row has just lost.
        previous = exact_json.loads(change.previous_json or "{}")
        return (
            not (change.former_json or change.receipt or change.unconfirmed)
            and previous.items() <= change.fields().items()
        )


def id_of(record: Record) -> str | None:
    return None if record.id is None else str(record.id)
