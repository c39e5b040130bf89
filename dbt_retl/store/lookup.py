"""Finds one row of a sync in the stored tables, by its primary key or by a match value that it has or had.

No index helps, as one would slow every first load. So each table is scanned once with a cheap test, a second time
only where that may have missed something, and all else is read by plan and position.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from dbt_retl import exact_json
from dbt_retl.store.corrections import REPAIR
from dbt_retl.store.keys import key_spellings, row_condition
from dbt_retl.store.rows import SyncState, SyncStatus
from dbt_retl.store.store import Store, marks
from dbt_retl.warehouses.base import Row

_MOST_HITS = 200
_IN_A_STATEMENT = 500
_CHANGE = (
    "state_id, plan_id, seq, op, primary_key, record_key, match_value, previous_match, "
    "change_id, destination_id, error, present, in_doubt, attempts, fields is null as is_removal"
)
_RECORD = (
    "record_key, primary_key, match_value, status, present, in_doubt, attempts, fields, error, destination_id, "
    "run_id, updated_at, version"
)
T = TypeVar("T")


class PlanKey(NamedTuple):
    state_id: str
    """Some warehouses skip the other syncs' changes by it."""
    plan_id: str


@dataclass
class StoredRow:
    primary_key: str | None
    other_keys: list[str] = field(default_factory=list)
    """Other rows that have or had the value, the newest first."""
    changes: list[Row] = field(default_factory=list)
    """Without their fields, which can be large."""
    merged: list[Row] = field(default_factory=list)


def in_parts(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """So that no statement has more parameters than a warehouse takes."""
    return (values[start : start + _IN_A_STATEMENT] for start in range(0, len(values), _IN_A_STATEMENT))


def find_row(store: Store, status: SyncStatus, value: str) -> StoredRow | None:
    """A primary key counts before a match value, and of the rows that had a match value, the last to have it."""
    plans, keys = _plans(store, status), key_spellings(value)
    identities = [known.record_identity for known in (status.plan, status.state) if known and known.record_identity]
    where, params = row_condition(store, value, identities)
    order, params = f"order by case when primary_key in ({marks(keys)}) then 0 else 1 end", [*params, *keys]

    def search(among: Sequence[PlanKey]) -> list[Row]:
        return changes_where(store, among, where, params, f"{order}, plan_id desc, seq desc limit {_MOST_HITS}")

    unsearched = _merged_first_load(status, plans)
    changes = search([plan for plan in plans if plan not in unsearched])
    merged = _merged_where(store, status, where, params, f"{order}, updated_at desc limit {_MOST_HITS}")
    if not (changes or merged):
        changes, unsearched = search(unsearched), []
    heeds_case, member = not (status.state and status.state.case_insensitive), exact_json.dumps(value)

    def rank(hit: Row) -> tuple[Any, ...]:
        is_exact = heeds_case and member in (hit["match_value"] or "")
        seen_at = hit.get("updated_at") or plans[PlanKey(hit["state_id"], hit["plan_id"])]
        return hit["primary_key"] in keys, is_exact, seen_at, not hit.get("is_removal")

    owners = list(dict.fromkeys(hit["primary_key"] for hit in sorted(changes + merged, key=rank, reverse=True)))
    if not owners:
        return None
    key, is_whole = owners[0], max(len(changes), len(merged)) < _MOST_HITS
    changes, merged = ([hit for hit in hits if hit["primary_key"] == key] for hits in (changes, merged))
    found = StoredRow(key, list(filter(None, owners[1:])), changes, merged)
    if key and not (key in keys and is_whole):
        _add_the_rest(store, status, list(plans), found)
    elif key:
        found.changes += changes_where(store, unsearched, "primary_key = ?", [key])
    return found


def _merged_first_load(status: SyncStatus, plans: Iterable[PlanKey]) -> list[PlanKey]:
    """It is searched last: what it wrote is in the records, or in the later change that renamed or deleted it."""
    state = status.state
    if not (state and _has_merged(state)) or (status.plan and status.plan.is_first):
        return []
    return [plan for plan in plans if plan.plan_id == state.state_id]


def _add_the_rest(store: Store, status: SyncStatus, plans: Sequence[PlanKey], found: StoredRow) -> None:
    """What the row has under its other match values."""
    # In a first plan a valid row has no other change.
    firsts = {status.state.state_id, status.state.first_plan_id} if status.state else {p.plan_id for p in plans}
    known = [change for change in found.changes if change["plan_id"] in firsts and change["op"] != "invalid"]
    rest = [plan for plan in plans if plan.plan_id not in {change["plan_id"] for change in known}]
    found.changes = known + changes_where(store, rest, "primary_key = ?", [found.primary_key])
    held = {record["record_key"] for record in found.merged}
    if not held or any(not held & {change["record_key"], change["folded_key"]} for change in found.changes):
        found.merged = _merged_where(store, status, "primary_key = ?", [found.primary_key], f"limit {_MOST_HITS}")


def _plans(store: Store, status: SyncStatus) -> dict[PlanKey, datetime]:
    """The newest plan and those that a run has sent, with when each was made."""
    newest = status.plan
    plans = {PlanKey(newest.state_id, newest.plan_id): newest.planned_at} if newest and newest.changes else {}
    if not status.state:
        return plans
    ours, owner = store.events_of([status.sync_name])
    rows = store.warehouse.query(
        f"select state_id, plan_id, planned_at from {store.table('plan_events')} where changes > 0 and plan_id in "
        f"(select plan_id from {store.table('run_events')} where {ours} and (claimed or triggered_by = ?))",
        [*owner, REPAIR],
    )
    return {PlanKey(row["state_id"], row["plan_id"]): row["planned_at"] for row in rows} | plans


def changes_where(
    store: Store, plans: Sequence[PlanKey], where: str, params: Sequence[Any], rest: str = ""
) -> list[Row]:
    """The plans are named outright, so that a small sync is not slowed by a large one beside it."""
    columns, rows = f"{_CHANGE}, {store.warehouse.folded('record_key')} as folded_key", []
    for part in in_parts(plans):
        states = sorted({plan.state_id for plan in part})
        rows += store.warehouse.query(
            f"select {columns} from {store.table('plan_changes')} "
            f"where state_id in ({marks(states)}) and plan_id in ({marks(part)}) and ({where}) {rest}",
            [*states, *(plan.plan_id for plan in part), *params],
        )
    return rows


def _has_merged(state: SyncState) -> bool:
    return state.merged_through > state.starts_after


def _merged_where(store: Store, status: SyncStatus, where: str, params: Sequence[Any], rest: str) -> list[Row]:
    state = status.state
    if not (state and _has_merged(state)):
        return []
    return store.warehouse.query(
        f"select {_RECORD} from {store.table('merged_records')} where state_id = ? and ({where}) "
        f"and version > {state.starts_after:d} and version <= {state.merged_through:d} {rest}",
        [state.state_id, *params],
    )
