"""The plans that the runner makes itself, in the warehouse: to undo a run, and to repair drift."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from dbt_retl.store.observed import originals_sql, settled_params, settled_records_sql
from dbt_retl.store.pending import change_id_sql
from dbt_retl.store.rows import Plan, Run, SyncState, from_row
from dbt_retl.store.store import COVERS, Store
from dbt_retl.warehouses.base import Row

REPAIR = "drift --repair"
"""The `triggered_by` of a repair."""
_COLUMNS = (
    "op, record_key, primary_key, match_value, old_keys, fields, previous_fields, saved_fields, destination_id, "
    "present, in_doubt, key_contested"
)


def find_runs(store: Store, run_id: str) -> list[Run]:
    """One for each sync that the command sent a plan of. A repair sends one without claiming it."""
    sql = f"select * from {store.table('latest_runs')} where run_id = ? and plan_id is not null"
    runs = [from_row(Run, row) for row in store.warehouse.lookup(sql, (run_id,))]
    sent = [run for run in runs if run.claimed or run.triggered_by == REPAIR]
    return [run for run in sent if run.delivered or run.status != "succeeded"]


def find_plan(store: Store, plan_id: str) -> Plan | None:
    sql = (
        f"select * from {store.table('plan_events')} where plan_id = ? and block is not null order by recorded_at desc"
    )
    return next((from_row(Plan, row) for row in store.warehouse.lookup(sql, (plan_id,))), None)


def _attempted(store: Store, state: SyncState, run: Run, plan: Plan) -> tuple[str, list[object]]:
    """The `seq` of each change that the run wrote or may have written, with what the run learned of it."""
    # A run that died may have written all that it marked as `sending`, unless that was done before it.
    sql = f"""
        select seq, confirmed, absent, unchanged from (
            select
                c.seq,
                max(case when o.is_ours and o.status = 'succeeded' then 1 else 0 end) = 1 as confirmed,
                max(case when o.is_ours and o.in_doubt and o.status <> 'sending' then 1 else 0 end) = 1 as doubted,
                max(case when o.is_ours and o.done and o.absent then 1 else 0 end) = 1 as absent,
                max(case when o.is_ours and o.unchanged then 1 else 0 end) = 1 as unchanged,
                max(case when o.is_ours and o.status <> 'sending' then 1 else 0 end) = 1 as answered,
                max(case when o.is_ours and o.status = 'sending' then o.version end) as marked_in,
                min(case when not o.is_ours and o.done then o.version end) as done_in
            from {store.table("plan_changes")} as c
            inner join (select x.*, x.run_id = ? as is_ours from {store.table("run_outcomes")} as x) as o on {COVERS}
            where c.plan_id = ? and o.version >= ? and c.op <> 'renamed' group by c.seq
        ) as outcomes
        where confirmed or doubted or (? and not answered and coalesce(done_in, marked_in + 1) > marked_in)"""
    return sql, [run.run_id, plan.plan_id, state.starts_after, run.finished_at is None]


def _steps(store: Store, state: SyncState, run: Run, plan: Plan, delete_created: bool) -> tuple[str, list[object]]:
    """Each such change `c`, beside its record as it was read before it, and as the state has it now."""
    changes, records = store.table("plan_changes"), f"(select * from {store.table('records')} where state_id = ?)"
    key = store.warehouse.folded("c.record_key") if state.case_insensitive else "c.record_key"
    removes = "c.op in ('delete', 'clear')"
    attempted, params = _attempted(store, state, run, plan)
    # Undoing the run that made good an unconfirmed first write lets the record go, and leaves the original to put back.
    let_go = "(kept.record_key is null and not t.confirmed and c.previous_fields is null and saved.found is not null)"
    sql = f"""
        select
            c.seq, c.primary_key, c.match_value, c.previous_match, c.fields, c.previous_fields, saved.found,
            {key} as record_key, renamed.record_key as old_key, renamed.match_value as old_match,
            coalesce(kept.destination_id, case when {removes} or not {let_go} then saved.destination_id end)
                as destination_id,
            coalesce(kept.present, false) as present,
            coalesce(kept.in_doubt or kept.fields <> c.fields, false) as in_doubt,
            case
                when {removes} and t.absent then 'nothing'
                when t.unchanged and saved.found is null then 'nothing'
                when {removes} and kept.status = 'succeeded' and kept.op <> 'delete' then 'superseded'
                when not {removes} and coalesce(kept.primary_key, '') <> c.primary_key and not {let_go}
                    then 'superseded'
                when under_old_key.status = 'succeeded' then 'superseded'
                when t.absent and saved.found is null then '{"delete" if delete_created else "created"}'
                when saved.found is null and c.previous_fields is null then 'unknown'
                when c.op = 'delete' then 'recreate'
                else 'restore'
            end as step
        from {changes} as c
        inner join ({attempted}) as t on t.seq = c.seq
        left join ({originals_sql(store)}) as saved on saved.change_id = {change_id_sql(store)}
        left join (
            select * from (
                select seq, record_key, match_value, row_number() over (partition by seq order by
                    case when previous_fields is null then 1 else 0 end, record_key) as age
                from {changes} where plan_id = ? and op = 'renamed') as ranked where age = 1
        ) as renamed on renamed.seq = c.seq
        left join {records} as kept on kept.record_key = {key}
        left join {records} as under_old_key on under_old_key.record_key = renamed.record_key
        where c.plan_id = ? and c.op in ('insert', 'update', 'delete', 'clear')"""
    return sql, [*params, state.state_id, plan.plan_id, state.state_id, state.state_id, plan.plan_id]


class Undo:
    """What a run did to each record, and the `step` that takes it back or says why none does.

    restore, recreate, delete   a change of the undo
    created                     it made the record, and deleting those was not asked for
    unknown                     nothing was read or confirmed before it, or the run died before it said
    superseded                  the record has since been renamed, deleted or put back
    """

    def __init__(self, store: Store, state: SyncState, run: Run, plan: Plan, delete_created: bool) -> None:
        self._store, self._plan = store, plan
        self._sql, self._params = _steps(store, state, run, plan, delete_created)

    def counts(self) -> dict[str, int]:
        sql = f"select step, count(*) from ({self._sql}) as steps where step <> 'nothing' group by step"
        return {step: int(rows) for step, rows in self._store.warehouse.fetch(sql, self._params)[1]}

    def samples(self, rows: int) -> list[Row]:
        """`fields` is what would be put back, and `previous_fields` what the run wrote."""
        return self._store.warehouse.query(
            "select step as op, primary_key, match_value, coalesce(found, previous_fields) as fields, "
            f"fields as previous_fields from ({self._sql}) as steps "
            f"where step in ('restore', 'recreate', 'delete') order by seq limit {rows:d}",
            self._params,
        )

    def write_plan(self) -> Plan:
        """Its `fields` are the state's from before the run, so that a record which the run first wrote is let go of."""
        null = f"cast(null as {self._store.warehouse.text_type})"
        match = "case when step = 'restore' then coalesce(old_match, previous_match, match_value) else match_value end"
        key = "case when step = 'restore' then coalesce(old_key, record_key) else record_key end"
        turn = "case step when 'delete' then 1 when 'restore' then 2 else 3 end"
        numbered, params = _placed(
            self._store,
            f"select * from ({self._sql}) as steps where step in ('restore', 'recreate', 'delete')",
            self._params,
            # On BigQuery a division gives a float, which no window may be partitioned by.
            bucket=f"{turn} * 1000000000000 + seq - mod(seq, 100000)",
            order="seq",
        )
        # The second part is the value that an undone rename leaves.
        select = f"""
            select
                place, case when part = 2 then 'renamed' when step = 'restore' then 'update'
                    when step = 'recreate' then 'insert' else 'delete' end,
                case when part = 2 then record_key else {key} end, primary_key,
                case when part = 2 then match_value else {match} end,
                case when part = 1 and {match} <> match_value then '[' || match_value || ']' end,
                case when part = 1 and step <> 'delete' then previous_fields end, fields,
                case when part = 1 then found else {null} end, case when step <> 'recreate' then destination_id end,
                present and (part = 2 or old_key is null), in_doubt, false
            from ({numbered}) as numbered cross join (select 1 as part union all select 2) as parts
            where part = 1 or (step = 'restore' and old_key is not null)"""
        return _write_plan(self._store, self._plan, select, params)


