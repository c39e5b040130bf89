"""Reads the audit for people. Every result is bounded, however large the sync."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from dbt_retl.errors import ConfigError
from dbt_retl.project.manifest import Manifest
from dbt_retl.store.pending import affordable, even_step, pending_sql
from dbt_retl.store.rows import Plan, Run, SyncStatus, from_row
from dbt_retl.store.store import Store, marks
from dbt_retl.warehouses.base import Row

ERROR_CHARS = 500
"""Errors are told apart by this much of their text."""
_WIDEST_SAMPLE = 100_000
_FAILED = "status in ('rejected', 'invalid')"
_SAMPLE = (
    "run_id, recorded_at, primary_key, match_value, op, status, error, "
    f"length(fields) > {_WIDEST_SAMPLE} or length(previous_fields) > {_WIDEST_SAMPLE} as too_wide, "
    f"case when length(fields) <= {_WIDEST_SAMPLE} then fields end as fields, "
    f"case when length(previous_fields) <= {_WIDEST_SAMPLE} then previous_fields end as previous_fields"
)


@dataclass(frozen=True)
class DriftCheck:
    state_id: str
    run_id: str
    checked_at: datetime
    edited: int
    missing: int
    findings: int
    """A record has one for each field that was edited."""


def pending_renames(store: Store) -> dict[str, str]:
    """From old name to new. Until its next run, a renamed sync's rows and history stand under its old name."""
    return {status.former_name: name for name, status in store.statuses().items() if status.former_name}


