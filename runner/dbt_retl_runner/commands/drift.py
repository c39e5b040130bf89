from typing import Any

import click

from dbt_retl.api import Project
from dbt_retl.sync.drift import DriftResult
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options
from dbt_retl_runner.output.comparison import clipped
from dbt_retl_runner.output.printing import headline, indented, say_json, table
from dbt_retl_runner.output.summary import print_summary, result_json
from dbt_retl_runner.signals import cancel_on_signal

_COLUMNS = ("primary_key", "field", "expected", "found")


def _describe(result: DriftResult) -> dict[str, Any]:
    samples = [{name: getattr(each, name) for name in _COLUMNS} for each in result.samples]
    found = {name: getattr(result, name) for name in ("checked", "edited", "missing", "fields")}
    return result_json(result) | found | {"samples": samples}


def _print(result: DriftResult) -> None:
    if not (result.edited or result.missing):
        if result.status == "succeeded":
            headline(result.sync_name, "in sync", f", {result.checked:,} records read")
        else:
            headline(result.sync_name, result.status)
        indented(result.error or "")
        return
    counts = f", {result.edited:,} edited and {result.missing:,} missing of {result.checked:,} records read"
    headline(result.sync_name, "drifted", counts)
    indented(", ".join(f"{name} in {rows:,}" for name, rows in result.fields.most_common(20)))
    rows = [
        [each.primary_key, each.field, clipped(each.expected or "", 60), clipped(each.found or "(no record)", 60)]
        for each in result.samples
    ]
    table(_COLUMNS, rows, "  ")
    if result.status == "drifted":
        indented("The model retl_drift has them all. --repair sends these records again.")
    else:
        print_summary([result])
        if result.skipped:
            indented(f"{result.skipped:,} records are still missing, as this sync creates none.")


@click.command("drift", cls=Command)
@selection_options
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Read only so many records, drawn at random.")
@click.option("--repair", is_flag=True, help="Send the edited and missing records again.")
@output_option()
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    sample: int | None,
    repair: bool,
    output: str,
) -> None:
    """Read the records back, and list those that were edited or are missing. It exits with 1 if any are left so."""
    with cancel_on_signal() as cancel:
        result = project.drift(selected, excluded, sample=sample, repair=repair, cancel=cancel)
    if output == "json":
        say_json({"syncs": list(map(_describe, result.syncs))})
    else:
        for each in result.syncs:
            _print(each)
    raise SystemExit(0 if result.ok else 1)
