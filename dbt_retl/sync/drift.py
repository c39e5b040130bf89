"""Reads a sync's records back, lists those that were edited or are missing, and sends just those again."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime

from dbt_retl.delivery.shaping import Shape
from dbt_retl.errors import RetlError
from dbt_retl.project.manifest import Sync
from dbt_retl.store.corrections import REPAIR, write_repair
from dbt_retl.store.observed import Observation, ObservedWriter, drop_older_checks, settled_records
from dbt_retl.store.rows import Plan, SyncState
from dbt_retl.store.store import Store
from dbt_retl.sync import binding, guards
from dbt_retl.sync.comparing import Comparer, Reading, as_json
from dbt_retl.sync.outcome_writer import OutcomeWriter
from dbt_retl.sync.read_first import ReadFirst
from dbt_retl.sync.result import SyncResult
from dbt_retl.sync.run import RunContext, connect, current_status
from dbt_retl.sync.send import AdmittedPlan, Sending, send_plan

_SAMPLES = 20
_SAVE_EVERY = 10_000


@dataclass
class DriftResult(SyncResult):
    """The counts of a run are those of the repair. `status` is `unchecked` where there is nothing to read back."""

    checked: int = 0
    edited: int = 0
    missing: int = 0
    fields: Counter[str] = field(default_factory=Counter)
    """Edited records by field."""
    samples: list[Observation] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        # A sync that may not create records skips the missing ones, which stay so.
        return self.status in ("succeeded", "unchecked") and not self.skipped


def check_drift(
    context: RunContext, sync: Sync, sample: int | None, repair: bool, stop: threading.Event
) -> DriftResult:
    """Never raises. It holds the sync, as a run meanwhile would show as drift."""
    store = context.store
    result = DriftResult(sync.name, context.options.run_id, REPAIR, datetime.now(UTC))
    try:
        with ExitStack() as stack:
            lock = stack.enter_context(store.warehouse.lock(store.schema, sync.name))
            status = current_status(store, sync.name, lock)
            if not (status.state and status.state.record_identity and sync.mode.writes and not sync.mode.events):
                result.end("unchecked", "it has written no records that could be read back.")
                return result
            plan, state = guards.admit(context.project, sync, status, store), status.state
            if state.keys_changed_by(plan):
                result.end("unchecked", "its key, match or object has changed, and it has not run since.")
                return result
            connection = connect(context, store, sync, plan, state, stop, stack)
            if not connection.destination.can_read():
                result.end("unchecked", f"the destination '{sync.destination}' cannot be read.")
                return result
            comparer = Comparer(sync, connection)
            _find(store, state, plan, comparer, sample, result)
            result.end("drifted" if result.edited or result.missing else "succeeded")
            if repair and result.status == "drifted":
                if sync.mode.rewrites:
                    raise RetlError("a full refresh is repaired by its next run.")
                connection.session.confirm_lock = lock.confirm
                repairs = write_repair(store, state, plan, result.run_id)
                _repair(AdmittedPlan(store, lock, sync, repairs, state, connection, context.options, result), comparer)
    except Exception as error:
        result.fail(error)
    return result


def _find(
    store: Store, state: SyncState, plan: Plan, comparer: Comparer, sample: int | None, result: DriftResult
) -> None:
    writer = ObservedWriter(store, state.state_id, result.run_id)
    found: list[Observation] = []
    with store.branch() as reading:
        for each in comparer.read_all(settled_records(reading, state, plan, sample)):
            drift = list(_drift_of(each, comparer))
            result.checked += 1
            result.missing += not each.records
            result.edited += bool(each.records and drift)
            result.fields.update(filter(None, (finding.field for finding in drift)))
            result.samples += drift[: _SAMPLES - len(result.samples)]
            found += drift
            if len(found) >= _SAVE_EVERY:
                writer.save(found)
                found = []
    writer.save([*found, Observation("checked")])
    drop_older_checks(store, state.state_id, result.run_id)


def _drift_of(reading: Reading, comparer: Comparer) -> Iterator[Observation]:
    change, records = reading.change, reading.records
    finding = Observation("drift", record_key=change.change_id, primary_key=change.primary_key)
    if not records:
        yield finding._replace(expected=change.fields_json)
    elif len(records) > 1:
        name, value = next(iter(change.match().items()))
        yield finding._replace(field=name, expected=as_json(value), found=as_json(f"{len(records)} records have it"))
    for name, ours, theirs in reading.differences:
        # What is in such a field is the destination's own, even if it is nothing.
        if name not in comparer.spared:
            yield finding._replace(field=name, expected=as_json(ours), found=as_json(comparer.storable(name, theirs)))


def _repair(admitted: AdmittedPlan, comparer: Comparer) -> None:
    """It sends only what is confirmed already, so the state stays as it is and the newest plan stays good."""
    plan, result = admitted.plan, admitted.result
    result.status, result.finished_at, result.plan_id = "running", None, plan.plan_id
    result.pending, result.planned = plan.updates, {"updates": plan.updates}
    shape = binding.shape_of(admitted.sync, admitted.connection.destination, result, plan)

    def sending(writer: OutcomeWriter) -> Sending:
        observed = ObservedWriter(admitted.store, admitted.state.state_id, result.run_id)
        read_first = ReadFirst(comparer, observed, writer.seen, {}, always=True)
        return Sending(Shape(shape.variables, shape.set_if_empty, prepare=read_first))

    send_plan(admitted, None, sending)
