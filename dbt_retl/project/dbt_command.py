"""The command line that runs dbt in the project, with the runner's profile and target."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from dbt_retl.errors import ConfigError
from dbt_retl.project.files import ProjectFiles


def find_dbt() -> str | None:
    """The dbt beside the runner, or else the one on PATH."""
    return shutil.which("dbt", path=Path(sys.executable).parent) or shutil.which("dbt")


def dbt_command(project: ProjectFiles, arguments: Sequence[str], otherwise: str) -> list[str]:
    """`otherwise` is what the user can do where there is no dbt."""
    program = find_dbt()
    if not program:
        raise ConfigError(f"There is a dbt project here, but no `dbt` to plan with. Put it on PATH, or {otherwise}.")
    return [program, *arguments, "--no-use-colors", *location_flags(project)]


def location_flags(project: ProjectFiles) -> list[str]:
    """Those that point dbt, or another runner, at the same project, profile and target."""
    flags = {
        "--project-dir": project.folder,
        "--profiles-dir": project.profile.path.parent.resolve(),
        "--profile": project.profile_name,
        "--target": project.profile.target,
        "--target-path": project.target_folder,
    }
    return [str(part) for flag, value in flags.items() if value for part in (flag, value)]
