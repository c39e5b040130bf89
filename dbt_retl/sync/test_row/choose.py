"""Chooses the one row that `dbt-retl test` sends."""

from collections.abc import Sequence

from dbt_retl import exact_json
from dbt_retl.destinations.changes import Change
from dbt_retl.errors import ConfigError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.keys import key_spellings
from dbt_retl.store.pending import pending_changes, pending_sql
from dbt_retl.store.rows import Plan
from dbt_retl.store.store import Store, marks
from dbt_retl.sync import guards
from dbt_retl.warehouses.model import ModelTable

_SAMPLE_ROWS = 50


def _among(keys: Sequence[str]) -> str:
    return f"primary_key in ({marks(keys)})"


def pending_change(project: ProjectFiles, store: Store, sync: Sync, plan: Plan, key: str | None) -> Change | None:
    """Without a key it is never a delete, and an update if there is one, since that tries the match."""
    keys = [] if key is None else key_spellings(key)
    wanted = _among(keys) if keys else "op in ('insert', 'update')"
    rows = store.warehouse.query(
        f"select seq, op, error from ({pending_sql(store)}) as pending where {wanted} order by "
        "case op when 'update' then 1 when 'insert' then 2 when 'invalid' then 3 else 4 end, attempts, seq limit 1",
        (plan.plan_id, *keys),
    )
    if not rows:
        return None
    if rows[0]["op"] == "invalid":
        raise ConfigError(f"{sync.location}: that row is invalid: {rows[0]['error']}. Mend it, or choose another.")
    if rows[0]["op"] not in ("insert", "update"):
        try:
            guards.check_brakes(project, store, sync, plan)
        except guards.Refused as held:
            raise guards.Refused(f"a test sends no {rows[0]['op']} of a held plan: {held}", "held") from None
    [[change]] = pending_changes(store, plan, None, previous=True, must_exist=False, only=rows[0]["seq"])
    return change


def delivered_keys(project: ProjectFiles, store: Store, sync: Sync, key: str | None) -> list[str]:
    """The stored keys among which to look for a row to send again."""
    block = sync.block
    if not sync.mode.updates:
        lacks = "no row with that key is pending" if key is not None else "no write is pending"
        remedy = "Name a pending delete with --key." if not sync.mode.events else "Add a row and build."
        raise ConfigError(f"{sync.location}: {lacks}, and the mode {block.mode} sends no row twice. {remedy}")
    if key is not None:
        return key_spellings(key)
    # From the model, as the state also holds rows that have left it, whose records may have been erased.
    table = ModelTable.of_sync(store.warehouse, project.manifest, sync)
    columns = [table.find(column) or "" for column in block.primary_key]
    rows = table.sample(columns, _SAMPLE_ROWS) if all(columns) else []
    texts = [str(row[0]) if len(row) == 1 else exact_json.dumps(list(row)) for row in rows]
    return [spelling for text in texts for spelling in key_spellings(text)]


def delivered_change(store: Store, sync: Sync, plan: Plan, keys: Sequence[str], run_id: str) -> Change | None:
    """An update to the values that the destination has confirmed."""
    if not keys:
        return None
    rows = store.warehouse.query(
        f"select primary_key, match_value, fields from {store.table('records')} where state_id = ? and {_among(keys)} "
        "and status = 'succeeded' and present and fields is not null order by version desc, primary_key limit 1",
        (plan.state_id, *keys),
    )
    if not rows:
        return None
    row = rows[0]
    # A row that has left the model keeps the fields of an older mapping.
    fields = {name: value for name, value in exact_json.loads(row["fields"]).items() if name in plan.kinds}
    return Change(
        seq=0,
        change_id=f"test-{run_id}",
        op="update",
        primary_key=row["primary_key"],
        match_json=row["match_value"],
        payload=exact_json.dumps(fields),
        must_exist=sync.mode.on_new == "update",
    )
