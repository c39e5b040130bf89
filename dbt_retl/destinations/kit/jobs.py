"""Writes whose results come later: waiting for them, and finding them again in a later run."""

import hashlib
import json
from base64 import urlsafe_b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dbt_retl.destinations.changes import BatchRefused, Change, Fatal
from dbt_retl.destinations.contract import Context
from dbt_retl.destinations.kit.client import reading_replies
from dbt_retl.destinations.kit.rows import Row
from dbt_retl.errors import RetlError

LONGEST_JOB = 4 * 3600
_LONGEST_PAUSE = 60
_MEMO = "job:"
_DIGEST = 10


@dataclass(frozen=True)
class Job:
    """What an endpoint gives in place of outcomes, when the destination has only queued the rows."""

    id: str
    wait: bool = True
    """False where results take hours. The rows then end `awaiting`, and a later run collects them."""
    pause: float = 1
    """Seconds before the first poll. Each later pause is twice as long, up to a minute."""
    positions: bool = False
    """With `wait=False`: the results name rows by position, so each row's receipt has to keep its own."""


class JobExpired(Exception):
    """For `poll` to raise when the destination no longer knows the job. Its rows are sent again."""


class Receipt(NamedTuple):
    """Where a row's result is to be had. As text it is stored, so its form must stay readable."""

    job: str
    wait: bool
    step: int | None = None
    """Set if the job only dealt with former match values: how many of them are done once it succeeds."""
    position: int = 0
    rows: int = 0
    tried: int | None = 0
    """If the job finds no record: how many match values have been tried by then. None if nothing is left to try."""

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def _digest(change: Change) -> str:
    return urlsafe_b64encode(hashlib.sha256(change.change_id.encode()).digest()).decode()[:_DIGEST]


class Jobs:
    """A job is noted in the memo, with a digest of each of its changes, until its results are handed on."""

    def __init__(self, context: Context, poll: Callable[[Job], Any]) -> None:
        self._context = context
        self._poll = poll
        self._noted: dict[str, Receipt] = {}
        self._statuses: dict[str, Any] = {}

    def resume(self) -> None:
        """Lets the jobs of a run that was cut off end, lest they overwrite newer values or race a search."""
        for name in self._notes():
            wait, size, digests = json.loads(self._context.memo[name])
            job = Job(name.removeprefix(_MEMO), wait)
            self._index(job, size, digests)
            if wait:
                try:
                    self.status(job)
                except JobExpired:
                    self.forget(job)

    def note(self, job: Job, rows: Sequence[Row], *, final: bool) -> None:
        """The rows of a job that is not their `final` one are routed anew after a crash."""
        size = rows[0].request_rows if rows else 0
        slots = ["." * _DIGEST] * size if final else []
        for row in rows if final else ():
            slots[row.position] = _digest(row.change)
        self._context.memo[_MEMO + job.id] = json.dumps([job.wait, size, "".join(slots)])
        if job.wait:
            self._index(job, size, "".join(slots))

    def receipt(self, change: Change) -> Receipt | None:
        """Of the job that holds this very change, if one does."""
        noted = self._noted.get(_digest(change)) if change.in_doubt and self._noted else None
        return noted or (Receipt(*json.loads(change.receipt)) if change.receipt else None)

    def status(self, job: Job) -> Any:
        """What `poll` gave once the job had ended. None only for a job that is not waited for."""
        if job.id not in self._statuses:
            self._statuses[job.id] = self.wait(job) if job.wait else self._poll_once(job)
        return self._statuses[job.id]

    def wait(self, job: Job) -> Any:
        waited, pause = 0.0, job.pause
        while waited < LONGEST_JOB:
            self._context.sleep(pause)
            if (status := self._poll_once(job)) is not None:
                return status
            waited += pause
            # Each look costs a request.
            pause = min(max(2 * pause, 1), _LONGEST_PAUSE)
        raise Fatal(
            f"The job {job.id} has not ended after {LONGEST_JOB // 3600} hours. "
            "Run again to wait for it, or cancel it at the destination."
        )

    def release(self, rows: Sequence[Row]) -> None:
        """These have had their result, so that sending one again is a new attempt."""
        for row in rows if self._noted else ():
            self._noted.pop(_digest(row.change), None)

    def forget(self, job: Job) -> None:
        self._statuses.pop(job.id, None)
        self._context.memo.pop(_MEMO + job.id, None)

    def forget_all(self) -> None:
        self._noted.clear()
        for name in self._notes():
            del self._context.memo[name]

    def _notes(self) -> list[str]:
        return [name for name in self._context.memo if name.startswith(_MEMO)]

    def _index(self, job: Job, size: int, digests: str) -> None:
        for position, start in enumerate(range(0, len(digests), _DIGEST)):
            self._noted[digests[start : start + _DIGEST]] = Receipt(job.id, job.wait, None, position, size)

    def _poll_once(self, job: Job) -> Any:
        try:
            with reading_replies():
                return self._poll(job)
        except BatchRefused as refusal:
            raise unreadable_job(job, refusal) from None


def unreadable_job(job: Job, refusal: RetlError) -> Fatal:
    """No row is to blame, and splitting the batch would send the rows a second time."""
    return Fatal(f"The results of the job {job.id} could not be read: {refusal}. Run again to collect them.")
