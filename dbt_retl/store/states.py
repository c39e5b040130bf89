"""Statements on a sync's state as a whole, for resets. Each step is safe to repeat after a crash."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dbt_retl.errors import WarehouseError
from dbt_retl.store.rows import SyncState
from dbt_retl.store.store import Store, marks
from dbt_retl.store.upkeep import RECORD_COLUMNS

# Triggers and alerts name their notes `<sync>/...`.
_NAMED_FOR = "(topic in ('triggers', 'alerts') and substring(name, 1, ?) = ?)"


def _state_ids(store: Store, name: str) -> list[str]:
    """The sync's state, and any that it had before it adopted that one."""
    ours, params = store.events_of([name])
    sql = f"select distinct state_id from {store.table('run_events')} where {ours} and state_id is not null"
    return [state_id for (state_id,) in store.warehouse.fetch(sql, params)[1]]


def _rows_of(store: Store, name: str, state_ids: Sequence[str]) -> Iterator[tuple[str, str, list[Any]]]:
    """Each table, and the condition on it. The events of runs come last, as they say that the state is there."""
    ids = [*state_ids] or [""]
    of_states, (named, params) = f"state_id in ({marks(ids)})", store.events_of([name])
    ours, params = f"{of_states} or {named}", [*ids, *params]
    yield "plan_changes", f"plan_id in (select plan_id from {store.table('plan_events')} where {ours})", params
    yield "plan_events", ours, params
    for table in ("run_outcomes", "merged_records", "observed"):
        yield table, of_states, ids
    memos = [f"memo:{state_id}" for state_id in ids]
    yield "notes", f"topic in ({marks(memos)}) or {_NAMED_FOR}", [*memos, len(name) + 1, f"{name}/"]
    yield "run_events", ours, params


def remove(store: Store, name: str, more_state_ids: Sequence[str] = ()) -> None:
    for table, where, params in _rows_of(store, name, sorted({*_state_ids(store, name), *more_state_ids})):
        store.warehouse.execute(f"delete from {store.table(table)} where {where}", params)


def copy(source: Store, store: Store, name: str) -> None:
    state_ids = _state_ids(source, name)
    # A copy that was cut short has left rows that no event here leads to.
    remove(store, name, state_ids)
    for table, where, params in _rows_of(source, name, state_ids):
        sql = f"insert into {store.table(table)} select * from {source.table(table)} where {where}"
        store.warehouse.execute(sql, params)


def drop_records(store: Store, state_id: str, *, through: int) -> None:
    sql = f"delete from {store.table('merged_records')} where state_id = ? and version <= ?"
    store.warehouse.execute(sql, (state_id, through))


def overlay_records(store: Store, source: SyncState, state: SyncState) -> None:
    """Puts one state's records over another's, which must be merged, and hands over what it read."""
    table, records = store.table("merged_records"), f"{store.table('records')} where state_id = ?"
    store.warehouse.execute(
        f"delete from {table} where state_id = ? and record_key in (select record_key from {records})",
        (state.state_id, source.state_id),
    )
    rest = RECORD_COLUMNS.removeprefix("state_id, version, written_version, ")
    store.warehouse.execute(
        f"insert into {table} ({RECORD_COLUMNS}) "
        f"select ?, {state.merged_through}, {state.merged_through}, {rest} from {records}",
        (state.state_id, source.state_id),
    )
    sql = f"update {store.table('observed')} set state_id = ? where state_id = ?"
    store.warehouse.execute(sql, (state.state_id, source.state_id))


def rename_notes(store: Store, old: str, new: str) -> None:
    sql = f"update {store.table('notes')} set name = ? || substring(name, {len(old) + 1}) where {_NAMED_FOR}"
    store.warehouse.execute(sql, (new, len(old) + 1, f"{old}/"))


@dataclass(frozen=True)
class StateElsewhere:
    schema: str
    sync_name: str
    target: str | None
    account: str | None


def other_stores(store: Store, database: str | None = None) -> Iterator[Store]:
    """Those in the other schemas of a database, by default its own."""
    home, quote = store.home, store.warehouse.quote
    for found_in, schema in store.warehouse.schemas_with(database or home["database"], "_retl_format"):
        if (found_in.lower(), schema.lower()) != (home["database"].lower(), home["schema"].lower()):
            relation = f"{quote(found_in)}.{quote(schema)}.retl_runs"
            yield Store(store.warehouse, {"database": found_in, "schema": schema, "relation_name": relation})


def states_elsewhere(store: Store) -> list[StateElsewhere]:
    return [state for other in other_stores(store) for state in states_in(other)]


def states_in(store: Store) -> list[StateElsewhere]:
    try:
        return [StateElsewhere(store.home["schema"], *row) for row in _accounts(store)]
    except WarehouseError:
        # It may be another team's, which this login cannot read.
        return []


def _accounts(store: Store) -> list[tuple[str, str | None, str | None]]:
    try:
        return store.warehouse.fetch(f"select sync_name, target, account from {store.table('sync_states')}")[1]
    except WarehouseError:
        format_1 = store.warehouse.fetch(f"select sync_name, details from {store.table('syncs')}")[1]
        details = {name: json.loads(text) for name, text in format_1}
        return [(name, each.get("origin", {}).get("target"), each.get("account")) for name, each in details.items()]
