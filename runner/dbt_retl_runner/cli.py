"""The `dbt-retl` command."""

import gc
import sys
from importlib import import_module
from typing import Any

import click

from dbt_retl.errors import RetlError
from dbt_retl.redaction import redact

# The summaries stand here so that --help imports nothing.
COMMANDS = {
    "run": "Send what is pending.",
    "plan": "Show what a run would send.",
    "status": "Show how runs went, or one record's history.",
    "ls": "List the syncs.",
    "check": "Validate blocks, columns, keys and destination fields.",
    "test": "Send one row and read it back.",
    "suggest": "Propose a mapping from a destination's fields.",
    "undo": "Put back what a run overwrote or deleted.",
    "drift": "Find records that were edited at the destination.",
    "forget": "Remove one person from the package's tables.",
    "retry": "Run, sending parked rows too.",
    "reset": "Resend, take a baseline, or accept a change.",
    "prune": "Trim the audit.",
    "serve": "Run syncs on their triggers.",
    "report": "Write an HTML report from the audit.",
    "exposures": "Write dbt exposures for the destinations.",
    "schema": "Print the JSON Schema of retl.yml or of the block.",
    "init": "Write a first retl.yml.",
    "demo": "Try it all on DuckDB, with no account.",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"dbt_retl_runner.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RetlError as error:
            message = redact(str(error))
            if ctx.meta.get("output") == "json":
                import json

                click.echo(json.dumps({"error": message}))
            click.echo(f"Error: {message}", err=True)
            ctx.exit(2)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="dbt-retl", prog_name="dbt-retl")
def cli() -> None:
    """Reverse ETL inside dbt: `dbt build` plans, `dbt-retl run` delivers.

    Exit codes: 0 all is delivered, 1 a row or sync failed or is held, 2 nothing could start.
    """


def main() -> None:
    # Imports make many objects, and a run makes millions of rows. The default settings would collect far too often.
    gc.set_threshold(50_000, 2, 2)
    # httpx imports its own command line wherever click and rich are installed. With this it does without.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    cli(prog_name="dbt-retl")