def write_repair(store: Store, state: SyncState, plan: Plan, check_id: str) -> Plan:
    """An update to the confirmed values, for each record in which the check found drift."""
    null = f"cast(null as {store.warehouse.text_type})"
    numbered, params = _placed(
        store,
        f"select * from ({settled_records_sql(store)}) as r where record_key in "
        f"(select record_key from {store.table('observed')} where state_id = ? and run_id = ? and kind = 'drift')",
        [*settled_params(state, plan), state.state_id, check_id],
        bucket="substring(record_key, 1, 2) || substring(reverse(record_key), 1, 2)",
        order="record_key",
    )
    select = (
        f"select place, 'update', record_key, primary_key, match_value, {null}, fields, fields, {null}, "
        f"destination_id, true, false, false from ({numbered}) as numbered"
    )
    return _write_plan(store, plan, select, params)


def _placed(store: Store, rows: str, params: list[object], bucket: str, order: str) -> tuple[str, list[object]]:
    """Numbers the rows from 1. Where a warehouse has many machines, each bucket is sorted by itself."""
    bucketed = f"(select r.*, {bucket} as bucket from ({rows}) as r)"
    if store.warehouse.cheap_statements:
        return f"select b.*, row_number() over (order by bucket, {order}) as place from {bucketed} as b", params
    sql = f"""
        select b.*, s.rows_before + row_number() over (partition by b.bucket order by {order}) as place
        from {bucketed} as b inner join (
            select bucket, sum(size) over (order by bucket rows unbounded preceding) - size as rows_before
            from (select bucket, count(*) as size from {bucketed} as b group by bucket) as sizes
        ) as s on s.bucket = b.bucket"""
    return sql, [*params, *params]


