"""Whether a plan may be sent. Each refusal names the command that settles it."""

from collections.abc import Collection, Iterable, Mapping

from dbt_retl.errors import RetlError, WarehouseError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.rows import Identity, Plan, SyncState, SyncStatus
from dbt_retl.store.states import StateElsewhere
from dbt_retl.store.store import Store
from dbt_retl.sync.approval import Approvals
from dbt_retl.sync.first_contact import new_fields
from dbt_retl.warehouses.model import rows_sql

REPLAN = "Plan again with `dbt build` or `dbt run-operation retl_plan`."


class Refused(RetlError):
    def __init__(self, message: str, status: str = "blocked") -> None:
        super().__init__(message)
        self.status = status


def own_plan(project: ProjectFiles, sync: Sync, plan: Plan | None) -> Plan:
    """The plan, if it was built where this runner expects."""
    if plan is None:
        raise Refused(f"there is no plan yet. Run `dbt build -s {sync.model}`.")
    if (plan.cloud_context or "").lower() == "ci":
        raise Refused("the newest plan was built by a dbt Cloud CI job. Run a deployment job.")
    expected = project.profile.target
    if plan.cloud_job_id:
        if plan.cloud_job_id not in project.config.cloud_targets:
            raise Refused(
                f"the newest plan was built by the dbt Cloud job {plan.cloud_job_id}, which "
                f"{project.config.path} does not list. Add it under dbt_cloud.jobs, or run a listed job."
            )
        expected = project.config.cloud_targets[plan.cloud_job_id]
    elif plan.cloud_context:
        raise Refused("the newest plan was built in dbt Cloud outside any job. Run a job that retl.yml lists.")
    if plan.target != expected:
        raise Refused(
            f"the newest plan was built for the target '{plan.target}', not '{expected}'. "
            f"Run `dbt build -t {expected}`, or pass the plan's target with -t."
        )
    return plan


def check_block(sync: Sync, plan: Plan) -> None:
    # A plan has no block while it is being made, nor if that is too long to store.
    if (plan.block or not plan.blocked) and (plan.block != sync.written or plan.model != sync.node["unique_id"]):
        raise Refused(f"its block in the manifest differs from the one that was planned. {REPLAN}")


def admit(project: ProjectFiles, sync: Sync, status: SyncStatus, store: Store) -> Plan:
    """The newest plan, if it is this runner's, tested, and still true of the state."""
    plan = own_plan(project, sync, status.plan)
    check_block(sync, plan)
    if plan.blocked:
        raise Refused(why_blocked(store, sync, plan))
    if status.is_overtaken:
        raise Refused(f"a run or a reset has changed the state since the plan was made. {REPLAN}")
    return plan


def why_blocked(store: Store, sync: Sync, plan: Plan) -> str:
    """On most warehouses the hook cannot see an error's text, so a `where` that may be the cause is tried here."""
    if plan.blocked_by == "reading" and sync.block.where and not store.warehouse.hook_sees_errors:
        try:
            store.warehouse.fetch(f"select count(*) from {rows_sql(store.warehouse, sync.node, sync.block.where)} as m")
        except WarehouseError as error:
            return f"{sync.location}: the model cannot be read with its `where`. Mend that and build it again. {error}"
    return plan.blocked or ""


def unclaimed(project: ProjectFiles, statuses: Mapping[str, SyncStatus]) -> dict[str, SyncState]:
    """State that no sync in the manifest has the name of."""
    names = {sync.name for sync in project.manifest.syncs}
    return {name: status.state for name, status in statuses.items() if status.state and name not in names}


def held(sync: Sync, plan: Plan, reason: str) -> Refused:
    return Refused(f"{reason} To send it: `dbt-retl run -s {sync.name} --approve {plan.plan_id}`.", "held")


def same_identity(one: Identity | None, other: Identity | None) -> bool:
    """Format 1 lacks some parts."""
    return bool(one and other and all(one[part] == other[part] for part in one if part in other))


