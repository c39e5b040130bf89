"""Merges outcomes into records, and trims the audit. Both need the syncs' locks, and are safe to cut short."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from dbt_retl.errors import WarehouseError
from dbt_retl.store.notes import Notes
from dbt_retl.store.rows import SyncState, SyncStatus
from dbt_retl.store.store import Condition, Event, Store, marks

RECORD_COLUMNS = (
    "state_id, version, written_version, attempts, updated_at, tried_at, present, in_doubt, key_contested, status, "
    "record_key, primary_key, op, run_id, change_id, attempt_digest, error, destination_id, receipt, "
    "match_value, fields"
)
_GROWING = (
    *("builds", "plan_events", "plan_changes", "run_events", "run_outcomes"),
    *("merged_records", "observed", "notes", "leases"),
)
_COMPACT_EVERY = timedelta(hours=20)


def merge(store: Store, states: Mapping[str, SyncState]) -> None:
    """Makes the diff quicker and frees old plans for trimming. It changes nothing that any reader sees.

    Until the event is appended, unmerged outcomes hide the rows that are deleted, and the new rows are not yet read.
    """
    plans = [plan for state in states.values() for plan in state.plans_to_merge]
    if plans:
        records = store.table("merged_records")
        scope = " or ".join(["(state_id = ? and version > ?)"] * len(states))
        attempts = f"(select * from {store.table('attempts')} where plan_id in ({marks(plans)}) and ({scope}))"
        params = [*plans, *(value for state in states.values() for value in (state.state_id, state.merged_through))]
        ids = [state.state_id for state in states.values()]
        store.warehouse.execute(
            f"delete from {records} where state_id in ({marks(ids)}) and state_id || ' ' || record_key in "
            f"(select state_id || ' ' || record_key from {attempts} as a)",
            [*ids, *params],
        )
        store.warehouse.execute(
            f"insert into {records} ({RECORD_COLUMNS}) select {RECORD_COLUMNS} from (select a.*, row_number() over "
            f"(partition by state_id, {store.warehouse.bytewise('record_key')} order by version desc) as age "
            f"from {attempts} as a) as ranked where age = 1 and not gone",
            params,
        )
    merged: dict[str, Any] = {
        "first_plan_id": None,
        "unmerged_plans": "",
        "unmerged_rows": 0,
        "merged_at": datetime.now(UTC),
    }
    store.append(*(_upkeep(name, state, merged_through=state.event_number, **merged) for name, state in states.items()))


def trim(store: Store, statuses: Sequence[SyncStatus], cutoff: datetime, rewriting: Sequence[str] = ()) -> None:
    """Removes runs that started before the cutoff, and old plans that no remaining run sent.

    The statuses must have been read since the last merge, and show no plan in the making: such a plan may be reading
    outcomes that have been merged since it began. `rewriting` are the syncs that are full refreshes.
    """
    states = {status.sync_name: status.state for status in statuses if status.state}
    live = [status.plan.plan_id for status in statuses if status.plan] + [s.sent_plan_id or "" for s in states.values()]
    events = store.events_of([status.sync_name for status in statuses])
    if any(state.trimmed_at is None for state in states.values()):
        # An adoption asks for this trim, as it may be cut short before its own delete.
        drop_replaced_records(store)
    if states:
        rewritten = [state.state_id for name, state in states.items() if name in rewriting]
        _trim_outcomes(store, events, states.values(), cutoff, live, rewritten)
    _trim_runs(store, events, states.values(), cutoff)
    _trim_plans(store, events, cutoff, kept=[*live, *(state.cursor_plan_id or "" for state in states.values())])
    store.append(*(_upkeep(name, state, trimmed_at=datetime.now(UTC)) for name, state in states.items()))


def drop_replaced_records(store: Store) -> None:
    """A state that an adoption has replaced ends with an event that has no name. Nothing reads its records."""
    replaced = f"select state_id from {store.table('run_events')} where sync_name is null"
    store.warehouse.execute(f"delete from {store.table('merged_records')} where state_id in ({replaced})")


def _trim_outcomes(
    store: Store,
    events: Condition,
    states: Collection[SyncState],
    cutoff: datetime,
    live: Sequence[str],
    rewritten: Sequence[str],
) -> None:
    ours, owners = events
    ids = [state.state_id for state in states]
    rewritten = rewritten or [""]
    # What is pending in a live plan follows from the runs that confirmed a row, rejected one or left one in doubt.
    needed = f"plan_id in ({marks(live)}) and (done or in_doubt or status = 'rejected')"
    merged = " or ".join(["(state_id = ? and version <= ? and run_id <> ?)"] * len(states))
    before_adoption = (
        f"select state_id || ' ' || run_id from {store.table('run_events')} "
        f"where {ours} and state_id not in ({marks(ids)}) and started_at < ?"
    )
    store.warehouse.execute(
        f"delete from {store.table('run_outcomes')} where (recorded_at < ? and ({merged}) "
        f"and not ({needed} and not (op <> 'drop' and state_id in ({marks(rewritten)})))) "
        f"or state_id || ' ' || run_id in ({before_adoption})",
        [
            cutoff,
            *(value for s in states for value in (s.state_id, s.merged_through, s.sent_run_id or "")),
            *live,
            *rewritten,
            *(*owners, *ids, cutoff),
        ],
    )


def _trim_runs(store: Store, events: Condition, states: Collection[SyncState], cutoff: datetime) -> None:
    """Each state's newest event stays, and so do its last run and every run that still has outcomes."""
    ours, owners = events
    ids = [state.state_id for state in states] or [""]
    text = store.warehouse.text_type
    current = [f"{state.state_id} {part}" for state in states for part in (state.event_number, state.sent_run_id)]
    # An empty text here would match, and so keep, every event without a state.
    current = current or ["no state"]
    store.warehouse.execute(
        f"delete from {store.table('run_events')} where {ours} and coalesce(started_at, recorded_at) < ? "
        f"and coalesce(state_id || ' ' || cast(event_number as {text}), '') not in ({marks(current)}) "
        f"and coalesce(state_id || ' ' || run_id, '') not in ({marks(current)}) "
        "and coalesce(state_id || ' ' || run_id, '') not in (select distinct state_id || ' ' || run_id "
        f"from {store.table('run_outcomes')} where state_id in ({marks(ids)}))",
        [*owners, cutoff, *current, *current, *ids],
    )


