"""Changes a sync's state on the user's word. Each reset is one event, and each function returns what it did."""

from dataclasses import replace
from datetime import UTC, datetime
from uuid import uuid4

from dbt_retl.errors import RetlError, nearest
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store import states
from dbt_retl.store.notes import memo_of
from dbt_retl.store.rows import Plan, Run, SyncState, SyncStatus
from dbt_retl.store.store import Event, Store
from dbt_retl.store.upkeep import count_history, drop_replaced_records, merge
from dbt_retl.sync import binding, guards
from dbt_retl.sync.run import locked
from dbt_retl.sync.upkeep import age_values, trim_audit


def reset_event(name: str, kind: str, state: SyncState) -> Event:
    """A reset overtakes every plan made so far, and shows in the runs."""
    now, number = datetime.now(UTC), state.event_number + 1
    run = Run(name, str(uuid4()), kind if kind == "forget" else f"reset --{kind}", now, status="reset", finished_at=now)
    return Event("reset", name, run, replace(state, event_number=number, version=number, sent_plan_id=None))


def _plan_and_state(project: ProjectFiles, sync: Sync, status: SyncStatus) -> tuple[Plan, SyncState]:
    """A schema that targets share may hold another target's state under this name."""
    plan = guards.own_plan(project, sync, status.plan)
    return plan, status.state or SyncState(plan.state_id)


def _require_mapping(sync: Sync, plan: Plan) -> None:
    guards.check_block(sync, plan)
    if not plan.record_identity:
        raise RetlError(f"its newest plan is blocked: {plan.blocked}")


def resend(project: ProjectFiles, store: Store, sync: Sync) -> str:
    with locked(store, sync.name) as status:
        _, state = _plan_and_state(project, sync, status)
        store.append(reset_event(sync.name, "resend", replace(state, resend_through=state.event_number)))
    return "every row will be sent again, and pending deletes are kept."


def accept_columns(project: ProjectFiles, store: Store, sync: Sync) -> str:
    with locked(store, sync.name) as status:
        plan, state = _plan_and_state(project, sync, status)
        _require_mapping(sync, plan)
        store.append(reset_event(sync.name, "accept-columns", replace(state, model_columns=plan.model_columns)))
    return f"its columns are now: {', '.join(plan.model_columns or ())}."


def accept(project: ProjectFiles, store: Store, sync: Sync, keep_state: bool = False) -> str:
    """Takes the newest plan's key, match and object, and the destination's present account, as right."""
    with locked(store, sync.name) as status:
        plan, state = _plan_and_state(project, sync, status)
        _require_mapping(sync, plan)
        target = binding.target_of(project, sync, plan)
        info = binding.sync_info(sync, plan.kinds)
        with binding.new_session(target) as session, binding.opened(sync, target, info, session) as destination:
            now = binding.Connection.of(target, destination, session)
        changed = state.keys_changed_by(plan)
        moved = "object" in changed or state.account not in (None, *now.accounts)
        if (changed and plan.rekeyed) or (moved and not keep_state) or state.case_insensitive != now.case_insensitive:
            fresh = state.accepting(plan, afresh=True, moved=moved)
            memo_of(store, state.state_id).clear()
            store.append(reset_event(sync.name, "accept", fresh))
            states.drop_records(store, fresh.state_id, through=fresh.starts_after)
            return "it starts afresh. Every row will be sent, and records sent before are left as they are."
        kept = state.accepting(plan, afresh=False, moved=moved)
        store.append(reset_event(sync.name, "accept", replace(kept, account=now.accounts[0])))
    return "the change is accepted, and what was delivered is kept."


def _check_unclaimed(project: ProjectFiles, store: Store, name: str) -> None:
    if name not in (unclaimed := guards.unclaimed(project, store.statuses())):
        raise RetlError(f"there is no unclaimed state named '{name}'. {nearest(name, unclaimed)}")


def adopt(project: ProjectFiles, store: Store, sync: Sync, old_name: str) -> str:
    """Points this sync's name at an unclaimed state. Where both know a record, this one's word stands."""
    _check_unclaimed(project, store, old_name)
    with locked(store, old_name) as old_status, locked(store, sync.name) as status:
        old, new = old_status.state, status.state
        if old is None:
            raise RetlError(f"another command has just taken the state of '{old_name}'.")
        if new and new.record_identity:
            if old.account != new.account or not guards.same_identity(old.record_identity, new.record_identity):
                raise RetlError(f"it has already run with another key, object or account than '{old_name}' had.")
            merge(store, {old_name: old})
            old = store.status(old_name).state or old
            states.overlay_records(store, new, old)
        replaced = [Event("reset", None, state=replace(new, event_number=new.event_number + 1))] if new else []
        states.rename_notes(store, old_name, sync.name)
        adopted = replace(old, cursor_value=None, trimmed_at=None)
        store.append(*replaced, reset_event(sync.name, "renamed-from", adopted))
        drop_replaced_records(store)
    return f"it has adopted the state and history of {old_name}."


def move(project: ProjectFiles, store: Store, sync: Sync, schema: str) -> str:
    """Brings the sync's state and history from the schema that the package used before."""
    others = {other.home["schema"].lower(): other for other in states.other_stores(store)}
    if schema.lower() not in others:
        raise RetlError(f"the schema {schema} has no tables of dbt_retl. {nearest(schema, others)}")
    source = others[schema.lower()]
    with locked(store, sync.name) as status, locked(source, sync.name) as old_status:
        plan, old = guards.own_plan(project, sync, status.plan), old_status.state
        if old is None or old.target != plan.target:
            raise RetlError(f"the schema {schema} has no state of this sync for the target '{plan.target}'.")
        new = status.state
        if new and new.has_started and new.state_id != old.state_id:
            raise RetlError("it has already run from this schema, so the two histories cannot be joined.")
        # A move that was cut short after the copy has left only a part of the rows there.
        if not (new and new.state_id == old.state_id and new.event_number > old.event_number):
            states.copy(source, store, sync.name)
            store.append(reset_event(sync.name, "moved-from", old))
        states.remove(source, sync.name)
    return f"its state and history have moved here from {schema}."


def forget_sync(project: ProjectFiles, store: Store, name: str) -> str:
    """Removes all that is stored of a sync that the project no longer has."""
    _check_unclaimed(project, store, name)
    with locked(store, name):
        states.remove(store, name)
    return f"The state and history of {name} are removed. Its destination is untouched."


def prune(store: Store, sync: Sync, days: float) -> dict[str, int]:
    """Trims the sync's audit now. Returns how many `runs` and `plans` went."""
    with locked(store, sync.name) as status:
        before = count_history(store, sync.name)
        merge(store, {sync.name: status.state} if status.state else {})
        store.refresh()
        trim_audit(store, [sync], days)
        age_values(store, [status.state] if status.state else [], days)
        return {kind: before[kind] - left for kind, left in count_history(store, sync.name).items()}
