"""What the check tries, in three dbt commands. Each step goes on from where the last one left off."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dbt_retl.errors import RetlError, WarehouseError
from dbt_retl.store.rows import Plan
from dbt_retl.store.store import Store
from dbt_retl_runner.warehouse_check import column_types
from dbt_retl_runner.warehouse_check.receiver import Receiver
from dbt_retl_runner.warehouse_check.report import Comparison, Step, compare, differs
from dbt_retl_runner.warehouse_check.samples import Sample
from dbt_retl_runner.warehouse_check.scratch import DbtOutcome, RunOutcome, Scratch, results_of

SYNC = "contacts"
_BLOCK = {"mode": "mirror", "match": "email", "fields": ["tier"], "max_failed": 1, "options": {"batch_size": 1}}
A, B, C, D, E, Z = (f"{name}@example.com" for name in "abcdez")
_FIRST_ROWS = [(1, A, "free"), (2, B, "free"), (3, C, "free"), (4, D, "free")]
# 1 changes, 2 leaves, 3 gets a new address, 4 stays, 5 arrives, and 6 has no address.
_NEXT_ROWS = [(1, A, "pro"), (3, Z, "free"), (4, D, "free"), (5, E, "free"), (6, None, "free")]
_RECORDS = "select primary_key, status, fields from {schema}.retl_records where sync_name = '{sync}'"
_EXPECTED_RECORDS = [
    (str(id), "succeeded", f'{{"email":"{email}","tier":"{tier}"}}') if email else (str(id), "invalid", None)
    for id, email, tier in _NEXT_ROWS
]
_AUDIT: dict[str, tuple[str, Sequence[tuple[Any, ...]]]] = {
    "retl_plans": (
        "select status, inserts, updates, deletes, invalid from {schema}.retl_plans where sync_name = '{sync}'",
        [("ready", 4, 0, 0, 0), ("ready", 1, 2, 1, 1)],
    ),
    "retl_runs": (
        "select status, updated, deleted, invalid from {schema}.retl_runs where sync_name = '{sync}'",
        [("interrupted", 0, 0, 0), ("succeeded", 0, 0, 0), ("succeeded", 2, 1, 1)],
    ),
    "retl_changelog": (
        "select primary_key, op, status from {schema}.retl_changelog where sync_name = '{sync}'",
        [
            *((id, "insert", "succeeded") for id in "12345"),
            *((id, "update", "succeeded") for id in "13"),
            ("2", "delete", "succeeded"),
            ("6", None, "invalid"),
        ],
    ),
    "retl_records": (_RECORDS, _EXPECTED_RECORDS),
    "retl_drift": ("select primary_key from {schema}.retl_drift", []),
    "the plan's four views": (
        " union all ".join(
            f"select '{view}' as name, primary_key from {{schema}}.{{sync}}__{view}"
            for view in ("inserts", "updates", "deletes", "invalid")
        ),
        [("inserts", "5"), ("updates", "1"), ("updates", "3"), ("deletes", "2"), ("invalid", "6")],
    ),
}
_RECOVERY_TRIES = 3


class Steps:
    def __init__(self, scratch: Scratch, receiver: Receiver, samples: Sequence[Sample], is_file: bool) -> None:
        self._scratch, self._receiver, self._is_file = scratch, receiver, is_file
        self._types = column_types.ColumnTypes(scratch, receiver, samples)
        self._arrived = receiver.changes[SYNC]
        self._built = DbtOutcome("")
        self._plans: dict[str, Plan] = {}
        scratch.send_to(receiver.url)

    def all(self) -> list[tuple[Step, Callable[[], Iterator[Comparison]]]]:
        return [
            (Step("build", "dbt builds and tests a model, and the package makes its tables and a plan"), self._build),
            (Step("types", "each column type arrives as the expected JSON"), self._column_types),
            (Step("lock", "a second runner sends nothing while the first is sending"), self._lock),
            (Step("crash", "the first is killed in mid-request, and the next run recovers"), self._recover),
            (Step("changes", "an insert, an update, a rename, a delete and an invalid row"), self._changes),
            (Step("audit", "the audit views show all that"), self._audit),
            (Step("merge", "outcomes are merged, and a new plan finds nothing to send"), self._merge),
        ]

    def _write_rows(self, rows: Sequence[tuple[int, str | None, str]]) -> None:
        selects = (
            f"select {id} as id, nullif('{email or ''}', '') as email, '{tier}' as tier" for id, email, tier in rows
        )
        self._scratch.write_model(SYNC, " union all ".join(selects), _BLOCK, tests=["unique"])

    def _plan(self, *command: str) -> None:
        """Raises unless the command gives the sync a new plan that can be sent."""
        before = self._plans.get(SYNC)
        self._built = built = self._scratch.dbt(*command)
        errors = "\n".join(error for name, error in built.errors.items() if name != column_types.SYNC)
        try:
            with self._scratch.store() as store:
                self._plans = store.newest_plans()
        except RetlError as error:
            raise RetlError(f"`dbt {command[0]}` made no plan: {errors or built.output}\nThen: {error}") from None
        plan = self._plans.get(SYNC)
        if plan is None or plan == before or plan.blocked:
            blocked = plan.blocked if plan and plan.blocked_by != "planning" else None
            raise RetlError(f"`dbt {command[0]}` made no plan that can be sent: {errors or blocked or built.output}")

    def _planned(self, what: str, sync: str = SYNC, **expected: int) -> Comparison:
        plan = self._plans[sync]
        found = {"inserts": plan.inserts, "updates": plan.updates, "deletes": plan.deletes, "invalid": plan.invalid}
        return compare(what, dict.fromkeys(found, 0) | expected, found)

    def _build(self) -> Iterator[Comparison]:
        self._write_rows(_FIRST_ROWS)
        self._plan("build")
        for name, error in self._built.errors.items():
            if name != column_types.SYNC:
                yield differs(name, "it is built", error)
        yield self._planned("the first plan", inserts=len(_FIRST_ROWS))

    def _column_types(self) -> Iterator[Comparison]:
        return self._types.compare(self._built, self._plans)

    def _lock(self) -> Iterator[Comparison]:
        plan, receiver = self._plans[SYNC], self._receiver
        receiver.hold(SYNC, 2)
        with self._scratch.start_run([plan]) as first:
            try:
                while not receiver.holding.wait(0.1):
                    if first.process.poll() is not None:
                        raise RetlError(f"the run ended before its second request: {results_of(first, [plan])[SYNC]}")
                second = self._scratch.run(plan)[SYNC]
            finally:
                first.process.kill()
        receiver.released.set()
        # A file cannot even be opened by a second process.
        yield _ended("the second runner", "not started" if self._is_file else "busy", second)
        yield compare("changes that the second runner sent", 0, len(self._arrived) - 2)

    def _recover(self) -> Iterator[Comparison]:
        # A renewal that was in flight at the kill can land after its lease is deleted.
        for _ in range(_RECOVERY_TRIES):
            with self._scratch.store() as store:
                store.warehouse.execute(f"delete from {store.table('leases')} where true")
            if (ran := self._scratch.run(self._plans[SYNC])[SYNC]).status != "busy":
                break
        yield _ended("the next run", "succeeded", ran)
        ids = {(change["match"]["email"], change["change_id"]) for change in self._arrived}
        yield compare("the rows that arrived, each with one change_id", [A, B, C, D], sorted(email for email, _ in ids))
        unanswered = [change for change in self._arrived if change == self._arrived[1]]
        yield compare("times that the unanswered change arrived", 2, len(unanswered))

    def _changes(self) -> Iterator[Comparison]:
        self._write_rows(_NEXT_ROWS)
        self._plan("build", "--select", SYNC)
        yield self._planned("the plan", inserts=1, updates=2, deletes=1, invalid=1)
        self._arrived.clear()
        yield _ended("the run", "succeeded", self._scratch.run(self._plans[SYNC])[SYNC])
        expected = [
            ("delete", B, None),
            ("update", A, {"email": A, "tier": "pro"}),
            ("update", C, {"email": Z, "tier": "free"}),
            ("insert", E, {"email": E, "tier": "free"}),
        ]
        found = [(change["op"], change["match"]["email"], change.get("fields")) for change in self._arrived]
        yield compare("what arrived", expected, found)

    def _audit(self) -> Iterator[Comparison]:
        with self._scratch.store() as store:
            for name, (sql, expected) in _AUDIT.items():
                yield _rows(store, name, sql, expected)

    def _merge(self) -> Iterator[Comparison]:
        with self._scratch.runner("prune", SYNC) as prune:
            _, stderr = prune.output()
        if prune.process.returncode:
            raise RetlError(f"`dbt-retl prune` failed: {stderr.strip()}")
        types = [column_types.SYNC] if self._types.went_together else []
        self._plan("run-operation", "retl_plan", "--args", f"{{sync: [{', '.join([SYNC, *types])}]}}")
        yield self._planned("the plan after the merge", invalid=1)
        for name in types:
            yield self._planned("the plan of the unchanged types", name, invalid=self._types.invalid_rows)
        with self._scratch.store() as store:
            state = store.status(SYNC).state
            yield compare("plans that are left to merge", 0, len(state.plans_to_merge) if state else None)
            yield _rows(store, "retl_records after the merge", _RECORDS, _EXPECTED_RECORDS)


def _ended(what: str, status: str, ran: RunOutcome) -> Comparison:
    return Comparison(what, status, status, True) if ran.status == status else differs(what, status, str(ran))


def _rows(store: Store, what: str, sql: str, expected: Sequence[tuple[Any, ...]]) -> Comparison:
    try:
        _, rows = store.warehouse.fetch(sql.format(schema=store.schema, sync=SYNC))
    except WarehouseError as error:
        return differs(what, "its rows", str(error))
    return compare(what, sorted(expected, key=str), sorted(map(tuple, rows), key=str))
