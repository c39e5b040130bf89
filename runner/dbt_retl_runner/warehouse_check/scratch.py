"""The throw-away dbt project, whose models and state all go to one new schema."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dbt_retl.errors import RetlError
from dbt_retl.project.dbt_command import location_flags
from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.rows import Plan
from dbt_retl.store.store import Store
from dbt_retl.warehouses import connect
from dbt_retl_runner.bundled import install_package
from dbt_retl_runner.warehouse_check.processes import RUNNER, Child, dbt_program, environment, started

_TAIL_LINES = 12


def new_schema_name() -> str:
    return f"dbt_retl_check_{secrets.token_hex(6)}"


@dataclass(frozen=True)
class RunOutcome:
    """How one sync fared in `dbt-retl run`."""

    status: str
    """As in `retl_runs`, or `not started`."""
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.status}: {self.error}" if self.error else self.status


@dataclass(frozen=True)
class DbtOutcome:
    output: str
    """The end of what dbt printed."""
    errors: dict[str, str] = field(default_factory=dict)
    """By the name of each model, test or hook that failed."""


class Scratch:
    def __init__(self, folder: Path, schema: str, theirs: ProjectFiles, is_file: bool) -> None:
        """It touches no warehouse. With `is_file` it has a profile of its own, and else uses theirs as it stands."""
        self.folder, self.schema = folder, schema
        self.qualified_schema = schema
        """As SQL names it, once dbt has said in which database it is."""
        profile, name = theirs.profile, theirs.chosen_profile
        self._target = profile.target
        profiles_dir = folder if is_file else profile.path.parent.resolve()
        if is_file:
            output = {"type": profile.warehouse_type, "path": str(folder / "scratch.duckdb")}
            self._write("profiles.yml", {name: {"target": profile.target, "outputs": {profile.target: output}}})
        self._files = ProjectFiles(folder, profiles_dir, name, profile.target, folder / "target")
        self._flags = location_flags(self.files())
        self._dbt, self._env = dbt_program(), environment(profiles_dir / "profiles.yml")
        self.log = folder / "logs" / "dbt.log"

        settings = {"name": "retl_check", "profile": name, "models": {"retl_check": {"+materialized": "table"}}}
        self._write("dbt_project.yml", settings | {"quoting": theirs.setting("quoting") or {}})
        macro = "{% macro generate_schema_name(custom_schema_name, node) %}" + schema + "{% endmacro %}"
        self._write("macros/generate_schema_name.sql", macro)
        install_package(folder)

    def _write(self, name: str, content: str | dict[str, Any]) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding="utf-8"
        )

    def send_to(self, url: str) -> None:
        # One request at a time, and patience with the one that is held.
        settings = {"base_url": url, "concurrency": 1, "timeout": 3600, "retry_for": 0}
        self._write("retl.yml", {"destinations": {"receiver": {"type": "http", "targets": {self._target: settings}}}})

    def write_model(self, name: str, sql: str, block: dict[str, Any], tests: Sequence[str] = ()) -> None:
        """The sync has the model's name, and so has its object. The `tests` are of the column `id`."""
        retl = {"destination": "receiver", "object": name, "primary_key": "id"} | block
        columns = [{"name": "id", "data_tests": list(tests)}]
        self._write(f"models/{name}.sql", sql)
        self._write(
            f"models/{name}.yml", {"models": [{"name": name, "config": {"meta": {"retl": retl}}, "columns": columns}]}
        )

    def files(self) -> ProjectFiles:
        """As they are now."""
        return replace(self._files)

    def dbt(self, *args: str) -> DbtOutcome:
        results = self.folder / "target" / "run_results.json"
        results.unlink(missing_ok=True)
        command = [self._dbt, *args, *self._flags, "--log-path", str(self.log.parent), "--no-use-colors"]
        try:
            with started(command, self._env) as child:
                output = _tail(child)
        finally:
            with suppress(RetlError):
                self.qualified_schema = str(self.files().manifest.home["relation_name"]).rsplit(".", 1)[0]
        ran = json.loads(results.read_bytes())["results"] if results.exists() else []
        failed = [each for each in ran if each["status"] in ("error", "fail")]
        # The ID is the node's kind, its package and its name, and for a test also a hash.
        return DbtOutcome(output, {each["unique_id"].split(".")[:3][-1]: str(each["message"]) for each in failed})

    def runner(self, *args: str) -> AbstractContextManager[Child]:
        return started([*RUNNER, *args, "--output", "json", *self._flags], self._env)

    def start_run(self, plans: Sequence[Plan]) -> AbstractContextManager[Child]:
        # Unless its plan is approved, a first run reads the account's other schemas for state that was left behind.
        approvals = [part for plan in plans for part in ("--approve", plan.plan_id)]
        return self.runner("run", *(plan.sync_name for plan in plans), *approvals)

    def run(self, *plans: Plan) -> dict[str, RunOutcome]:
        with self.start_run(plans) as child:
            return results_of(child, plans)

    @contextmanager
    def store(self) -> Iterator[Store]:
        """Open only between commands, as a DuckDB file admits one process."""
        files = self.files()
        with connect(files.profile) as warehouse:
            yield Store(warehouse, files.manifest.home)


def results_of(child: Child, plans: Sequence[Plan]) -> dict[str, RunOutcome]:
    """Of a `dbt-retl run`, once it has ended."""
    stdout, _ = child.output()
    try:
        printed = json.loads(stdout)
    except ValueError:
        raise RetlError(f"`dbt-retl run` ended with code {child.process.returncode}:\n{_tail(child)}") from None
    if "error" in printed:
        return {plan.sync_name: RunOutcome("not started", printed["error"]) for plan in plans}
    return {
        each["sync_name"]: RunOutcome(each["status"], each["error"] or next((e["error"] for e in each["errors"]), None))
        for each in printed["syncs"]
    }


def _tail(child: Child) -> str:
    return "\n".join("".join(child.output()).strip().splitlines()[-_TAIL_LINES:])
