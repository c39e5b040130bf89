from dataclasses import asdict

import click

from dbt_retl.api import Project
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options
from dbt_retl_runner.output.printing import say, say_json


@click.command("prune", cls=Command)
@selection_options
@click.option("--days", type=click.IntRange(0), help="Days to keep. By default retl.yml's retention_days, or 30.")
@click.option(
    "--forget",
    multiple=True,
    metavar="NAME",
    help="Instead, remove the state and history of a sync that no longer exists.",
)
@output_option()
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    days: int | None,
    forget: tuple[str, ...],
    output: str,
) -> None:
    """Remove old runs, plans and changelog rows. What a sync has delivered is never forgotten by this."""
    if forget:
        message = "\n".join(map(project.remove_state, dict.fromkeys(forget)))
        if output == "json":
            say_json({"message": message})
        else:
            say(message)
        return
    pruned = project.prune(selected, excluded, days=days).syncs
    if output == "json":
        say_json({"syncs": list(map(asdict, pruned))})
    else:
        say("\n".join(f"{each.sync_name}: removed {each.runs:,} runs and {each.plans:,} plans" for each in pruned))
