from dataclasses import asdict

import click

from dbt_retl.api import Project, RecordHistory
from dbt_retl.sync.health import Health, most_urgent_first
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options
from dbt_retl_runner.output.printing import indented, say, say_json, table, warn
from dbt_retl_runner.output.record_history import print_history
from dbt_retl_runner.output.summary import run_json


def _as_json(health: Health) -> dict[str, object]:
    view = health.view
    return {
        "sync_name": view.sync.name,
        "state": view.state,
        "reason": view.reason,
        "plan_id": view.plan and view.plan.plan_id,
        "pending": view.pending,
        "schema_changes": view.plan and view.plan.schema_changes,
        "last_run": view.last_run and run_json(view.last_run),
        "problems": [
            {"kind": each.kind, "cause": each.cause, "errors": each.errors, "steps": [s._asdict() for s in each.steps]}
            for each in health.problems
        ],
    }


def _print(found: list[Health]) -> None:
    rows = []
    for view in (health.view for health in found):
        run = view.last_run
        ran = [run.status, run.started_at, run.delivered, run.failed, run.parked] if run else [None] * 5
        rows.append([view.sync.name, view.state, sum(view.pending.values()) if view.pending else None, *ran])
    table(["sync", "state", "pending", "last run", "at", "delivered", "failed", "parked"], rows)
    for view in (health.view for health in found):
        for note in filter(None, [view.state == "disabled" and view.reason, view.plan and view.plan.schema_changes]):
            say(f"{view.sync.name}: {note}")
    for problem in most_urgent_first(found):
        say(f"\n{problem.cause}")
        for line in [*problem.errors, *map(str, problem.steps)]:
            indented(line)


def _print_histories(histories: list[RecordHistory], output: str) -> None:
    known = [each for each in histories if each.is_known]
    if output == "json":
        say_json({"syncs": list(map(asdict, histories))})
    else:
        for each in known:
            if each is not known[0]:
                say()
            print_history(each)
    if not known:
        names = ", ".join(each.sync_name for each in histories)
        key = histories[0].key if histories else ""
        say(
            f"No record, pending change or history of {names} has the primary key or match value {key}. "
            "Give the whole value, and a composite key as a JSON array such as '[7,\"eu\"]'.",
            err=True,
        )
        raise SystemExit(1)


@click.command("status", cls=Command)
@click.option("--key", help="Show the record with this primary key or match value. A composite key is a JSON array.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, help="With --key, the attempts to show.")
@selection_options
@output_option()
@project_options
def command(
    project: Project,
    key: str | None,
    limit: int,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    output: str,
) -> None:
    """Show each sync's last run, what is pending and what needs attention, or with --key one record's history."""
    if key is not None:
        _print_histories(project.history(key, selected, excluded, limit=limit).syncs, output)
        return
    result = project.status(selected, excluded)
    if output == "json":
        say_json({"syncs": list(map(_as_json, result.syncs)), "warnings": result.warnings})
    else:
        _print(result.syncs)
        warn(result.warnings)
