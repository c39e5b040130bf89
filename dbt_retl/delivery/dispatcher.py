"""Moves a stream of changes through a destination, with a bounded number of batches in memory."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, Protocol

from dbt_retl.delivery.pacing import Stopped
from dbt_retl.delivery.sender import Sender, with_retries
from dbt_retl.delivery.session import Session
from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.changes import Change, Outcome
from dbt_retl.destinations.contract import Destination, Limits


class OutcomeSink(Protocol):
    def record(self, outcome: Outcome) -> None:
        """Called on any thread."""

    def sending(self, seq: int) -> None:
        """Changes up to this one are about to be sent."""

    def before_commit(self) -> None:
        """Every batch has ended. It raises if what they staged is not to take effect."""

    def tick(self) -> None:
        """Called several times a second, on the thread that reads the changes."""


def limits_of(destination: Destination[Any, Any], changes: int) -> Limits:
    limits = destination.limits_for(changes)
    rows = min(destination.options.batch_size or limits.rows, limits.max_rows or limits.rows)
    return replace(limits, rows=rows)


def _size(change: Change) -> int:
    return len(change.match_json) + len(change.fields_utf8)


def batches(pages: Iterable[Sequence[Change]], limits: Limits) -> Iterator[list[Change]]:
    """Cuts at the limits, and wherever the operation changes."""
    held: list[Change] = []
    for page in pages:
        for op, changes in groupby(page, attrgetter("op")):
            if held and held[0].op != op:
                yield held
                held = []
            held += changes
            start = 0
            while start < len(held):
                count = _fitting(held[start : start + limits.rows], limits.bytes)
                if start + count == len(held) and count < limits.rows:
                    break
                yield held[start : start + count]
                start += count
            held = held[start:]
    if held:
        yield held


def _fitting(changes: list[Change], most: int) -> int:
    characters = sum([len(change.payload) + len(change.match_json) for change in changes])
    # A character is at most four bytes, so most batches need no encoding to be measured.
    if 4 * characters <= most:
        return len(changes)
    return max(1, bisect_right(list(accumulate(map(_size, changes))), most))


class Dispatcher:
    def __init__(
        self, destination: Destination[Any, Any], session: Session, shape: Shape, outcomes: OutcomeSink
    ) -> None:
        self._destination = destination
        self._session = session
        self._outcomes = outcomes
        self._sender = Sender(destination, session, shape)
        self._unfinished = 0
        self._wake_at = 0
        self._progress = threading.Condition()
        self._failure: Exception | None = None

    def run(self, pages: Iterable[Sequence[Change]], total: int) -> None:
        """Returns once all is sent and committed. Else raises, but only after what is in flight has ended."""
        limits = with_retries(self._session, lambda: limits_of(self._destination, total))
        workers = min(self._session.limiter.concurrency, 1 if limits.concurrency == 1 else 256)
        # A full round waits behind the one in flight, unless batches are too large to hold twice.
        depth = workers + (workers if limits.bytes * workers <= 128_000_000 else 1)
        with ThreadPoolExecutor(workers, "retl-send") as pool:
            self._step(pool, self._destination.begin)
            try:
                self._feed(pool, batches(pages, limits), depth, refill_at=(workers + depth) // 2)
            except BaseException:
                self._session.stop.set()
                raise
            finally:
                self._wait_until(0)
            if self._failure is None:
                self._outcomes.before_commit()
            self._step(pool, self._destination.commit)

    def _step(self, pool: ThreadPoolExecutor, action: Callable[[], None]) -> None:
        if self._failure:
            raise self._failure
        step = pool.submit(with_retries, self._session, action)
        self._follow(step)
        self._wait_until(0)
        step.result()

    def _feed(self, pool: ThreadPoolExecutor, source: Iterator[list[Change]], depth: int, refill_at: int) -> None:
        """It queues several batches at a time, as each waking holds up a thread that has just had a reply."""
        deleting = False
        for batch in source:
            if deleting and batch[0].op != "delete":
                # Deletes end first: they may free a unique value that a write needs.
                self._wait_until(0)
            else:
                self._wait_until(refill_at if self._unfinished >= depth else depth)
            deleting = batch[0].op == "delete"
            if self._session.stop.is_set():
                self._failure = self._failure or Stopped("the run was stopped")
                return
            self._outcomes.sending(batch[-1].seq)
            self._follow(pool.submit(self._deliver, batch))

    def _follow(self, work: Future[None]) -> None:
        # Cheaper than `futures.wait`, which locks all that is in flight whenever one has ended.
        with self._progress:
            self._unfinished += 1
        work.add_done_callback(self._finished)

    def _finished(self, _: Future[None]) -> None:
        with self._progress:
            self._unfinished -= 1
            if self._unfinished <= self._wake_at:
                self._progress.notify()

    def _wait_until(self, unfinished: int) -> None:
        """Ticks until no more than so many batches are queued or in flight."""
        self._wake_at, reached = unfinished, False
        try:
            while not reached:
                with self._progress:
                    reached = self._progress.wait_for(lambda: self._unfinished <= unfinished, 0.2)
                self._outcomes.tick()
        except BaseException:
            self._session.stop.set()
            raise

    def _deliver(self, batch: list[Change]) -> None:
        session = self._session
        try:
            with session.limiter.slots:
                if session.stop.is_set():
                    raise Stopped("the run was stopped")
                self._sender.send(batch, self._outcomes.record)
        except Exception as error:
            if self._failure is None or isinstance(self._failure, Stopped):
                self._failure = error
            session.stop.set()
