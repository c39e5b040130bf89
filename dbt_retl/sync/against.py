"""What another target would send if it had this one's models. Of that target it only reads the state."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.dbt_command import dbt_command
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.pending import pending_samples
from dbt_retl.store.states import other_stores, states_in
from dbt_retl.store.store import Store
from dbt_retl.sync import guards
from dbt_retl.sync.order import Order
from dbt_retl.sync.status import Overview, overview_of_files
from dbt_retl.warehouses import connect

_SUFFIX = " compared"
"""The macro `compare_with` adds it to the name of each plan's sync."""
_TAIL_CHARACTERS = 2000


@dataclass(frozen=True)
class _LastBuild:
    """The last dbt command, as its run_results.json tells."""

    statuses: Mapping[str, str]
    variables: Any


def compare(project: ProjectFiles, syncs: Sequence[Sync], against: str, samples: int) -> list[Overview]:
    """One for each of the syncs whose model the last dbt command built, or failed to."""
    build, order = _last_build(project), Order(project.manifest.syncs)
    views = [_unplanned(project, order, build, sync) for sync in syncs if sync.node["unique_id"] in build.statuses]
    to_plan = [view for view in views if view.state == "in sync"]
    if not to_plan:
        return views
    with connect(project.profile) as warehouse:
        theirs = _store_of(project, Store(warehouse, project.manifest.home), against)
        their_statuses = theirs.statuses()
    # No connection is open meanwhile, as a DuckDB file admits one process.
    _plan(project, build, [view.sync.name for view in to_plan], theirs.schema)
    adopted = {str(sync.written.get("renamed_from")).strip().lower() for sync in project.manifest.syncs}
    unadopted = {name: status for name, status in their_statuses.items() if name.lower() not in adopted}
    with connect(project.profile) as warehouse:
        store = Store(warehouse, project.manifest.home)
        for view in to_plan:
            sync, status = view.sync, store.status(view.sync.name + _SUFFIX)
            assert status.plan
            view.plan = plan = status.plan
            if plan.blocked:
                view.state, view.reason = "blocked", guards.why_blocked(store, sync, plan)
                continue
            view.pending = status.pending()
            view.samples = pending_samples(store, plan, samples) if samples else []
            # Where the hook found no state, the plan saw no event.
            lost = None if plan.saw_event else guards.lost_history(project, sync, plan, status, unadopted)
            view.reason = " Also, ".join(filter(None, [lost, plan.held])) or None
            view.state = "held" if view.reason else "pending" if any(view.pending.values()) else "in sync"
    return views


def _last_build(project: ProjectFiles) -> _LastBuild:
    path = project.target_folder / "run_results.json"
    remedy = "Run `dbt build`, and then this with no other dbt command between."
    try:
        content = json.loads(path.read_bytes())
        arguments, statuses = content["args"], {each["unique_id"]: each["status"] for each in content["results"]}
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{path} is missing or damaged, so nothing tells which models were built. {remedy}") from None
    if (command := arguments.get("which")) not in ("build", "run"):
        raise ConfigError(f"{path} is of `dbt {command}`, so it does not tell which models were built. {remedy}")
    return _LastBuild(statuses, arguments.get("vars") or {})


def _unplanned(project: ProjectFiles, order: Order, build: _LastBuild, sync: Sync) -> Overview:
    """It is `in sync` if nothing that is known before a diff would stop it."""
    view, model = overview_of_files(project, order, sync), sync.node["unique_id"]
    if view.state != "in sync":
        return view
    if build.statuses[model] != "success":
        return replace(view, state="blocked", reason=f"the model {sync.model} was not built. See dbt's log.")
    for id, status in build.statuses.items():
        test = project.manifest.nodes.get(id) if id.startswith("test.") and status in ("fail", "error") else None
        if test and sync.block.require_tests and model in test["depends_on"]["nodes"]:
            return replace(view, state="blocked", reason=f"the test {test['name']} failed. See dbt's log.")
    return view


def _store_of(project: ProjectFiles, own: Store, against: str) -> Store:
    """`against` is a target, or the `database.schema` of its state."""
    if any(state.target not in (None, project.profile.target) for state in states_in(own)):
        raise ConfigError(
            f"The schema {own.home['schema']} holds another target's state, and a comparison would write to it. "
            "Have generate_schema_name give each target its own schema for dbt_retl."
        )
    database, _, schema = against.rpartition(".")
    database = database or project.profile.database_of(against) or own.home["database"]
    found = [
        other
        for other in other_stores(own, database)
        if (other.home["schema"].lower() == schema.lower() if "." in against else _has_target(other, against))
    ]
    if len(found) > 1:
        places = " or ".join(sorted(f"{other.home['database']}.{other.home['schema']}" for other in found))
        raise ConfigError(f"Several schemas hold state of the target '{against}'. Name one after --against: {places}.")
    if not found:
        raise ConfigError(
            f"No other schema of {database} that this login can read holds the state of '{against}'. Grant it `select` "
            "on that target's dbt_retl schema, or name that after --against, as in `analytics.analytics_retl`."
        )
    return found[0]


def _has_target(store: Store, target: str) -> bool:
    return any(state.target == target for state in states_in(store))


def _plan(project: ProjectFiles, build: _LastBuild, names: Sequence[str], schema: str) -> None:
    """dbt makes the diff, so that it is the very one that a build makes. It leaves the build's own files alone."""
    arguments = ["run-operation", "dbt_retl.compare_with", "--args", json.dumps({"sync": names, "schema": schema})]
    arguments += ["--vars", json.dumps(build.variables), "--no-write-json"]
    command = dbt_command(project, arguments, "run this where dbt ran")
    done = subprocess.run(command, cwd=project.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RetlError(
            f"dbt could not make the comparison:\n{(done.stdout + done.stderr)[-_TAIL_CHARACTERS:].strip()}"
        )
