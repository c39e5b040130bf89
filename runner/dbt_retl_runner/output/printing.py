"""Plain-text output. Everything passes through here, so that no secret or control character is printed."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import click
import simplejson

from dbt_retl.redaction import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNLIMITED = 1_000_000
_COLOURS = {"succeeded": "green", "in sync": "green", "pending": "cyan", "dry_run": "cyan", "disabled": None}


def clean(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", redact(text))


def say(text: str = "", *, err: bool = False) -> None:
    click.echo(clean(text), err=err)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}", err=True)


def headline(name: str, status: str, rest: str = "") -> None:
    colour = _COLOURS.get(status, "yellow" if status in ("held", "skipped", "busy") else "red")
    click.echo(
        f"{click.style(clean(name), bold=True)}: {click.style(status.replace('_', ' '), fg=colour)}{clean(rest)}"
    )


def indented(text: str) -> None:
    say("\n".join(f"  {line}" for line in text.splitlines()))


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def say_json(value: Any) -> None:
    click.echo(simplejson.dumps(value, indent=2, default=_plain))


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], indent: str = "") -> None:
    """Never wrapped or cut, so that each row can be found with grep and copied whole."""
    # Imported here, as a run with nothing to send prints no table.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for place, name in enumerate(header):
        numeric = any(isinstance(row[place], int | Decimal) for row in rows)
        grid.add_column(Text(clean(name)), justify="right" if numeric else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(clean(_cell(value))) for value in row))
    # With both sizes given, rich takes neither from the terminal.
    console = Console(width=_UNLIMITED, height=_UNLIMITED)
    for line in console.render_lines(grid, console.options.update(height=None), pad=False):
        say(indent + "".join(segment.text for segment in line).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%S %Z")
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def counts(pending: dict[str, int]) -> str:
    return ", ".join(f"{rows:,} {name.removesuffix('s') if rows == 1 else name}" for name, rows in pending.items())