def hold_reason(
    project: ProjectFiles, store: Store, sync: Sync, status: SyncStatus, approvals: Approvals
) -> str | None:
    """All that holds a plan and needs no destination."""
    plan, state = status.plan, status.planned_state
    assert plan
    reason = None if state.has_started else lost_history(project, sync, plan, status, store.statuses())
    if state.undone_run_id and any((status.pending_inserts, status.pending_updates, status.pending_deletes)):
        reason = (
            f"its run {state.undone_run_id} was undone, and this plan could do the same again. "
            f"See `dbt-retl plan -s {sync.name} --live`."
        )
    reasons = [reason] if reason and not approvals.cover_changes() else []
    reasons += [plan.held] if plan.held and not approvals.cover_brakes() else []
    return " Also, ".join(reasons) or None


def check_brakes(project: ProjectFiles, store: Store, sync: Sync, plan: Plan) -> None:
    status = store.status(sync.name)
    if reason := hold_reason(project, store, sync, status, Approvals(store, plan, status.planned_state, ())):
        if new_fields(sync, plan, status.planned_state):
            # One approval lifts every hold, so the command comes only with what the destination shows.
            look = f"`dbt-retl plan -s {sync.name} --live` shows what else it would change, and how to send it."
            raise Refused(f"{reason} {look}", "held")
        raise held(sync, plan, reason)


def lost_history(
    project: ProjectFiles, sync: Sync, plan: Plan, status: SyncStatus, statuses: Mapping[str, SyncStatus]
) -> str | None:
    """Why a sync with no history may not be as new as it seems."""
    for name, orphan in unclaimed(project, statuses).items():
        was, now = orphan.record_identity or {}, plan.record_identity or {}
        if name.lower() == sync.name.lower() or all(was.get(part) == now[part] for part in ("mode", "object")):
            return (
                f"it has no history, and no sync claims that of '{name}'. If that was its old name, add "
                f"`renamed_from: {name}` to its block, or run `dbt-retl reset -s {sync.name} --renamed-from {name}`."
            )
    if status.tables_dropped_at and plan.changes:
        return (
            f"it has no history, and the package's tables were found dropped on {status.tables_dropped_at:%Y-%m-%d}. "
            "If it ran before, restore the _retl_ tables, and keep whatever cleans up that schema away from them. "
            f"Failing that, `dbt-retl reset -s {sync.name} --baseline` takes its rows as delivered."
        )
    return None


def state_left_behind(
    project: ProjectFiles, sync: Sync, plan: Plan, accounts: Collection[str], elsewhere: Iterable[StateElsewhere]
) -> str | None:
    """Before a first run: the package's schema may have changed, and left the sync's state behind."""
    names = {each.name for each in project.manifest.syncs}
    own_states = [other for other in elsewhere if other.target == plan.target and other.sync_name in names]
    for other in own_states:
        if other.sync_name == sync.name and other.account in accounts:
            there = " ".join(sorted(each.sync_name for each in own_states if each.schema == other.schema))
            move = f"dbt-retl reset -s {there} --moved-from {other.schema}"
            return f"it has no history here, but the schema {other.schema} has. To move that here, run `{move}`."
    return None


def check_account(sync: Sync, state: SyncState | None, accounts: Collection[str], case_insensitive: bool) -> None:
    """`accounts` are the digests that this account goes by."""
    accept = f"`dbt-retl reset -s {sync.name} --accept`"
    if state and state.account and state.account not in accounts:
        raise Refused(
            f"the destination '{sync.destination}' is now another account or address than at the last run. To load "
            f"it afresh, run {accept}. If it holds the same records, add --keep-state."
        )
    if state and state.record_identity and state.case_insensitive != case_insensitive:
        raise Refused(
            f"the destination '{sync.destination}' has changed how it treats the case of match values. "
            f"To load it afresh, run {accept}."
        )
