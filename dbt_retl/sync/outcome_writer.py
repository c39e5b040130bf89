"""Takes outcomes from the sending threads, counts them, and checkpoints them to the warehouse."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from dbt_retl.destinations.changes import Change, Outcome
from dbt_retl.errors import RetlError
from dbt_retl.store.history import PlanHistory
from dbt_retl.store.outcomes import SENDING, Span, Verdict, append_outcomes
from dbt_retl.store.rows import COUNTED_AS, TRIES_APART, UNSEEN_OPS, Plan, SyncState
from dbt_retl.store.store import Store
from dbt_retl.sync.result import SyncResult, storable
from dbt_retl.warehouses.base import Lock

_DISTINCT_ERRORS = 1000
_SLOW_START = 2000
"""Where statements are dear, a mark of `sending` reaches as far again as the run has come, up to so many changes."""
_STORED_AS = {"waiting": "rejected", "unanswered": "in_doubt"}


class Seen:
    """What reading a change's record has shown, as bits."""

    ABSENT, UNCHANGED, SAVED = 1, 2, 4
    INEXACT = 8
    """An undo leaves the record with other values than the state will have."""


@lru_cache
def _success(op: str, seen: int, not_found: bool, error: str | None) -> Verdict:
    absent = not_found or bool(seen & Seen.ABSENT)
    note = "there was no such record" if absent and op in ("delete", "clear") else error
    return Verdict(
        op, "succeeded", True, True, bool(seen & Seen.INEXACT), absent, bool(seen & Seen.UNCHANGED), error=note
    )


def _rows_in(spans: list[Span]) -> int:
    return sum([last - first + 1 for first, last, _, _ in spans])


