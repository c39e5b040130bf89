from dataclasses import asdict
from functools import partial

import click

from dbt_retl.api import Project
from dbt_retl_runner.commands.foreground import run_in_foreground
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options
from dbt_retl_runner.output.printing import say, say_json


@click.command("reset", cls=Command)
@selection_options
@click.option("--resend", is_flag=True, help="Send every row again. Pending deletes are kept.")
@click.option("--baseline", is_flag=True, help="Take the newest plan as delivered, and send nothing.")
@click.option("--accept", is_flag=True, help="Accept a changed key, match, object or account.")
@click.option("--keep-state", is_flag=True, help="With --accept: the new address holds the same records.")
@click.option("--accept-columns", is_flag=True, help="Accept the columns that `fields: all` gained or lost.")
@click.option("--renamed-from", metavar="OLD_NAME", help="Adopt the state of a sync's former name.")
@click.option("--moved-from", metavar="SCHEMA", help="Bring the state from the schema that the package used before.")
@output_option()
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    resend: bool,
    baseline: bool,
    accept: bool,
    keep_state: bool,
    accept_columns: bool,
    renamed_from: str | None,
    moved_from: str | None,
    output: str,
) -> None:
    """Change what dbt-retl believes a destination holds. It sends nothing itself."""
    ways = [resend, baseline, accept, accept_columns, renamed_from, moved_from]
    if sum(map(bool, ways)) != 1 or (keep_state and not accept):
        raise click.UsageError(
            "Give one of --resend, --baseline, --accept, --accept-columns, --renamed-from or --moved-from."
        )
    if not selected:
        raise click.UsageError("Name the syncs to reset, or pass -s '*' for all.")
    if baseline:
        run = partial(project.run, selected, excluded, baseline=True, triggered_by="reset --baseline")
        raise SystemExit(run_in_foreground(run, output))
    result = project.reset(
        selected,
        excluded,
        resend=resend,
        accept=accept,
        keep_state=keep_state,
        accept_columns=accept_columns,
        renamed_from=renamed_from,
        moved_from=moved_from,
    )
    if output == "json":
        say_json({"syncs": list(map(asdict, result.syncs))})
    else:
        say("\n".join(f"{each.sync_name}: {each.message}" for each in result.syncs))
    raise SystemExit(0 if result.ok else 1)
