"""Runs syncs in the foreground, for `run`, `retry` and `reset --baseline`."""

import gc
from collections.abc import Callable
from dataclasses import asdict

from dbt_retl.api import RunResult
from dbt_retl_runner.output import progress
from dbt_retl_runner.output.printing import say, say_json, warn
from dbt_retl_runner.output.summary import print_summary, result_json
from dbt_retl_runner.signals import cancel_on_signal


def run_in_foreground(run: Callable[..., RunResult], output: str) -> int:
    """`run` takes `on_event` and `cancel`, as `Project.run` does. Returns the exit code."""
    # What is imported stays for good, so no collection need look at it again.
    gc.freeze()
    with cancel_on_signal() as cancel, progress.showing() as show:
        result = run(on_event=show, cancel=cancel)
    if output == "json":
        syncs, follow_ups = list(map(result_json, result.syncs)), list(map(asdict, result.follow_ups))
        say_json({"run_id": result.run_id, "syncs": syncs, "follow_up": follow_ups, "warnings": result.warnings})
    else:
        print_summary(result.syncs)
        if any(each.delivered for each in result.syncs):
            say(f"Run {result.run_id}")
        for follow_up in result.follow_ups:
            say(str(follow_up), err=follow_up.status == "failed")
        warn(result.warnings or ([] if result else ["The selection leaves no sync to run."]))
    return _exit_code(result)


def _exit_code(result: RunResult) -> int:
    if result.ok:
        return 0
    return 2 if all(each.status in ("misconfigured", "disabled") for each in result.syncs) else 1