class OutcomeWriter:
    def __init__(
        self,
        store: Store,
        lock: Lock,
        plan: Plan,
        state: SyncState,
        history: PlanHistory,
        result: SyncResult,
        staged: bool,
    ) -> None:
        """With `staged`, what the destination accepts counts only once it has committed."""
        self._store, self._lock, self._plan, self._state = store, lock, plan, state
        self._history, self._result, self._staged = history, result, staged
        self._turn = threading.Lock()
        self._reported: deque[Outcome] = deque()
        self._spans: list[Span] = []
        self._uncommitted: list[tuple[Verdict, list[Span]]] = []
        self._started = self._checkpointed = time.monotonic()
        self._marked = 0
        self.changes_state = True
        self.seen = bytearray((plan.changes or 0) + 1)
        """By `seq`."""
        self.first_sendable = 0
        self.last_sendable = plan.changes or 0
        """No change outside these two is sent in this run."""
        self.confirmed = self.unconfirmed = 0
        """Changes whose outcome alters their record."""

    def record(self, outcome: Outcome) -> None:
        """It counts from the next tick, so that the sending thread can go straight on."""
        self._reported.append(outcome)

    def settle(self, change: Change, verdict: Verdict) -> None:
        """For a change that is not sent."""
        with self._turn:
            self._take(verdict, [(change.seq, change.seq, verdict, None)], change.problem)

    def _collect(self) -> None:
        outcomes = [self._reported.popleft() for _ in range(len(self._reported))]
        spans = [span for outcome in outcomes if outcome.changes for span in self._spans_of(outcome)]
        with self._turn:
            for verdict, alike in groupby(spans, itemgetter(2)):
                self._take(verdict, list(alike))

    def _spans_of(self, outcome: Outcome) -> list[Span]:
        changes, error = outcome.changes, outcome.error and storable(outcome.error)
        id = None if outcome.destination_id is None else storable(str(outcome.destination_id))
        first, last = changes[0], changes[-1]
        if len(changes) == 1 or (outcome.status == "succeeded" and self._are_alike(changes)):
            return [(first.seq, last.seq, self._verdict(first, outcome, error), id)]
        return [(change.seq, change.seq, self._verdict(change, outcome, error), id) for change in changes]

    def _are_alike(self, changes: Sequence[Change]) -> bool:
        """Whether they are neighbours that get one verdict if they succeed."""
        first, last = changes[0], changes[-1]
        seen = self.seen[first.seq : last.seq + 1]
        is_range = [change.seq for change in changes] == list(range(first.seq, last.seq + 1))
        return is_range and first.clears == last.clears and seen.count(seen[0]) == len(seen)

    def _verdict(self, change: Change, outcome: Outcome, error: str | None) -> Verdict:
        op, status = "clear" if change.clears else change.op, outcome.status
        # With no record there is nothing left to clear.
        if status == "succeeded" or (change.clears and status == "skipped"):
            return _success(op, self.seen[change.seq], outcome.not_found or status == "skipped", error)
        past, now = self._history[change.seq], self._result.started_at
        counts = status == "rejected" and (
            not change.attempts or not past.tried_at or now - past.tried_at >= TRIES_APART
        )
        return Verdict(
            op,
            _STORED_AS.get(status, status),
            in_doubt=outcome.in_doubt or (past.sent and status != "skipped"),
            absent=status == "skipped" or past.never_sent,
            attempts=change.attempts + counts,
            tried_at=now if counts else past.tried_at,
            error=error,
            receipt=outcome.receipt or (change.receipt if status == "unanswered" else None),
        )

    def _take(self, verdict: Verdict, spans: list[Span], problem: str | None = None) -> None:
        self._result.handled += 0 if verdict.op in UNSEEN_OPS else _rows_in(spans)
        if self._staged and verdict.status == "succeeded":
            self._uncommitted.append((verdict, spans))
        else:
            self._accept(verdict, spans, problem)

    def _accept(self, verdict: Verdict, spans: list[Span], problem: str | None = None) -> None:
        rows, result = _rows_in(spans), self._result
        if not self.changes_state:
            stored = verdict._replace(changes_state=False)
            spans = [(first, last, stored, id) for first, last, _, id in spans]
        self._spans += spans
        self.confirmed += rows * (verdict.changes_state and verdict.done)
        self.unconfirmed += rows * (verdict.changes_state and not verdict.done)
        if verdict.op in UNSEEN_OPS:
            return
        result.count(verdict.op, verdict.status, rows)
        result.pending -= rows * (verdict.done and verdict.op in COUNTED_AS)
        result.unchanged += rows * verdict.unchanged
        result.not_found += rows * (verdict.done and verdict.absent and verdict.op in ("delete", "clear"))
        if verdict.status not in ("already_delivered", "in_doubt"):
            result.outcomes["delete" if verdict.op == "drop" else verdict.op, verdict.status] += rows
        if verdict.status in ("rejected", "invalid"):
            error = (verdict.error or problem or "")[:300]
            if error in result.errors or len(result.errors) < _DISTINCT_ERRORS:
                result.errors[error] += rows

    def sending(self, seq: int) -> None:
        self._lock.confirm()
        if seq <= self._marked:
            return
        # As far ahead as the run will get by the next checkpoints, so that a crash leaves few unsent rows in doubt.
        warehouse = self._store.warehouse
        rate = self._result.handled / (time.monotonic() - self._started)
        least = 0 if warehouse.cheap_statements else min(seq - self.first_sendable, _SLOW_START)
        ahead = max(int(rate * 2 * warehouse.checkpoint_seconds), least)
        marked = max(seq, min(seq + ahead, self.last_sendable))
        self._checkpoint(
            (
                max(self._marked + 1, self.first_sendable),
                marked,
                SENDING._replace(changes_state=self.changes_state),
                None,
            )
        )
        self._marked = marked

    def tick(self) -> None:
        self._collect()
        self._lock.confirm()
        if time.monotonic() - self._checkpointed >= self._store.warehouse.checkpoint_seconds:
            self._checkpoint()

    def before_commit(self) -> None:
        self._collect()
        self._lock.confirm()
        refused, most = self._result.failed - self._plan.invalid, self._plan.max_refused
        if self._staged and most is not None and (refused > most or refused == self._plan.inserts > 0):
            self._uncommitted = []
            raise RetlError(
                f"the destination refused {refused:,} of {self._plan.inserts:,} rows, which a full refresh would have "
                "lost, so it is left as it was. Mend those rows, or raise `max_deletes`."
            )

    def _checkpoint(self, *ahead: Span) -> None:
        self._checkpointed = time.monotonic()
        self._collect()
        with self._turn:
            spans, self._spans = self._spans, []
        append_outcomes(self._store, self._state, [*spans, *ahead])

    def close(self, committed: bool) -> None:
        self._collect()
        for verdict, spans in self._uncommitted:
            if committed:
                self._accept(verdict, spans)
            elif verdict.op in ("insert", "update", "delete", "clear"):
                # The commit itself may be what failed.
                doubted = Verdict(verdict.op, "in_doubt", in_doubt=True)
                self._accept(doubted, [(first, last, doubted, None) for first, last, _, _ in spans])
        self._uncommitted = []
        self._lock.confirm()
        self._checkpoint()
