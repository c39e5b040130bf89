from functools import partial

import click

from dbt_retl.api import Project
from dbt_retl_runner.commands.foreground import run_in_foreground
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options, threads_option


@click.command("retry", cls=Command)
@selection_options
@threads_option
@output_option()
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    threads: int,
    output: str,
) -> None:
    """Run, and send parked rows too, with their newest values. Each gets three more tries."""
    run = partial(project.run, selected, excluded, threads=threads, triggered_by="retry", retry_parked=True)
    raise SystemExit(run_in_foreground(run, output))
