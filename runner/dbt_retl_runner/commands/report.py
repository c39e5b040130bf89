from pathlib import Path

import click

from dbt_retl.api import Project
from dbt_retl.api.selection import chosen
from dbt_retl.errors import ConfigError
from dbt_retl_runner.commands.options import Command, project_options, selection_options
from dbt_retl_runner.output.printing import say
from dbt_retl_runner.report.page import build_page


@click.command("report", cls=Command)
@selection_options
@click.option("--file", type=click.Path(dir_okay=False, path_type=Path), help="By default target/retl_report.html.")
@click.option("--rows", type=click.IntRange(1, 1000), default=20, help="Rows to include of each sync and operation.")
@click.option("--no-values", is_flag=True, help="Leave out row values, keys, match values and error texts.")
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    file: Path | None,
    rows: int,
    no_values: bool,
) -> None:
    """Write one self-contained HTML file from the audit. It calls no destination."""
    files = project.files()
    page = build_page(files, chosen(files, selected, excluded), 0 if no_values else rows)
    path = file or files.target_folder / "retl_report.html"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Choose another place with --file.") from None
    note = "" if no_values else " It holds row values: use --no-values for a copy to share."
    say(f"Wrote {path} ({len(page) / 1000:,.0f} kB).{note}")
