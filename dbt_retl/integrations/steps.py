"""A run as one step of an orchestrator: stopped cleanly, logged, and reported with no secret in it."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field

from dbt_retl.api import ConfigError, RetlError, RunResult, SyncEvent, SyncResult
from dbt_retl.project.manifest import Sync
from dbt_retl.redaction import redact

COUNTS = (
    *("inserted", "updated", "deleted", "unchanged", "not_found", "skipped"),
    *("rejected", "invalid", "parked", "awaiting", "pending"),
)
_COMMONEST = 3
_NOT_IN_A_NAME = re.compile("[^A-Za-z0-9_]")

Log = Callable[[int, str], None]


@dataclass
class StepReport:
    results: list[SyncResult] = field(default_factory=list)
    """In the order that the syncs ended."""
    failure: str | None = None
    worth_retrying: bool = False
    interruption: BaseException | None = None
    """What the orchestrator raised to stop the step. Raise it again once the rest is reported."""

    @property
    def held_plans(self) -> list[str]:
        return [each.plan_id for each in self.results if each.status == "held" and each.plan_id]


def step_name(name: str) -> str:
    """A faulty name must fail its own sync, and not the parsing of all that is defined beside it."""
    return _NOT_IN_A_NAME.sub("-", name)[:100]


def selector(sync: Sync) -> str:
    """Selects this sync alone, even if its name has characters that mean something in a selector."""
    return "sync:" + _NOT_IN_A_NAME.sub("[!a-z0-9_]", sync.name)


def run_step(run: Callable[..., RunResult], cancel: threading.Event, log: Log) -> StepReport:
    """`run` takes `on_event` and `cancel`, as `Project.run` does."""
    report = StepReport()

    def on_event(event: SyncEvent) -> None:
        result = event.result
        if event.kind == "started":
            log(logging.INFO, f"{result.sync_name}: started")
        elif event.kind == "finished":
            report.results.append(result)
            counts = [f"{rows:,} {name}" for name in COUNTS if (rows := getattr(result, name))]
            log(logging.INFO, f"{result.sync_name}: {', '.join([result.status, *counts])}")

    # Orchestrators stop a step by raising on its main thread, at any point. That must not be within a write.
    with _logging_to(log), ThreadPoolExecutor(1, "retl-step") as pool:
        future = pool.submit(run, on_event=on_event, cancel=cancel)
        try:
            while not (future.done() or cancel.is_set()):
                wait([future], 0.2)
        except BaseException as interruption:
            cancel.set()
            report.interruption = interruption
        if cancel.is_set():
            log(logging.WARNING, "Stopping once what is in flight is recorded.")
    # The error itself is never raised here, as orchestrators print the errors behind it too.
    if error := future.exception():
        kind = "" if isinstance(error, RetlError) else f"Unexpected {type(error).__name__}: "
        report.failure, report.worth_retrying = redact(f"{kind}{error}"), not isinstance(error, ConfigError)
        return report
    result = future.result()
    for warning in result.warnings:
        log(logging.WARNING, redact(warning))
    for follow_up in result.follow_ups:
        log(logging.WARNING if follow_up.status == "failed" else logging.INFO, redact(str(follow_up)))
    failed = [each for each in result.syncs if not each.ok]
    causes = [f"{each.sync_name}: {each.status}: {cause_of(each)}" for each in failed]
    report.failure = redact("\n".join([*causes, *map(str, result.failed_actions)])) or None
    report.worth_retrying = any(map(_may_pass, failed))
    return report


def _may_pass(result: SyncResult) -> bool:
    """Whether time alone may mend it. Rows that were rejected would only use up their tries, and be parked."""
    return result.status in ("busy", "interrupted") or (result.status == "failed" and not result.completed)


def cause_of(result: SyncResult) -> str | None:
    rows = [f"{count:,} x {' '.join(error.split())}" for error, count in result.errors.most_common(_COMMONEST)]
    return redact("\n".join(filter(None, [result.error, *rows]))) or None


def metadata_of(result: SyncResult) -> dict[str, str | int | None]:
    """Its status, counts and cause, for the orchestrator to store."""
    named = {name: getattr(result, name) for name in ("status", "run_id", "plan_id", "completed", *COUNTS)}
    return named | {"cause": cause_of(result)}


class _Redacting(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        self._log(record.levelno, redact(self.format(record)))


@contextmanager
def _logging_to(log: Log) -> Iterator[None]:
    """The orchestrator's own handlers do not know the secrets, which a traceback in a debug record can hold."""
    logger, handler = logging.getLogger("dbt_retl"), _Redacting(log)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
