"""Reads each record of an undo just before it is sent, and leaves alone what someone has changed since."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from dbt_retl import exact_json
from dbt_retl.delivery.sender import with_retries
from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.changes import Change, Outcome, Record, rejected, succeeded
from dbt_retl.store.outcomes import Verdict
from dbt_retl.sync.comparing import UNKNOWN, Comparer, Fields, as_json, is_hidden
from dbt_retl.sync.outcome_writer import OutcomeWriter, Seen
from dbt_retl.sync.read_first import id_of
from dbt_retl.sync.send import AdmittedPlan, Sending

EDITED, HASHED = 1, 2
"""Why a record or one of its fields is left as it is, as bits."""


def _loaded(text: str | None) -> Fields:
    fields: Fields = exact_json.loads(text or "{}")
    return fields


def _known(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not UNKNOWN}


class Restorer:
    """Of a change, `fields_json` is what to put back and `previous_json` what the run wrote."""

    _writer: OutcomeWriter
    _comparer: Comparer

    def __init__(self, admitted: AdmittedPlan, variables: Mapping[str, str]) -> None:
        """`variables` are as the run had them."""
        self._sync, self._connection, self._variables = admitted.sync, admitted.connection, dict(variables)
        self._left = bytearray((admitted.plan.changes or 0) + 1)
        self.unreadable: list[str] = []

    def sending(self, writer: OutcomeWriter) -> Sending:
        self._writer, self._comparer = writer, Comparer(self._sync, self._connection)
        self.unreadable = sorted(self._connection.destination.sync.fields.keys() - self._comparer.names)
        return Sending(Shape(prepare=self._prepare, is_resolved=True), self._resolved)

    def left(self, why: int) -> int:
        """In how many records."""
        return self._left.count(why) + self._left.count(EDITED | HASHED)

    def _resolved(self, pages: Iterable[list[Change]]) -> Iterator[list[Change]]:
        for page in pages:
            texts = [text for change in page for text in (change.fields_json, change.previous_json)]
            rows = with_retries(self._connection.session, partial(self._with_ids, texts))
            yield [self._merged(*each) for each in zip(page, rows[::2], rows[1::2], strict=True)]

    def _with_ids(self, texts: Sequence[str | None]) -> list[Fields]:
        return self._comparer.with_ids(list(map(_loaded, texts)))

    def _merged(self, change: Change, confirmed: Fields, wrote: Fields) -> Change:
        """What was read before the run overrules what had been confirmed, and holds IDs already."""
        comparer, read = self._comparer, _loaded(change.problem)
        before = confirmed | read
        if change.op == "insert":
            # The related record may have been deleted too, and be back under a new ID.
            lookups = self._connection.destination.sync.lookups
            before |= {name: id for name, id in _known(confirmed).items() if name in lookups and id is not None}
        # What was confirmed of a `set_if_empty` field need never have been written.
        names = set(comparer.names) - (set() if read else comparer.spared)
        before = {name: value for name, value in _known(before).items() if name in names}
        if any(not comparer.same(name, value, before.get(name)) for name, value in confirmed.items()):
            self._writer.seen[change.seq] = Seen.INEXACT
        if change.op == "update" and change.previous_json is None:
            # The run cleared the record.
            wrote = dict.fromkeys(before.keys() - {*self._sync.block.identifiers, *comparer.spared, *change.match()})
        return change._replace(
            payload=as_json(before),
            previous_json=as_json(_known(wrote) | self._variables),
            problem=None,
            must_exist=change.op == "update",
        )

    def _prepare(self, changes: Sequence[Change]) -> tuple[Sequence[Change], list[Outcome]]:
        unread = [change for change in changes if change.found is None]
        found = dict(zip(unread, self._comparer.read(unread), strict=True)) if unread else {}
        decided = [self._decide(change, found[change]) if change in found else change for change in changes]
        to_send = [each for each in decided if isinstance(each, Change)]
        return to_send, [each for each in decided if isinstance(each, Outcome)]

    def _decide(self, change: Change, records: Sequence[Record]) -> Change | Outcome | None:
        """The change to send, or its outcome, or None if it has been settled here."""
        if len(records) > 1:
            return rejected(change, f"{len(records)} records match. Merge them at the destination, and undo again.")
        before = change.fields()
        if any(map(is_hidden, before.values())):
            before = {name: value for name, value in before.items() if not is_hidden(value)}
            self._leave(change, HASHED)
        if change.op == "delete":
            return self._delete(change, records)
        if change.op == "insert":
            return self._recreate(change, before, records)
        if not records:
            self._give_up(change, "the record has been deleted since")
            return None
        return self._restore(change, before, records[0])

    def _delete(self, change: Change, records: Sequence[Record]) -> Change | None:
        if not (records and self._comparer.differences(_loaded(change.previous_json), records[0])):
            return change._replace(found=records)
        self._give_up(change, "it has been edited since")
        return None

    def _recreate(self, change: Change, before: Fields, records: Sequence[Record]) -> Change | Outcome | None:
        if not records:
            return change._replace(payload=as_json(change.match() | before), previous_json=None, found=())
        if not self._comparer.differences(before, records[0]):
            return self._already_right(change, records[0])
        self._give_up(change, "a record with that match value has been made since")
        return None

    def _restore(self, change: Change, before: Fields, record: Record) -> Change | Outcome:
        """Puts back each field that the run changed, and that still holds what the run wrote."""
        same, wrote = self._comparer.same, _loaded(change.previous_json)
        now = {name: record.fields.get(name) for name in self._comparer.names}
        restored = {}
        for name, value in before.items():
            if as_json(value) == as_json(now[name]):
                continue
            is_the_runs = name in wrote and as_json(value) != as_json(wrote[name])
            if is_the_runs and same(name, wrote[name], now[name]):
                restored[name] = value
            elif not same(name, value, now[name]):
                self._leave(change, EDITED if is_the_runs else 0)
        if not restored:
            return self._already_right(change, record)

        # The record may have been found by its ID, under a match value that someone else gave it and that must stay.
        match = change.match()
        found_as = {name: value if now.get(name) is None else now[name] for name, value in match.items()}
        match = {name: value if same(name, value, found_as[name]) else found_as[name] for name, value in match.items()}
        renamed = {name: restored[name] for name in match.keys() & restored.keys()}
        change = change._replace(
            match_json=as_json(match | renamed),
            payload=as_json(match | restored),
            previous_json=as_json(now),
            former_json=(change.former_json or as_json([found_as])) if renamed else None,
        )
        return change._replace(found=[record])

    def _already_right(self, change: Change, record: Record) -> Outcome:
        self._writer.seen[change.seq] |= Seen.UNCHANGED
        return succeeded(change, destination_id=id_of(record))

    def _give_up(self, change: Change, reason: str) -> None:
        """A record that is gone is sent again. One that someone else made must not become the sync's to delete."""
        is_gone = change.op == "update"
        self._leave(change, EDITED)
        verdict = Verdict(change.op, "skipped", done=True, changes_state=is_gone, in_doubt=is_gone, error=reason)
        self._writer.settle(change, verdict)

    def _leave(self, change: Change, why: int) -> None:
        """The record will not be as the state has it, so the next plan sends it again."""
        self._writer.seen[change.seq] |= Seen.INEXACT
        self._left[change.seq] |= why
