import json
import re

import click

from dbt_retl.api import Project
from dbt_retl.destinations import BUILT_IN
from dbt_retl.errors import ConfigError
from dbt_retl.project.config import config_path
from dbt_retl.project.files import ProjectFiles
from dbt_retl_runner.commands.options import project_options
from dbt_retl_runner.output.printing import say

_FILE = """\
# Where dbt-retl sends rows. What it sends is declared on each model, under `config: meta: retl:`.
# Keep secrets in environment variables: env_var() works as in profiles.yml.
destinations:
  # Blocks refer to a destination by this name.
  api:
    # One of: {types}.
    type: http
    # A destination exists only for the dbt targets listed here, so a development build cannot reach
    # production. Give each target its own address and credentials.
    targets:
      {target}:
        # Changes are posted as a JSON array to this address plus the block's `object`.
        base_url: "{{{{ env_var('API_URL') }}}}"
        # auth: {{type: bearer, token: "{{{{ env_var('API_TOKEN') }}}}"}}
        # rate_limit: 10/s
"""
_PACKAGE = """\
Add the package to packages.yml, and run `dbt deps`:

packages:
  - git: "<this repository's URL>"
    revision: "<a tag or commit>"
"""
_BLOCK = """\
Add a block to a model's properties, with your own model and columns:

models:
  - name: contacts
    config:
      meta:
        retl:
          destination: api
          object: contacts
          primary_key: id
          match: email
          fields: [plan]
"""
_RUN = """\
Set the variables that retl.yml names, then build, check and send:

dbt build
dbt-retl check
dbt-retl run"""


def _as_key(target: str) -> str:
    return target if re.fullmatch(r"[A-Za-z]\w*", target) and target.lower() != "null" else json.dumps(target)


def _write(project: ProjectFiles) -> None:
    path, target = config_path(project.folder), project.target or project.profile.target
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_FILE.format(types=", ".join(BUILT_IN), target=_as_key(target)))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    say(f"Wrote {path} for the target {target}.")


@click.command("init")
@project_options
def command(project: Project) -> None:
    """Write a first retl.yml for the profile's target, and print the next steps. It overwrites nothing."""
    files = project.files()
    if (path := config_path(files.folder)).exists():
        say(f"{path} exists, and was left as it is.")
    else:
        _write(files)
    for number, step in enumerate((_PACKAGE, _BLOCK, _RUN), 1):
        say(f"\n{number}. {step.rstrip()}")
