"""Sends one batch to the end: retries through outages, and splits a refused batch to find the bad rows."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dbt_retl.delivery.pacing import Backoff, Stopped
from dbt_retl.delivery.session import Session
from dbt_retl.delivery.shaping import Shape, send_shaped
from dbt_retl.destinations.changes import BatchRefused, Change, Fatal, Outcome, Unavailable
from dbt_retl.destinations.contract import Destination
from dbt_retl.errors import RetlError

T = TypeVar("T")
Report = Callable[[Outcome], None]

SPLIT_BUDGET = 200
"""Rows refused one after another, with none accepted, before splitting is given up."""
PROBES = 100
"""Unsplit batches that are still tried after that, in case the bad rows were only a cluster."""


def with_retries(session: Session, action: Callable[[], T]) -> T:
    """Calls a destination's method, and again through an outage."""
    backoff = Backoff(session.limiter, session.stop)
    while True:
        try:
            return action()
        except Unavailable as error:
            backoff.wait(error)


class _Batch:
    """The changes that still lack an outcome, and which of them this run may have written."""

    def __init__(self, changes: Sequence[Change], report: Report, doubted: bool = False) -> None:
        self.left = changes
        self.doubted = doubted
        self._report = report

    def doubt(self) -> None:
        self.doubted = True
        self.left = [change._replace(in_doubt=True, found=None) for change in self.left]

    def forget_found(self) -> None:
        """After a wait, what was read before it may no longer hold."""
        self.left = [change if change.found is None else change._replace(found=None) for change in self.left]

    def report(self, outcome: Outcome) -> None:
        if self.doubted and outcome.status != "succeeded":
            outcome = outcome._replace(in_doubt=True)
        self._report(outcome)

    def abandon(self, error: BaseException) -> None:
        if self.doubted and self.left:
            self.report(Outcome(self.left, "unanswered", str(error)))


class Sender:
    def __init__(self, destination: Destination[Any, Any], session: Session, shape: Shape) -> None:
        self._destination = destination
        self._shape = shape
        self._session = session
        self._lock = threading.Lock()
        self._streak = 0

    def send(self, changes: Sequence[Change], report: Report) -> None:
        """Reports at most one outcome for each change. One with none has surely not been written."""
        stack = [_Batch(changes, report)]
        try:
            while stack:
                batch = stack[-1]
                try:
                    self._drain(batch)
                    stack.pop()
                except BatchRefused as refusal:
                    stack[-1:] = self._split(batch, refusal, report)
        except Exception as error:
            for batch in stack:
                batch.abandon(error)
            raise

    def _split(self, batch: _Batch, refusal: BatchRefused, report: Report) -> list[_Batch]:
        left = batch.left
        with self._lock:
            spent = self._streak >= SPLIT_BUDGET
            # Rows that earlier runs found bad say nothing new about the rest.
            if spent or (len(left) == 1 and not left[0].attempts):
                self._streak += 1
            if self._streak > SPLIT_BUDGET + PROBES:
                raise Fatal(
                    f"The destination refuses every row, so the cause is likely the mapping or the "
                    f"request and not the data. The last refusal: {refusal}"
                )
        if len(left) == 1:
            batch.report(Outcome(left, "rejected", str(refusal)))
        elif spent:
            batch.report(Outcome(left, "waiting", f"Refused with its batch, which was not split: {refusal}"))
        elif left:
            half = len(left) // 2
            return [_Batch(left[half:], report, batch.doubted), _Batch(left[:half], report, batch.doubted)]
        return []

    def _drain(self, batch: _Batch) -> None:
        limiter, stop = self._session.limiter, self._session.stop
        outage: Backoff | None = None
        contention: Backoff | None = None
        while batch.left:
            if stop.is_set():
                raise Stopped("the run was stopped")
            self._session.confirm_lock()
            before = len(batch.left)
            try:
                if self._shape.prepare:
                    batch.left, settled = self._shape.prepare(batch.left)
                    for outcome in settled:
                        batch.report(outcome)
                    # Reading takes time, in which the lock can be lost.
                    self._session.confirm_lock()
                busy = self._attempt(batch) if batch.left else []
            except Unavailable as error:
                # A request waits out throttling by itself, and that is no part of an outage.
                outage = Backoff(limiter, stop) if outage is None or len(batch.left) < before else outage
                outage.wait(error)
                batch.forget_found()
                continue
            if not busy:
                continue
            # Counted from the first refusal: the attempt itself may have been a long bulk job.
            outage, contention = None, contention or Backoff(limiter, stop)
            try:
                contention.wait(Unavailable(busy[0].error or ""))
                batch.forget_found()
            except Fatal:
                for outcome in busy:
                    batch.report(outcome._replace(status="waiting"))
                return

    def _attempt(self, batch: _Batch) -> list[Outcome]:
        """One call of `send`. Returns the outcomes that ask for another."""
        left = {change.seq for change in batch.left}
        busy: list[Outcome] = []
        writes = self._session.writes()
        unsure = False
        try:
            for outcome in send_shaped(batch.left, self._shape, self._destination):
                writes = self._session.writes()
                if outcome.status == "again":
                    busy.append(outcome)
                    continue
                seqs = [change.seq for change in outcome.changes]
                if not left.issuperset(seqs):
                    outcome = outcome._replace(changes=[change for change in outcome.changes if change.seq in left])
                left.difference_update(seqs)
                if outcome.status in ("succeeded", "awaiting"):
                    self._streak = 0
                batch.report(outcome)
        except Exception as error:
            unsure = self._session.writes() > writes or not isinstance(error, RetlError)
            unsure = unsure or (isinstance(error, Unavailable) and error.maybe_applied)
            raise
        finally:
            batch.left = [change for change in batch.left if change.seq in left] if left else []
            if unsure:
                batch.doubt()
        retried = {change.seq for outcome in busy for change in outcome.changes}
        if silent := [change for change in batch.left if change.seq not in retried]:
            batch.report(Outcome(silent, "rejected", "The reply did not confirm this row.", in_doubt=True))
        batch.left = [change for change in batch.left if change.seq in retried]
        return busy