def _trim_plans(store: Store, events: Condition, cutoff: datetime, kept: Sequence[str]) -> None:
    ours, owners = events
    kept = kept or [""]
    table = store.table
    old = f"{ours} and planned_at < ? and plan_id not in ({marks(kept)})"
    params = [*owners, cutoff, *kept]
    # Databricks takes no subquery inside another in a delete.
    unsent = f"plan_id not in (select plan_id from {table('run_events')} where plan_id is not null)"
    store.warehouse.execute(
        f"delete from {table('plan_changes')} "
        f"where state_id in (select state_id from {table('plan_events')} where {ours}) "
        f"and plan_id in (select plan_id from {table('plan_events')} where {old}) and {unsent}",
        [*owners, *params],
    )
    store.warehouse.execute(f"delete from {table('plan_events')} where {old} and {unsent}", params)


def drop_old_values(store: Store, states: Collection[SyncState], cutoff: datetime) -> None:
    """What was read from the destination for runs that are trimmed, and the fields of rows that left long ago."""
    execute, table, ids = store.warehouse.execute, store.table, [state.state_id for state in states]
    events = [state.state_id for state in states if (state.record_identity or {}).get("mode") == "append_only"] or [""]
    # Databricks takes no `not in` under an `or` in a delete.
    execute(
        f"delete from {table('observed')} where state_id in ({marks(ids)}) and recorded_at < ? "
        "and case when kind = 'before' then run_id else '' end "
        f"not in (select run_id from {table('run_outcomes')} where state_id in ({marks(ids)}))",
        [*ids, cutoff, *ids],
    )
    # What is left of a row that has left the model lets a later `mirror` delete it, and stops an event's replay.
    execute(
        f"update {table('merged_records')} set fields = null, match_value = case when record_key = primary_key "
        f"and state_id in ({marks(events)}) then null else match_value end where state_id in ({marks(ids)}) "
        "and op = 'release' and fields is not null and updated_at < ?",
        [*events, *ids, cutoff],
    )


def drop_plans(store: Store, status: SyncStatus) -> None:
    """Empties every plan of a sync that is gone. Its state must be merged, and stays for a sync that adopts it."""
    ours, params = store.events_of([status.sync_name])
    plans = f"plan_id in (select plan_id from {store.table('plan_events')} where {ours})"
    if status.state:
        # A cursor leans on its plan for the rows that were left over.
        store.append(_upkeep(status.sync_name, status.state, cursor_value=None, sent_plan_id=None))
        store.warehouse.execute(f"delete from {store.table('observed')} where state_id = ?", (status.state.state_id,))
    for table in ("run_outcomes", "plan_changes", "plan_events"):
        store.warehouse.execute(f"delete from {store.table(table)} where {plans}", params)


def compact(store: Store) -> None:
    """Once a day, whichever runner comes first. A table that another command is writing waits for the next day."""
    now = datetime.now(UTC)
    with suppress(WarehouseError):
        notes = Notes(store, "store")
        if "compacted" in notes and now - datetime.fromisoformat(notes["compacted"]) < _COMPACT_EVERY:
            return
        notes["compacted"] = now.isoformat()
        for name in _GROWING:
            with suppress(WarehouseError):
                store.warehouse.compact(store.table(name))


def _upkeep(name: str, state: SyncState, **changed: Any) -> Event:
    return Event("upkeep", name, state=replace(state, event_number=state.event_number + 1, **changed))


def count_history(store: Store, name: str) -> dict[str, int]:
    counts = (
        f"(select count(*) from {store.table(f'latest_{kind}')} where sync_name = ?) as {kind}"
        for kind in ("runs", "plans")
    )
    return store.warehouse.query(f"select {', '.join(counts)}", (name, name))[0]
