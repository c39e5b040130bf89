from collections.abc import Sequence

import click

from dbt_retl.api import Project
from dbt_retl.api.history import parsed
from dbt_retl.sync.undo import UndoResult
from dbt_retl_runner.commands.completion import sync_names
from dbt_retl_runner.commands.options import Command, confirm, output_option, project_options, yes_option
from dbt_retl_runner.output.comparison import clipped, difference_lines
from dbt_retl_runner.output.printing import headline, indented, say_json
from dbt_retl_runner.output.summary import print_summary, result_json
from dbt_retl_runner.signals import cancel_on_signal

_STEPS = {
    "restore": "to get their earlier values back, in each field that no one has edited since",
    "recreate": "to be made again, with a new ID and only their mapped fields",
    "delete": "that the run created, to be deleted",
    "created": "that the run created stay. --delete-created deletes them",
    "superseded": "stay, as a later run has renamed, deleted or put them back",
    "unknown": "cannot be put back, as nothing was read before they were written",
}


def _print_plan(results: Sequence[UndoResult]) -> None:
    for result in results:
        headline(result.sync_name, result.status if result.error else "pending" if result.has_work else "in sync")
        indented(result.error or ("" if result.has_work else "There is nothing to put back."))
        for step in filter(result.steps.get, _STEPS):
            indented(f"{result.steps[step]:,} records {_STEPS[step]}.")
        for row in map(parsed, result.samples):
            change = ", ".join(difference_lines(row | {"op": row["op"].replace("restore", "update")}))
            indented(clipped(f"{row['op']} {row['primary_key']}  {change}", 300))


def _print_outcome(result: UndoResult) -> None:
    print_summary([result])
    if result.edited:
        indented(f"{result.edited:,} records were left in whole or in part, as they have been edited since.")
    if result.hashed:
        indented(f"{result.hashed:,} records keep a value whose original was only stored hashed.")
    if result.claimed:
        indented("The sync is now held. Mend the model, build, and approve its next plan.")
    if not (result.completed or result.status == "busy") and result.claimed:
        indented("Run the same undo again to finish it.")


@click.command("undo", cls=Command)
@click.argument("run_id")
@click.option("-s", "--select", "selected", multiple=True, shell_complete=sync_names, help="Only these of its syncs.")
@click.option("--delete-created", is_flag=True, help="Also delete the records that the run created.")
@yes_option
@output_option()
@project_options
def command(
    project: Project, run_id: str, selected: tuple[str, ...], delete_created: bool, yes: bool, output: str
) -> None:
    """Put back what a run overwrote, blanked, renamed or deleted. It shows its plan and asks first."""
    result = project.undo(run_id, selected, delete_created=delete_created, dry_run=True)
    if output == "text":
        _print_plan(result.syncs)
    names = [f"sync:{each.sync_name}" for each in result.syncs if each.has_work]
    try:
        if names:
            if not yes:
                confirm("Undo it?", output)
            others = [each for each in result.syncs if not each.has_work]
            with cancel_on_signal() as cancel:
                result = project.undo(run_id, names, delete_created=delete_created, cancel=cancel)
            for each in result.syncs if output == "text" else ():
                _print_outcome(each)
            result.syncs += others
    finally:
        if output == "json":
            more = ("steps", "edited", "hashed")
            say_json({"syncs": [result_json(each) | {n: getattr(each, n) for n in more} for each in result.syncs]})
    raise SystemExit(0 if result.ok else 1)
