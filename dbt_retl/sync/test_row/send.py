"""Sends one row, under a run's lock, guards and checks. A pending row is also recorded as in any run."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from uuid import uuid4

from dbt_retl.delivery.dispatcher import Dispatcher
from dbt_retl.delivery.sender import with_retries
from dbt_retl.destinations.api import Call, Reply
from dbt_retl.destinations.changes import Outcome, Record
from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.store import Event, Store
from dbt_retl.sync import binding, guards
from dbt_retl.sync.compatibility import preflight
from dbt_retl.sync.options import ExpectedPlan, RunOptions
from dbt_retl.sync.order import Order
from dbt_retl.sync.result import SyncResult
from dbt_retl.sync.run import RunContext
from dbt_retl.sync.run_many import run_syncs
from dbt_retl.sync.send import AdmittedPlan, send_models_plan
from dbt_retl.sync.test_row.choose import delivered_change, delivered_keys, pending_change
from dbt_retl.sync.test_row.result import Exchange, RowTest
from dbt_retl.warehouses.base import Lock


def send_test_row(
    project: ProjectFiles, store: Store, sync: Sync, key: str | None, cancel: threading.Event | None = None
) -> tuple[RowTest, SyncResult]:
    """Raises `Refused` as a run would, and `ConfigError` if there is no row to send."""
    order = Order(project.manifest.syncs)
    if sync.name in order.disabled:
        raise ConfigError(f"{sync.location}: {order.disabled[sync.name]}, so nothing is sent. Enable it first.")
    order.check(sync.name)
    preflight(project, sync)
    if sync.mode.rewrites:
        raise ConfigError(
            f"{sync.location}: a full refresh of one row would drop all the others. Try `dbt-retl run --dry-run`."
        )
    plan, run_id = guards.admit(project, sync, store.status(sync.name), store), str(uuid4())
    pending = pending_change(project, store, sync, plan, key)
    change = pending or delivered_change(store, sync, plan, delivered_keys(project, store, sync, key), run_id)
    if change is None:
        lacks = "no row to send was found" if key is None else "no pending or delivered row has that key"
        raise ConfigError(
            f"{sync.location}: {lacks}. Pass --key a `primary_key` that retl_records or {sync.name}__inserts shows."
        )
    expected = ExpectedPlan(guards.Refused("a newer plan has just been made. Try again."), only=plan.plan_id)
    options = RunOptions("test", only=change.seq, expected_plans={sync.name: expected}, run_id=run_id)
    test = RowTest(change, repeat=pending is None)
    [result] = run_syncs(RunContext(project, store, options, send=partial(_send, test)), [sync], cancel=cancel)
    return test, result


def _send(test: RowTest, admitted: AdmittedPlan) -> None:
    def watch(call: Call, reply: Reply) -> None:
        # A request for a token counts as a read.
        if not call.reads:
            test.exchanges.append(Exchange.of(call, reply, admitted.connection.destination.settings))

    test.before = _read(test, admitted.connection, after=False)
    admitted.connection.session.watch = watch
    if test.repeat:
        _repeat(test, admitted)
    else:
        send_models_plan(admitted)
        test.outcome = _recorded(test, admitted)
    if test.outcome and test.outcome.status == "succeeded":
        test.after = _read(test, admitted.connection, after=True)


def _read(test: RowTest, connection: binding.Connection, after: bool) -> Sequence[Record] | None:
    destination, session = connection.destination, connection.session
    if not destination.can_read() or session.stop.is_set():
        return None
    change = test.change._replace(former_json=None) if after else test.change
    names = list(destination.sync.fields)
    try:
        records = with_retries(session, lambda: destination.read([change], names))[0]
    except RetlError as error:
        test.notes.append(f"The record could not be read {'back' if after else 'first'}: {error}")
        return None
    return [Record(found.id, {name: found.fields[name] for name in names if name in found.fields}) for found in records]


def _recorded(test: RowTest, admitted: AdmittedPlan) -> Outcome | None:
    store, result = admitted.store, admitted.result
    rows = store.warehouse.query(
        f"select status, error, coalesce(destination_ids, destination_id) as id from {store.table('run_outcomes')} "
        "where plan_id = ? and run_id = ? and status not in ('sending', 'already_delivered', 'in_doubt')",
        (admitted.plan.plan_id, result.run_id),
    )
    if rows:
        return Outcome((test.change,), rows[0]["status"], rows[0]["error"], rows[0]["id"])
    if result.completed:
        result.end("blocked", "another run has just delivered that row. Try again.")
    return None


def _repeat(test: RowTest, admitted: AdmittedPlan) -> None:
    """Leaves the state alone: whatever becomes of it, the record holds no other values than before."""
    sync, plan, result, connection = admitted.sync, admitted.plan, admitted.result, admitted.connection
    # Read again under the lock, so that older values never overwrite newer ones.
    if delivered_change(admitted.store, sync, plan, [test.change.primary_key], result.run_id) != test.change:
        raise guards.Refused("another run has just changed that row. Try again.")
    shape = replace(binding.shape_of(sync, connection.destination, result, plan), only_changed=False)
    try:
        Dispatcher(connection.destination, connection.session, shape, _OneOutcome(test, admitted.lock)).run(
            [[test.change]], 1
        )
    except RetlError as error:
        result.fail(error)
    else:
        status, cause = (test.outcome.status, test.outcome.error) if test.outcome else ("", None)
        result.count("update", "rejected" if status == "waiting" else status, 1)
        result.end("failed" if result.failed else "succeeded", cause if result.failed else None)
    admitted.append(Event("ended", sync.name, result))


class _OneOutcome:
    def __init__(self, test: RowTest, lock: Lock) -> None:
        self._test = test
        self.tick = self.before_commit = lock.confirm

    def record(self, outcome: Outcome) -> None:
        if outcome.changes and outcome.status != "unanswered":
            self._test.outcome = outcome

    def sending(self, seq: int) -> None:
        self.tick()
