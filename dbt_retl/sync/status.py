"""Where each sync stands, read without writing anything or calling a destination."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dbt_retl.errors import ConfigError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.pending import pending_samples
from dbt_retl.store.rows import Plan, Run, SyncStatus
from dbt_retl.store.store import Store
from dbt_retl.sync import guards
from dbt_retl.sync.compatibility import preflight
from dbt_retl.sync.first_contact import LiveComparison
from dbt_retl.sync.order import Order
from dbt_retl.warehouses.base import Row


@dataclass
class Overview:
    sync: Sync
    plan: Plan | None = None
    last_run: Run | None = None
    state: str = "in sync"
    """`in sync`, `pending`, `held`, `blocked`, `misconfigured` or `disabled`."""
    reason: str | None = None
    pending: dict[str, int] = field(default_factory=dict)
    """`inserts`, `updates`, `deletes` and `invalid`. Empty where there is no diff to go by."""
    samples: list[Row] = field(default_factory=list)
    """The first pending changes of each operation."""
    comparison: LiveComparison | None = None
    """What the plan would do to the destination's records, if they were read."""

    @property
    def sync_name(self) -> str:
        return self.sync.name

    @property
    def ok(self) -> bool:
        return self.state in ("in sync", "pending", "disabled")


def overview_of_files(project: ProjectFiles, order: Order, sync: Sync) -> Overview:
    """By the manifest and retl.yml alone. It is `in sync` unless they show it to be disabled or misconfigured."""
    if sync.name in order.disabled:
        return Overview(sync, state="disabled", reason=order.disabled[sync.name])
    try:
        order.check(sync.name)
        preflight(project, sync)
    except ConfigError as error:
        return Overview(sync, state="misconfigured", reason=str(error))
    return Overview(sync)


def overviews(project: ProjectFiles, store: Store, syncs: Sequence[Sync], samples: int = 0) -> list[Overview]:
    order = Order(project.manifest.syncs)
    views = [overview_of_files(project, order, sync) for sync in syncs]
    for view in views:
        status, rewrites = store.status(view.sync.name), view.sync.mode.rewrites
        view.plan, view.last_run = status.plan, status.last_run
        if view.state != "disabled" and view.plan and view.plan.changes is not None:
            view.pending = status.pending(rewrites)
            if samples and any(view.pending.values()):
                view.samples = pending_samples(store, view.plan, samples, rewrites)
        if view.state == "in sync":
            view.state, view.reason = _state_of_plan(project, store, view.sync, status)
    return views


def _state_of_plan(project: ProjectFiles, store: Store, sync: Sync, status: SyncStatus) -> tuple[str, str | None]:
    try:
        plan = guards.admit(project, sync, status, store)
        # Only a run sees some holds, as they need the destination.
        if (last := status.last_run) and (last.plan_id, last.status) == (plan.plan_id, "held"):
            return "held", last.error or ""
        guards.check_brakes(project, store, sync, plan)
    except guards.Refused as refusal:
        return refusal.status, str(refusal)
    except ConfigError as error:
        return "misconfigured", str(error)
    # A full refresh sends its rows again in every run, but is in sync once they are confirmed.
    return "pending" if any(status.pending().values()) else "in sync", None


def unclaimed_warnings(project: ProjectFiles, store: Store) -> list[str]:
    return [
        f"No sync claims the state of '{name}'. If it was renamed, run "
        f"`dbt-retl reset -s NEW_NAME --renamed-from {name}`. If it is retired, run `dbt-retl prune --forget {name}`."
        for name in guards.unclaimed(project, store.statuses())
    ]
