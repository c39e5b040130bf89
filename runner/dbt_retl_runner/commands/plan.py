from typing import Any

import click

from dbt_retl.api import Project
from dbt_retl.sync.problems import MOST_SAMPLES
from dbt_retl.sync.status import Overview
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options
from dbt_retl_runner.output.comparison import clipped, difference_lines
from dbt_retl_runner.output.markdown import NONE_BUILT, comment
from dbt_retl_runner.output.printing import counts, headline, indented, say, say_json, warn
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


@click.command("plan", cls=Command)
@selection_options
@click.option(
    "--samples", type=click.IntRange(0, MOST_SAMPLES), help="Rows to show of each operation: 3, or none in Markdown."
)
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
        say(comment(project.files(), result, against))
    elif output == "json":
        say_json({"syncs": list(map(_describe, result.syncs)), "warnings": result.warnings})
    else:
        for view in result.syncs:
            _print(view, with_id=not against)
        if not result.syncs:
            say(NONE_BUILT)
        warn(result.warnings)
    raise SystemExit(0 if result.ok else 1)
