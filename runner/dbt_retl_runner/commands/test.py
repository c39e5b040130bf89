from dataclasses import asdict
from typing import Any

import click

from dbt_retl import exact_json
from dbt_retl.api import Project
from dbt_retl.api.row_test import RowTestResult
from dbt_retl_runner.commands.options import output_option, project_options
from dbt_retl_runner.output.printing import headline, indented, say, say_json, table, warn
from dbt_retl_runner.signals import cancel_on_signal

_EFFECTS = {
    "created": "It created a record.",
    "updated": "It updated an existing record.",
    "deleted": "It deleted the record.",
    "cleared": "It cleared the record's fields.",
    "nothing": "No record matches, so nothing changed.",
    "unknown": "The destination took the row, and gave no way to tell whether it updated or created a record.",
}
_ALREADY_RIGHT = "It found an existing record that was already right, so it wrote nothing."


def _shown(fields: dict[str, Any], name: str) -> str | None:
    if name not in fields:
        return None
    value = fields[name]
    return (exact_json.dumps(value) if isinstance(value, str | bool | dict | list | None) else str(value))[:60]


def _print(result: RowTestResult) -> None:
    again = ", which was already delivered" if result.repeat else ""
    headline(result.sync_name, result.status, f", {result.op} of the row {result.primary_key}{again}")
    for exchange in result.requests:
        say()
        indented(f"{exchange['method']} {exchange['url']}\n{exchange['request']}")
        indented(f"HTTP {exchange['status']}\n{exchange['reply']}")
    before, after = result.read_first or [], result.read_back or []
    columns = [*(each["fields"] for each in before), result.match | result.fields, *(each["fields"] for each in after)]
    names = dict.fromkeys(name for column in columns for name in column)
    say()
    table(
        [
            "field",
            *(f"before ({each['id']})" for each in before),
            "in the row",
            *(f"read back ({each['id']})" for each in after),
        ],
        [[name, *(_shown(column, name) for column in columns)] for name in names],
        "  ",
    )
    say()
    indented(_ALREADY_RIGHT if result.unchanged else _EFFECTS.get(result.effect or "") or result.error or "")
    warn(result.warnings)


@click.command("test")
@click.argument("name", metavar="SYNC")
@click.option("--key", help="The row's primary key, as a JSON array if it is composite. By default a sample.")
@output_option()
@project_options
def command(project: Project, name: str, key: str | None, output: str) -> None:
    """Send one row, show the request and the reply, and read the record back.

    The row is really sent. A pending one counts as delivered afterwards. A delete needs --key.
    """
    with cancel_on_signal() as cancel:
        result = project.test(name, key, cancel=cancel)
    if output == "json":
        say_json(asdict(result))
    elif result.run_id is None:
        headline(result.sync_name, result.status)
        indented(result.error or "")
    else:
        _print(result)
    raise SystemExit(0 if result.ok else 2 if result.status == "misconfigured" else 1)
