"""Takes the steps in a scratch schema, and drops it however they end."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.redaction import redact
from dbt_retl.warehouses import connect
from dbt_retl_runner.warehouse_check.receiver import receiving
from dbt_retl_runner.warehouse_check.report import Report, Step
from dbt_retl_runner.warehouse_check.samples import FILES, samples_of
from dbt_retl_runner.warehouse_check.scratch import Scratch, new_schema_name
from dbt_retl_runner.warehouse_check.steps import Steps

LOG_NAME = "retl_warehouse_check.log"


def check_warehouse(files: ProjectFiles, announce: Callable[[str], None], on_step: Callable[[Step], None]) -> Report:
    """It raises only if it could not start, and then it has created nothing."""
    profile = files.profile
    kind = profile.warehouse_type
    if kind not in FILES:
        raise ConfigError(f"{profile.where}: there is no check for the type '{kind}', only for: {', '.join(FILES)}.")
    samples, report = samples_of(kind), Report(kind, profile.target, new_schema_name())
    with _stopped_like_ctrl_c(), TemporaryDirectory(prefix="dbt-retl-check-") as folder, receiving() as receiver:
        scratch = Scratch(Path(folder), report.schema, files, is_file=not samples.drop)
        steps = Steps(scratch, receiver, samples.columns, is_file=not samples.drop).all()
        report.steps = [step for step, _ in steps]
        if samples.drop:
            connect(profile).close()
        announce(_what_it_creates(report, is_file=not samples.drop))
        try:
            for step, comparisons in steps:
                try:
                    for comparison in comparisons():
                        step.comparisons.append(comparison)
                    step.is_finished = True
                except RetlError as error:
                    step.error = redact(str(error))
                on_step(step)
                if step.error:
                    break
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            if samples.drop:
                statement = samples.drop.format(schema=scratch.schema, qualified_schema=scratch.qualified_schema)
                _drop(files, statement, report, announce)
        if any(step.status in ("differs", "failed") for step in report.steps):
            report.log = _keep_log(scratch.log, files.target_folder / LOG_NAME)
    return report


def _what_it_creates(report: Report, is_file: bool) -> str:
    place = (
        "a temporary file, which it removes at the end"
        if is_file
        else f"the schema {report.schema}, with a few dozen small tables and views, and drops it at the end"
    )
    return (
        f"Checking {report.warehouse} for the target {report.target}. This creates {place}. "
        "It sends made-up rows to a receiver on this machine, and touches none of your models, state or destinations."
    )


def _drop(files: ProjectFiles, statement: str, report: Report, announce: Callable[[str], None]) -> None:
    try:
        with connect(files.profile) as warehouse:
            warehouse.execute(statement)
    except (RetlError, KeyboardInterrupt) as error:
        cause = str(error) or "interrupted"
        report.left_behind = redact(
            f"The schema {report.schema} may still be there ({cause}). Drop it by hand: {statement}"
        )
        # Said at once, as an unexpected error may be on its way out, and then there is no report.
        announce(report.left_behind)


def _keep_log(log: Path, copy: Path) -> str | None:
    """Some warehouses' errors are only there."""
    with suppress(OSError):
        text = redact(log.read_text(encoding="utf-8", errors="replace"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
        return str(copy)
    return None


@contextmanager
def _stopped_like_ctrl_c() -> Iterator[None]:
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    # What is ignored, as under nohup, stays so.
    caught = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