def _write_plan(store: Store, like: Plan, select: str, params: list[object]) -> Plan:
    """Its row is dated before the plan that it follows from, so that it is never a sync's newest."""
    now, changes = datetime.now(UTC), store.table("plan_changes")
    plan_id = f"{now:%y%m%d%H%M%S}{uuid4().hex[:10]}"
    copied = (
        "sync_name, state_id, invocation_id, model, target, cloud_job_id, cloud_context, block, record_identity, "
        "field_kinds, widest"
    )
    store.warehouse.execute(
        f"insert into {store.table('plan_events')} (plan_id, planned_at, recorded_at, blocked_by, {copied}) "
        f"select ?, ?, ?, 'runner', {copied} from {store.table('plan_events')} where plan_id = ? "
        "and block is not null order by recorded_at desc limit 1",
        (plan_id, like.planned_at - timedelta(milliseconds=1), now, like.plan_id),
    )
    store.warehouse.execute(
        f"insert into {changes} (state_id, plan_id, attempts, seq, {_COLUMNS}) "
        + select.replace("select", "select ?, ?, 0,", 1),
        [like.state_id, plan_id, *params],
    )
    size = "coalesce(length(fields), 0) + coalesce(length(previous_fields), 0) + coalesce(length(saved_fields), 0)"
    sql = f"select op, count(*), max({size}) from {changes} where plan_id = ? and op <> 'renamed' group by op"
    rows = store.warehouse.fetch(sql, (plan_id,))[1]
    counts = {f"{op}s": 0 for op in ("insert", "update", "delete")} | {f"{op}s": int(count) for op, count, _ in rows}
    widest = max((int(width) for *_, width in rows), default=0)
    made = replace(like, plan_id=plan_id, blocked_by="runner", held=None, invalid=0, saw_open_run=False, widest=widest)
    return replace(made, changes=sum(counts.values()), case_insensitive=True, **counts)  # type: ignore[arg-type]
