from typing import Any

import click

from dbt_retl.api import PlanResult, Project
from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.audit import Audit
from dbt_retl.store.store import Store
from dbt_retl.sync.status import Overview
from dbt_retl.warehouses import connect
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options
from dbt_retl_runner.output.comparison import clipped, difference_lines
from dbt_retl_runner.output.estimate import changed_fields, requests_for
from dbt_retl_runner.output.markdown import NONE_BUILT, SyncEntry, comment
from dbt_retl_runner.output.printing import counts, headline, indented, say, say_json
from dbt_retl_runner.output.summary import comparison_json, print_comparison


def _describe(view: Overview) -> dict[str, Any]:
    return {
        "sync_name": view.sync.name,
        "plan_id": view.plan and view.plan.plan_id,
        "state": view.state,
        "reason": view.reason,
        "pending": view.pending,
        "schema_changes": view.plan and view.plan.schema_changes,
        "samples": view.samples,
        "comparison": comparison_json(view.comparison),
    }


def _print(view: Overview, with_id: bool) -> None:
    plan = f" (plan {view.plan.plan_id})" if view.plan and with_id else ""
    rest = f", {counts(view.pending)}{plan}" if view.pending else ""
    headline(view.sync.name, view.state, rest)
    for note in filter(None, [view.reason, view.plan.schema_changes if view.plan else None]):
        indented(note)
    if view.comparison:
        print_comparison(view.comparison)
    for row in () if view.comparison and view.comparison.samples else view.samples:
        change = row["error"] or ", ".join(difference_lines(row)) or "(sent again unchanged)"
        indented(clipped(f"{row['op']} {row['primary_key']}  {change}", 600))


def _markdown(files: ProjectFiles, result: PlanResult, against: str | None) -> str:
    with connect(files.profile) as warehouse:
        audit = Audit(Store(warehouse, files.manifest.home), files.manifest)
        entries = [
            SyncEntry(view, requests_for(files, audit, view), *changed_fields(audit, view), view.samples)
            for view in result.syncs
        ]
    return comment(against or files.profile.target, entries, result.warnings)


@click.command("plan", cls=Command)
@selection_options
@click.option("--samples", type=click.IntRange(0, 1000), help="Rows to show of each operation: 3, or none in Markdown.")
@click.option("--live", is_flag=True, help="Also compare with the records at the destination.")
@click.option("--against", metavar="TARGET", help="Show what that target would send of the models just built here.")
@output_option("markdown")
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    samples: int | None,
    live: bool,
    against: str | None,
    output: str,
) -> None:
    """Show what a run would send now. It writes nothing, and calls a destination only with --live."""
    if samples is None:
        # A pull request has more readers than the warehouse.
        samples = 0 if output == "markdown" else 3
    result = project.plan(selected, excluded, samples=samples, live=live, against=against)
    if output == "markdown":
        say(_markdown(project.files(), result, against))
    elif output == "json":
        say_json({"syncs": list(map(_describe, result.syncs)), "warnings": result.warnings})
    else:
        for view in result.syncs:
            _print(view, with_id=not against)
        if not result.syncs:
            say(NONE_BUILT)
        for warning in result.warnings:
            say(f"Warning: {warning}", err=True)
    raise SystemExit(0 if result.ok else 1)
