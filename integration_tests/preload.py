"""What the fork server does once, so that each dbt and runner process starts warm."""

import gc
import json
import os
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

from dbt.cli.main import dbtRunner
from dbt_common.clients import agate_helper
from dbt_common.clients.jinja import template_cache
from dbt_common.events.base_types import EventLevel
from dbt_common.events.event_manager import EventManager
from dbt_common.tests import enable_test_caching

from dbt_retl_runner.cli import COMMANDS
from integration_tests.processes import QUIET

REPO = Path(__file__).parent.parent
PROFILES = """
warm:
  outputs:
    postgres: {type: postgres, host: 127.0.0.1, port: 1, user: x, password: x, dbname: x, schema: x}
    duckdb: {type: duckdb}
"""
PROPERTIES = "models: [{name: one, columns: [{name: id, data_tests: [unique]}]}]"


def parse_a_project():
    """Fills dbt's caches of parsed and compiled Jinja, which are keyed by the source text. It connects nowhere."""
    enable_test_caching()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        package = folder / "dbt_packages" / "dbt_retl"
        package.mkdir(parents=True)
        for name in ("dbt_project.yml", "macros", "models"):
            (package / name).symlink_to(REPO / name)
        (folder / "dbt_project.yml").write_text("{name: warm, profile: warm}")
        (folder / "profiles.yml").write_text(PROFILES)
        (folder / "models").mkdir()
        (folder / "models" / "one.sql").write_text("select 1 as id")
        (folder / "models" / "one.yml").write_text(PROPERTIES)
        flags = [
            "--project-dir",
            temporary,
            "--profiles-dir",
            temporary,
            "--log-level",
            "none",
            "--log-level-file",
            "none",
        ]
        # The static parser would start threads, which a fork does not inherit.
        for target in ("postgres", "duckdb", "duckdb"):
            manifest = dbtRunner().invoke(["parse", "--no-static-parser", "-t", target, *flags]).result
            for macro in manifest.macros.values() if manifest else ():
                template_cache.get_node_template(macro)


def dump_at_once(value, file, **options):
    """The same text as from `json.dump`, which takes five times as long, and writes dbt's manifest twice in a build."""
    file.write(json.dumps(value, **options))


def fire_if_logged(manager, event, level=None, *args, fire=EventManager.fire_event, **options):
    """dbt builds each debug message even when no log takes it, which is a tenth of a build."""
    if (level or event.level_tag()) != EventLevel.DEBUG or os.environ.get("DBT_LOG_LEVEL_FILE") != "none":
        fire(manager, event, level, *args, **options)


os.environ.update(QUIET)
EventManager.fire_event = fire_if_logged
agate_helper.empty_table = cache(agate_helper.empty_table)
json.dump = dump_at_once
parse_a_project()
for module in (
    "dbt.task.build",
    "dbt.task.run_operation",
    *(f"dbt_retl_runner.commands.{name}" for name in COMMANDS),
    "dbt_retl.check.project",
    "dbt_retl.warehouses.postgres",
    "dbt_retl.warehouses.duckdb",
    *(f"dbt_retl.destinations.builtin.{name}" for name in ("http", "postgres", "hubspot", "salesforce")),
):
    import_module(module)
if emulated := os.environ.get("RETL_WAREHOUSE"):
    import_module(f"dbt_retl.warehouses.{emulated}")
gc.freeze()
