"""Puts back what a run overwrote, blanked, renamed or deleted."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.manifest import Sync
from dbt_retl.store.audit import pending_renames
from dbt_retl.store.corrections import Undo, find_plan, find_runs
from dbt_retl.store.rows import Plan, Run, SyncState
from dbt_retl.sync import binding, guards
from dbt_retl.sync.first_contact import can_read_first
from dbt_retl.sync.restoring import EDITED, HASHED, Restorer
from dbt_retl.sync.result import SyncResult
from dbt_retl.sync.run import RunContext, connect, current_status
from dbt_retl.sync.send import AdmittedPlan, send_plan
from dbt_retl.sync.sharing import siblings_of
from dbt_retl.warehouses.base import Row

TRIGGER = "undo "
_SAMPLES = 5


@dataclass
class UndoResult(SyncResult):
    steps: dict[str, int] = field(default_factory=dict)
    """Records by what can be done for them: `restore`, `recreate`, `delete`, `created`, `unknown`, `superseded`."""
    samples: list[Row] = field(default_factory=list)
    edited: int = 0
    """Records in which a field was left, as it has been edited since."""
    hashed: int = 0
    """Records in which a field was left, as its value was only stored hashed."""

    @property
    def has_work(self) -> bool:
        return any(self.steps.get(step) for step in ("restore", "recreate", "delete"))


def undo_run(
    context: RunContext, syncs: Sequence[Sync], run_id: str, delete_created: bool, stop: threading.Event
) -> list[UndoResult]:
    """Parents come back before their children, and are deleted after them."""
    by_name = {sync.name: sync for sync in syncs}
    runs = find_runs(context.store, run_id.strip().lower())
    if not runs:
        raise ConfigError(
            f"The audit has no run '{run_id}' that sent anything. `dbt-retl status` and retl_runs show the IDs, "
            "and `retention_days` sets how long runs are kept."
        )
    renamed = pending_renames(context.store)
    runs = [replace(run, sync_name=renamed.get(run.sync_name, run.sync_name)) for run in runs]
    if not any(run.sync_name in by_name for run in runs):
        names = ", ".join(run.sync_name for run in runs)
        raise ConfigError(f"That run sent only {names}, which the selection or the project does not have.")
    # All syncs of a run start together, so it is their ends that show which waited for which.
    now = datetime.now(UTC)
    runs = sorted((run for run in runs if run.sync_name in by_name), key=lambda run: run.finished_at or now)
    ordered = reversed(runs) if delete_created else runs
    return [_undo_sync(context, by_name[run.sync_name], run, delete_created, stop) for run in ordered]


def _undo_sync(context: RunContext, current: Sync, run: Run, delete_created: bool, stop: threading.Event) -> UndoResult:
    """Never raises. Each call plans afresh from the run and the destination, so a second one finishes the first."""
    options, store = context.options, context.store
    result = UndoResult(current.name, options.run_id, TRIGGER + run.run_id, datetime.now(UTC))
    try:
        with ExitStack() as stack:
            lock = None if options.dry_run else stack.enter_context(store.warehouse.lock(store.schema, current.name))
            state = (current_status(store, current.name, lock) if lock else store.status(current.name)).state
            done, state = _undoable(context, current, run, state)
            # The block may have been mended since, and the run's fields are the ones to put back.
            sync = replace(current, written=done.block or {})
            _check_mode(sync)
            connection = connect(context, store, sync, done, state, stop, stack)
            if not can_read_first(sync, connection):
                raise guards.Refused(
                    f"the destination '{sync.destination}' cannot be read, so nothing tells what has been edited there "
                    "since. `previous_fields` in retl_changelog has what was confirmed before: mend the model and run."
                )
            undo = Undo(store, state, run, done, delete_created)
            result.steps = undo.counts()
            if lock is None or not result.has_work:
                result.samples, result.completed = undo.samples(_SAMPLES), True
                result.end("succeeded" if lock else "dry_run")
                return result
            plan = undo.write_plan()
            result.plan_id, result.pending = plan.plan_id, plan.changes or 0
            result.planned = {"inserts": plan.inserts, "updates": plan.updates, "deletes": plan.deletes}
            connection.session.confirm_lock = lock.confirm
            siblings = list(siblings_of(context.project, current, store.statuses()).values())
            admitted = AdmittedPlan(store, lock, sync, plan, state, connection, options, result, siblings)
            variables = binding.shape_of(sync, connection.destination, run, done).variables
            held = replace(state, undone_run_id=run.run_id, approved_plan_id=None, cursor_value=None)
            restorer = Restorer(admitted, variables)
            send_plan(admitted, held, restorer.sending)
            result.edited, result.hashed = restorer.left(EDITED), restorer.left(HASHED)
            if restorer.unreadable:
                result.warnings.append(f"{', '.join(restorer.unreadable)} cannot be read, and so was not put back.")
    except Exception as error:
        result.fail(error)
    return result


def _undoable(context: RunContext, sync: Sync, run: Run, state: SyncState | None) -> tuple[Plan, SyncState]:
    plan = find_plan(context.store, run.plan_id or "")
    if run.triggered_by.startswith(TRIGGER):
        raise RetlError("that run was an undo. To send the model's values again, plan and approve the next plan.")
    if plan is None or state is None or state.state_id != run.state_id:
        raise RetlError("the audit no longer has that run's changes. `retention_days` sets how long they are kept.")
    if not guards.same_identity(plan.record_identity, state.record_identity):
        raise RetlError(
            "the sync's key, match or object has changed since that run, so its records are not known any more."
        )
    return guards.own_plan(context.project, sync, plan), state


def _check_mode(sync: Sync) -> None:
    if sync.mode.events:
        raise RetlError("events and messages cannot be taken back.")
    if sync.mode.rewrites:
        raise RetlError("a full refresh keeps no copy of what it replaced. Mend the model, and run it again.")
