"""Decides which record each change means, and so which endpoint it goes to."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dbt_retl.destinations.changes import Change, Outcome, invalid, not_found, skipped
from dbt_retl.destinations.contract import Record
from dbt_retl.destinations.kit import finding
from dbt_retl.destinations.kit.client import reading_replies
from dbt_retl.destinations.kit.endpoints import Endpoints
from dbt_retl.destinations.kit.jobs import Jobs
from dbt_retl.destinations.kit.problems import erasure
from dbt_retl.destinations.kit.resource import Key, Resource
from dbt_retl.destinations.kit.rows import Row
from dbt_retl.destinations.kit.values import Invalid
from dbt_retl.exact_json import as_text

Step = Generator[Outcome, None, list[Row]]
"""Yields the outcomes that it settles, and returns the rows that go on."""

Target = tuple[Any, Record | None]
"""A match value that may have a record, and that record if it was looked up."""


class Router:
    """Takes one batch through its endpoints."""

    def __init__(self, resource: Resource[Any, Any], key: Key | None, jobs: Jobs) -> None:
        self._resource = resource
        self._key = key or Key("")
        self._finds = key is not None and resource.has("find")
        self._jobs = jobs
        self._endpoints = Endpoints(resource, jobs)
        self._absent: set[int] = set()
        """The rows that were looked up, and have no record."""
        self._old: dict[int, list[Target]] = {}
        """What is to be renamed or deleted before a row's last request."""
        self._partly_written: set[int] = set()
        """The rows of which a part has landed."""

    def send(self, changes: Sequence[Change]) -> Iterator[Outcome]:
        try:
            for outcome in self._route(changes):
                if outcome.status == "skipped" and not outcome.changes[0].must_exist:
                    # What the row belongs to, such as the person for a list, may yet be created.
                    outcome = outcome._replace(status="waiting", error="There is no such record.")
                yield from self._with_earlier_steps(outcome) if self._partly_written else (outcome,)
        except Exception:
            if self._partly_written:
                self._resource.context.wrote()
            raise

    def _with_earlier_steps(self, outcome: Outcome) -> Iterator[Outcome]:
        partial = [change for change in outcome.changes if change.seq in self._partly_written]
        if others := [change for change in outcome.changes if change.seq not in self._partly_written]:
            yield outcome._replace(changes=others)
        if partial:
            self._partly_written.difference_update(change.seq for change in partial)
            # A row that is only sent again would forget that a part has landed.
            status = "waiting" if outcome.status == "again" else outcome.status
            yield outcome._replace(changes=partial, status=status, in_doubt=status != "succeeded", not_found=False)

    def _route(self, changes: Sequence[Change]) -> Iterator[Outcome]:
        rows = yield from self._decode(changes)
        mode = self._resource.sync.mode
        if mode == "full_refresh":
            yield from self._endpoints.call("refresh", rows)
        elif mode == "append_only":
            yield from self._append(rows)
        elif changes[0].op == "delete":
            yield from self._delete((yield from self._locate(rows)))
        else:
            yield from self._write((yield from self._locate(rows)))

    def _decode(self, changes: Sequence[Change]) -> Step:
        rows, held, refused = [], [], []
        with reading_replies():
            for change in changes:
                receipt = self._jobs.receipt(change)
                try:
                    row = self._resource.decode(change)
                except Invalid as error:
                    if not receipt:
                        refused.append(invalid(change, str(error)))
                        continue
                    # It was valid when it was sent, as an event is that has since grown too old.
                    row = Row(self._resource, change, change.fields(), next(iter(change.match().values()), None))
                    row.problem = str(error)
                if receipt:
                    held.append((row, receipt))
                else:
                    rows.append(row)
        yield from refused
        for row in (yield from self._endpoints.collect(held)):
            if row.problem:
                yield row.invalid(row.problem)._replace(in_doubt=True)
            else:
                rows.append(row)
                self._partly_written.update([row.change.seq] if row.steps_done else [])
        return rows

    def _append(self, rows: list[Row]) -> Iterator[Outcome]:
        if self._finds and (self._key.unique or self._resource.sync.match_is_key):
            in_doubt = [row for row in rows if row.change.in_doubt]
            found = finding.find(self._resource, self._key, [row.key for row in in_doubt], ())
            landed = {row: records[0] for row, records in zip(in_doubt, found, strict=True) if records}
            yield from (row.succeeded(record.id) for row, record in landed.items())
            rows = [row for row in rows if row not in landed]
        yield from self._endpoints.call("append", rows)

    def _locate(self, rows: list[Row]) -> Step:
        """Sets each row's record, and notes what it has under former values."""
        with reading_replies():
            to_find = [row for row in rows if self._finds and self._resource.needs_lookup(row)]
        found = finding.look_up(self._resource, self._key, to_find)
        settled: dict[Row, Outcome] = {}
        with reading_replies():
            for row in rows:
                if row in found:
                    if not found[row]:
                        self._absent.add(row.change.seq)
                    if outcome := (found[row] and self._choose(row, found[row])) or self._resource.review(row):
                        settled[row] = outcome
                elif row.steps_done > len(row.former):
                    self._absent.add(row.change.seq)
                elif row.former:
                    self._old[row.change.seq] = [(value, None) for value in row.former[row.steps_done :]]
        yield from settled.values()
        return [row for row in rows if row not in settled]

    def _same_key(self, one: Any, other: Any) -> bool:
        return self._resource.identity(self._key, one) == self._resource.identity(self._key, other)

    def _choose(self, row: Row, found: Sequence[tuple[Any, Sequence[Record]]]) -> Outcome | None:
        name, seq = self._key.name, row.change.seq
        for value, records in found:
            if len(records) > 1:
                ids = ", ".join(str(record.id) for record in records[:3])
                return row.rejected(
                    f"{len(records)} records have {name} = {as_text(value)} ({ids}). Merge them at the destination."
                )
        targets: list[Target] = list({records[0].id: (value, records[0]) for value, records in found}.values())
        if row.change.op == "delete":
            *self._old[seq], (row.key, row.record) = targets
        elif self._key.on_change == "replace":
            row.record = next((record for value, record in targets if self._same_key(value, row.key)), None)
            self._old[seq] = [target for target in targets if target[1] is not row.record]
            self._absent.update([] if row.record else [seq])
        elif len(targets) > 1 and self._same_key(found[-1][0], row.key):
            (old, (first,)), (_, (other,)) = found[0], found[-1]
            return row.rejected(
                f"The record {first.id} cannot change its {name} from {as_text(old)} to {as_text(row.key)}, as the "
                f"record {other.id} has that value. Merge the two at the destination, or delete one."
            )
        else:
            value, (row.record,) = found[0]
            # An old value can go on leading to a record that has been renamed.
            if not (self._same_key(value, row.key) or self._same_key(row.record.fields.get(name), row.key)):
                self._old[seq] = [(value, row.record)]
        return None

    def _delete(self, rows: list[Row]) -> Iterator[Outcome]:
        if gone := [row.change for row in rows if row.change.seq in self._absent]:
            yield not_found(*gone)
        rows = [row for row in rows if row.change.seq not in self._absent]
        # An undo sends deletes in any mode.
        if reason := erasure(self._resource):
            yield from (row.rejected(f"It was not deleted, as {reason}") for row in rows)
            return
        rows = yield from self._retire_old_values("delete", rows)
        yield from self._endpoints.call("delete", rows)

    def _write(self, rows: list[Row]) -> Iterator[Outcome]:
        if self._old:
            rows = yield from self._rename(rows)
        resource = self._resource
        groups: dict[str, list[Row]] = {"update": [], "upsert": [], "create": []}
        has_update = resource.has("update")
        with reading_replies():
            names = [self._endpoint(row, has_update) for row in rows]
        for row, name in zip(rows, names, strict=True):
            if name:
                groups[name].append(row)
            else:
                yield skipped(row.change)
        # Updates go first: a rename may free a unique value that a new record takes.
        missed = yield from self._update(groups["update"])
        while retried := [row for row in missed if self._next_value(row)]:
            exhausted = set(missed) - set(retried)
            missed = [row for row in missed if row in exhausted] + (yield from self._update(retried))
        for row in missed:
            row.record = row.old_key = None
            if row.change.must_exist:
                yield skipped(row.change)
            else:
                groups["upsert" if resource.can_upsert(row) else "create"].append(row)
        for name in ("upsert", "create"):
            if groups[name] and not resource.has(name):
                yield from (row.rejected("No record matches, and this one cannot be created.") for row in groups[name])
                continue
            yield from self._endpoints.call(name, groups[name])

    def _endpoint(self, row: Row, has_update: bool) -> str | None:
        change, upserts = row.change, self._resource.can_upsert(row)
        if change.seq in self._absent:
            return None if change.must_exist else "upsert" if upserts else "create"
        exact = change.must_exist or row.old_key is not None or (row.record is not None and not self._key.unique)
        return "update" if has_update and (exact or not upserts) else "upsert"

    def _rename(self, rows: list[Row]) -> Step:
        resource, key = self._resource, self._key
        if key.on_change == "replace":
            return (yield from self._retire_old_values("delete", rows))
        if key.on_change == "rename" and resource.has("rename"):
            return (yield from self._retire_old_values("rename", rows))
        routed = []
        for row in rows:
            if not self._old.get(row.change.seq):
                routed.append(row)
            elif key.on_change == "rename" and (resource.has("update") or row.record):
                self._next_value(row)
                routed.append(row)
            else:
                yield row.invalid(
                    f"Its {key.name} changed, which the destination cannot do, and writing it would make a second "
                    "record. Put the old value back, or match on a field that does not change."
                )
        return routed

    def _next_value(self, row: Row) -> bool:
        """Points the row at the next value that its record may have, the present one last."""
        if old := self._old.get(row.change.seq):
            value, _ = old.pop(0)
            # A record that was found by its ID may have no value at all.
            row.old_key = "" if value is None else value
        elif row.old_key is not None and row.record is None:
            row.old_key = None
        else:
            return False
        return True

    def _retire_old_values(self, name: str, rows: list[Row]) -> Step:
        """Renames or deletes what the rows have under former values, one value a round."""
        while moving := [row for row in rows if self._old.get(row.change.seq)]:
            done = min(row.steps_done for row in moving)
            due = {row.change.seq: row for row in moving if row.steps_done == done}
            with reading_replies():
                parts = [part for row in due.values() if (part := self._part(name, row))]
            stopped = {part.change.seq for part in parts}
            for outcome in self._endpoints.call(name, parts, step=done + 1):
                seqs = [change.seq for change in outcome.changes]
                if outcome.status not in ("succeeded", "skipped"):
                    yield outcome._replace(changes=[due[seq].change for seq in seqs])
                    continue
                stopped.difference_update(seqs)
                if outcome.status == "succeeded" and not outcome.not_found:
                    self._partly_written.update(seqs)
                    self._old.update({seq: [] for seq in seqs if name == "rename"})
            for row in due.values():
                row.steps_done += 1
            rows = [row for row in rows if row.change.seq not in stopped]
        return rows

    def _part(self, name: str, row: Row) -> Row | None:
        """The row as it is sent for its next old value. None if no record can have that value."""
        value, record = self._old[row.change.seq].pop(0)
        if name == "rename":
            return replace(row, old_key=value, record=record)
        part = Row(self._resource, row.change._replace(op="delete"), {self._key.name: value}, value, record=record)
        try:
            self._resource.prepare(part)
        except Invalid:
            return None
        return part

    def _update(self, rows: Sequence[Row]) -> Step:
        """Returns the rows whose record the endpoint did not find."""
        missing: set[int] = set()
        for outcome in self._endpoints.call("update", rows):
            if outcome.status == "skipped":
                missing.update(change.seq for change in outcome.changes)
            else:
                yield outcome
        missed = [row for row in rows if row.change.seq in missing]
        for row in missed:
            row.steps_done += 1
        return missed