class Audit:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store = store
        self._query = store.warehouse.query
        self._nodes = manifest.nodes
        self.has_records = "model.dbt_retl.retl_records" in self._nodes

    def view(self, name: str) -> str:
        node = self._nodes.get(f"model.dbt_retl.{name}")
        if node is None:
            raise ConfigError(f"The model {name} of the package dbt_retl is disabled. Enable it and run `dbt build`.")
        return str(node["relation_name"])

    def stored_name(self, sync: str) -> str:
        """The name that the audit has for the sync, which the methods here take. See `pending_renames`."""
        return self.store.status(sync).former_name or sync

    def runs(self, sync: str, most: int) -> list[Run]:
        """The newest, oldest first."""
        sql = f"select * from {self.store.table('latest_runs')} where sync_name = ? order by started_at desc"
        return [from_row(Run, row) for row in reversed(self._query(f"{sql} limit {most:d}", (sync,)))]

    def last_succeeded(self) -> dict[str, datetime]:
        """By sync."""
        rows = self._query(
            f"select sync_name, max(started_at) as started_at from {self.store.table('latest_runs')} "
            "where status = 'succeeded' and claimed group by sync_name"
        )
        return {row["sync_name"]: row["started_at"] for row in rows}

    def row_counts(self, status: SyncStatus) -> dict[str, int]:
        """Each row counts once, as `failed`, else as `pending`, else as `confirmed`. Some are also `in_doubt`.

        A row has two records while a change of its match value is rejected. One that has left the model counts only
        while its delete is pending.
        """
        counts = self._query(
            f"""select
                sum(case when rejected + invalid + waiting = 0 then 1 else 0 end) as confirmed,
                sum(case when rejected + invalid = 0 then greatest(planned_invalid, least(waiting, 1)) else 0 end)
                    as pending,
                sum(greatest(invalid, least(rejected, 1))) as failed, sum(in_doubt) as in_doubt
            from (
                select
                    sum(case when status = 'rejected' then 1 else 0 end) as rejected,
                    sum(case when status = 'invalid' then 1 else 0 end) as invalid,
                    sum(case when status <> 'succeeded' then 1 else 0 end) as waiting,
                    sum(case when status = 'planned invalid' then 1 else 0 end) as planned_invalid,
                    max(case when status = 'in_doubt' then 1 else 0 end) as in_doubt
                from (
                    select primary_key, status from {self.store.table("records")}
                    where state_id = ? and op not in ('release', 'forgotten') and status <> 'invalid'
                    union all
                    select primary_key, status from {self.view("retl_records")}
                    where sync_name = ? and status = 'invalid'
                    union all
                    select primary_key, 'planned ' || op from ({pending_sql(self.store)}) as pending
                ) as known group by primary_key
            ) as by_row""",
            (
                status.state.state_id if status.state else "",
                self.stored_name(status.sync_name),
                status.plan.plan_id if status.plan else "",
            ),
        )
        return {name: int(rows or 0) for name, rows in counts[0].items()}

    def failures(self, syncs: Sequence[str], each: int, most: int) -> list[Row]:
        """Up to `each` failed records of every error, with its number of `copies`, and `most` a sync in all.

        Each also has its sync's totals: `rejected`, `invalid` and `parked`.
        """
        same = f"partition by sync_name, status, substring(error, 1, {ERROR_CHARS})"
        totals = {"rejected": "status = 'rejected'", "invalid": "status = 'invalid'", "parked": "f.parked"}
        sums = (
            f"sum(case when {test} then 1 else 0 end) over (partition by sync_name) as {name}"
            for name, test in totals.items()
        )
        return self._query(
            "select * from (select counted.*, row_number() over (partition by sync_name order by copies desc, "
            "status, error, place) as turn from (select sync_name, status, run_id, primary_key, match_value, "
            f"updated_at as recorded_at, substring(error, 1, {ERROR_CHARS}) as error, "
            f"count(*) over ({same}) as copies, "
            f"{', '.join(sums)}, row_number() over ({same} order by primary_key) as place "
            f"from {self.view('retl_records')} as f where sync_name in ({marks(syncs)}) and {_FAILED}) as counted "
            f"where place <= {each:d}) as ranked where turn <= {most:d} order by sync_name, turn",
            syncs,
        )

    def failures_among(self, sync: str, keys: Sequence[str]) -> dict[str, Row]:
        """By primary key, the `status`, `error` and `recorded_at` of those rows that stand failed."""
        rows = self._query(
            f"select primary_key, status, substring(error, 1, {ERROR_CHARS}) as error, updated_at as recorded_at "
            f"from {self.view('retl_records')} where sync_name = ? and {_FAILED} "
            f"and primary_key in ({marks(keys)}) order by updated_at",
            (sync, *keys),
        )
        return {row["primary_key"]: row for row in rows}

    def failed_attempts(self, sync: str, failures: Sequence[Row], each: int) -> list[Row]:
        """What was tried for those records, unless it has been pruned. Invalid rows can share a key."""
        runs = list({row["run_id"] for row in failures})
        keys = list({row["primary_key"] or "" for row in failures})
        same = f"run_id, primary_key, substring(error, 1, {ERROR_CHARS})"
        return self._query(
            f"select * from (select {_SAMPLE}, row_number() over (partition by {same} order by change_id) as place "
            f"from {self.view('retl_changelog')} where sync_name = ? and {_FAILED} and run_id in ({marks(runs)}) "
            f"and coalesce(primary_key, '') in ({marks(keys)})) as ranked where place <= {each:d} order by place",
            (sync, *runs, *keys),
        )

    def delivered(self, run: Run, most: int) -> list[Row]:
        """Some of the changes that the run delivered. Sorting them would read them all."""
        return self._query(
            f"select {_SAMPLE} from {self.view('retl_changelog')} "
            f"where plan_id = ? and run_id = ? and status = 'succeeded' limit {most:d}",
            (run.plan_id, run.run_id),
        )

    def drift_checks(self) -> dict[str, DriftCheck]:
        """By state, the newest."""
        observed = self.store.table("observed")
        rows = self._query(
            "select k.state_id, k.run_id, k.recorded_at as checked_at, count(d.record_key) as findings, "
            "count(distinct case when d.field is not null then d.record_key end) as edited, "
            "count(case when d.field is null then d.record_key end) as missing "
            f"from {observed} as k left join (select * from {observed} where kind = 'drift') as d "
            "on d.state_id = k.state_id and d.run_id = k.run_id where k.kind = 'checked' "
            "group by k.state_id, k.run_id, k.recorded_at order by k.recorded_at"
        )
        return {row["state_id"]: from_row(DriftCheck, row) for row in rows}

    def is_repaired(self, check: DriftCheck, rewrites: bool) -> bool:
        """A repair is a run under the check's own ID. A full refresh is repaired by any later run."""
        which, value = ("claimed and started_at > ?", check.checked_at) if rewrites else ("run_id = ?", check.run_id)
        sql = (
            f"select run_id from {self.store.table('run_events')} where state_id = ? and {which} "
            "and status = 'succeeded' and skipped + rejected + invalid = 0 limit 1"
        )
        return bool(self._query(sql, (check.state_id, value)))

    def drift_findings(self, check: DriftCheck, most: int) -> list[Row]:
        """A record that is missing has no `field`."""
        values = (f"substring({name}, 1, {_WIDEST_SAMPLE}) as {name}" for name in ("expected", "found"))
        return self._query(
            f"select primary_key, record_key, field, {', '.join(values)} from {self.store.table('observed')} "
            "where state_id = ? and run_id = ? and kind = 'drift' "
            f"order by length(primary_key), primary_key, field limit {most:d}",
            (check.state_id, check.run_id),
        )

    def pending_sizes(self, plan: Plan, rewrites: bool) -> list[Row]:
        """`changes` and their `characters` of JSON, for each `op` that goes to the destination."""
        return self._query(
            "select op, count(*) as changes, sum(length(match_value) + coalesce(length(fields), 0)) as characters "
            f"from ({pending_sql(self.store, rewrites)}) as pending "
            "where op in ('insert', 'update', 'delete', 'clear') group by op",
            (plan.plan_id,),
        )

    def pending_updates(self, plan: Plan, updates: int, most: int) -> list[Row]:
        """All of the `updates` that are pending, or up to `most` from evenly across them."""
        most = affordable(plan, most)
        step = even_step(updates, most)
        return self._query(
            f"select op, fields, previous_fields from ({pending_sql(self.store)}) as pending "
            f"where op = 'update' and mod(seq, {step}) = 0 limit {most:d}",
            (plan.plan_id,),
        )
