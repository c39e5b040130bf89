"""Calls an endpoint that writes: within its limits, and on to the end of its jobs."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

from dbt_retl.destinations.changes import BatchRefused, Change, Outcome, awaiting, succeeded
from dbt_retl.destinations.kit.client import TooLarge, UnexpectedReply, reading_replies
from dbt_retl.destinations.kit.jobs import Job, JobExpired, Jobs, Receipt, unreadable_job
from dbt_retl.destinations.kit.limits import LimitScope, WriteLog, as_results, current_log, set_positions
from dbt_retl.destinations.kit.resource import Resource
from dbt_retl.destinations.kit.rows import Row
from dbt_retl.errors import RetlError

_BARE_SUCCESS = succeeded()[1:]


def unsettled(rows: Sequence[Row], outcomes: Sequence[Outcome]) -> list[Row]:
    settled = {change.seq for outcome in outcomes for change in outcome.changes}
    return [row for row in rows if row.change.seq not in settled]


class Endpoints:
    def __init__(self, resource: Resource[Any, Any], jobs: Jobs) -> None:
        self._resource = resource
        self._jobs = jobs

    def call(self, name: str, rows: Sequence[Row], step: int | None = None) -> Iterator[Outcome]:
        """`step` is set where the rows have more to do afterwards. It is kept in their receipts."""
        for chunk in self._resource.endpoint_limit(name).chunks(rows):
            todo = [chunk]
            while todo:
                todo += yield from self._request(name, todo.pop(), step)

    def _request(self, name: str, rows: list[Row], step: int | None) -> Generator[Outcome, None, list[list[Row]]]:
        """Returns the rows to send again, the first ones last."""
        resource = self._resource
        method = getattr(resource, name)
        if hasattr(method, "limit"):
            method = partial(method.__wrapped__, resource)
        # Held back until the whole reply has been read, so that one of the wrong shape confirms nothing.
        outcomes: list[Outcome] = []
        job, queued = None, []
        log = WriteLog(resource.context)
        set_positions(rows)
        try:
            with _logging_to(log), reading_replies(), LimitScope(resource.endpoint_limit(name), rows):
                for result in as_results(method(rows)):
                    if isinstance(result, Job):
                        assert job is None, "an endpoint starts one job for each call"
                        job, queued = result, unsettled(rows, outcomes)
                        self._jobs.note(job, queued, final=step is None)
                    else:
                        outcomes.append(result)
        except UnexpectedReply:
            resource.context.wrote()
            raise
        except RetlError as error:
            yield from outcomes
            left = unsettled(rows, outcomes)
            # Rows that were refused or not yet sent stay pending. `BatchRefused` vouches for that itself.
            if job or (not isinstance(error, BatchRefused) and any(row.change.seq in log.seqs for row in left)):
                resource.context.wrote()
            if job:
                raise (unreadable_job(job, error) if isinstance(error, BatchRefused) else error) from None
            if isinstance(error, TooLarge) and len(rows) == 1 and left:
                yield rows[0].invalid(error)
                return []
            if isinstance(error, TooLarge):
                return [half for half in (left[len(left) // 2 :], left[: len(left) // 2]) if half]
            if isinstance(error, BatchRefused) and len(left) < len(rows):
                # The reply named the bad rows, so there is nothing to search for by splitting.
                return [left] if left else []
            raise
        yield from _merge_successes(outcomes)
        if job:
            yield from self._follow(name, job, unsettled(queued, outcomes), step)
        return []

    def _follow(self, name: str, job: Job, rows: list[Row], step: int | None) -> Iterator[Outcome]:
        if not job.wait:
            size = rows[0].request_rows if rows and job.positions else 0
            tried = {row: row.steps_done + 1 if name == "update" else None for row in rows}
            yield from _awaiting((row, Receipt(job.id, False, step, 0, size, tried[row])) for row in rows)
            return
        self._resource.context.wrote()
        try:
            outcomes, error = self._results(job, self._jobs.status(job), rows)
        except JobExpired:
            outcomes = [row.waiting(f"The destination lost the job {job.id}.", in_doubt=True) for row in rows]
            error = None
        unread = set(unsettled(rows, outcomes)) if error else set()
        self._jobs.release([row for row in rows if row not in unread])
        yield from outcomes
        if unread:
            self._resource.context.wrote()
        else:
            self._jobs.forget(job)
        if error:
            raise error

    def collect(self, held: Sequence[tuple[Row, Receipt]]) -> Generator[Outcome, None, list[Row]]:
        """Settles rows that an earlier attempt put in a job. Returns those that are still to be sent."""
        groups: dict[Receipt, list[Row]] = defaultdict(list)
        for row, receipt in held:
            row.position, row.request_rows = receipt.position, receipt.rows
            groups[receipt._replace(position=0)].append(row)
        left = []
        for receipt, rows in groups.items():
            job = Job(receipt.job, receipt.wait)
            try:
                if (status := self._jobs.status(job)) is None:
                    yield from _awaiting((row, receipt) for row in rows)
                    continue
                outcomes, error = self._results(job, status, rows)
            except JobExpired:
                outcomes, error = [], None
            if not error:
                self._jobs.release(rows)
            unfinished = _unfinished_statuses(receipt)
            yield from (outcome for outcome in outcomes if outcome.status not in unfinished)
            if error:
                raise error
            statuses = {change.seq: outcome.status for outcome in outcomes for change in outcome.changes}
            for row in rows:
                if (status := statuses.get(row.change.seq, "again")) in unfinished:
                    row.change = row.change._replace(in_doubt=True, found=None, receipt=None)
                    row.steps_done = 0 if status == "again" else receipt.step or receipt.tried or 0
                    left.append(row)
        return left

    def _results(self, job: Job, status: Any, rows: list[Row]) -> tuple[list[Outcome], RetlError | None]:
        """The outcomes that `results` gave, and what it raised after them."""
        outcomes: list[Outcome] = []
        try:
            with reading_replies():
                for outcome in as_results(self._resource.results(job, status, rows)):
                    outcomes.append(outcome)
        except UnexpectedReply:
            raise
        except RetlError as error:
            unread = isinstance(error, BatchRefused) and unsettled(rows, outcomes)
            return outcomes, unreadable_job(job, error) if unread else error
        return outcomes, None


def _merge_successes(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """Neighbours that say no more than that they succeeded become one, which is far cheaper to record."""
    for is_bare, group in groupby(outcomes, lambda outcome: outcome[1:] == _BARE_SUCCESS):
        if is_bare:
            yield succeeded(*[change for each in group for change in each.changes])
        else:
            yield from group


@contextmanager
def _logging_to(log: WriteLog) -> Iterator[None]:
    token = current_log.set(log)
    try:
        yield
    finally:
        current_log.reset(token)


def _unfinished_statuses(receipt: Receipt) -> tuple[str, ...]:
    """The results after which a row is routed further. Having no result counts as `again`."""
    if receipt.step is not None:
        return ("again", "skipped", "succeeded")
    return ("again",) if receipt.tried is None else ("again", "skipped")


def _awaiting(held: Iterable[tuple[Row, Receipt]]) -> Iterator[Outcome]:
    """Rows share a receipt unless their positions count."""
    groups: dict[Receipt, list[Change]] = defaultdict(list)
    for row, receipt in held:
        groups[receipt._replace(position=row.position) if receipt.rows else receipt].append(row.change)
    for receipt, changes in groups.items():
        yield awaiting(*changes, receipt=receipt.text())
