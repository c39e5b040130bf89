"""An admitted plan, from its claim to the end of the run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from dbt_retl.delivery.dispatcher import Dispatcher
from dbt_retl.delivery.pacing import Stopped
from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.changes import Change, Record
from dbt_retl.errors import WarehouseError
from dbt_retl.project.manifest import Sync
from dbt_retl.store.history import PlanHistory
from dbt_retl.store.observed import ObservedWriter
from dbt_retl.store.pending import pending_changes
from dbt_retl.store.rows import PARK_AFTER, Plan, SyncState
from dbt_retl.store.sharing import Sibling
from dbt_retl.store.states import drop_records
from dbt_retl.store.store import Event, Store
from dbt_retl.sync.binding import Connection, shape_of
from dbt_retl.sync.comparing import Comparer
from dbt_retl.sync.first_contact import can_read_first, owned_fields
from dbt_retl.sync.members import with_expiring_members, with_versions
from dbt_retl.sync.options import RunOptions
from dbt_retl.sync.outcome_writer import OutcomeWriter
from dbt_retl.sync.read_first import ReadFirst
from dbt_retl.sync.result import SyncResult
from dbt_retl.sync.sendable import SendableChanges
from dbt_retl.warehouses.base import Lock


@dataclass(frozen=True)
class AdmittedPlan:
    """A plan that has passed every guard, with its sync's lock held and its destination connected."""

    store: Store
    lock: Lock
    sync: Sync
    plan: Plan
    state: SyncState
    connection: Connection
    options: RunOptions
    result: SyncResult
    siblings: Sequence[Sibling] = ()
    already_read: Mapping[int, Sequence[Record]] = field(default_factory=dict)
    stored_state: SyncState | None = None
    """It differs from `state` where the plan accepts a change of key, match or object."""

    def append(self, event: Event) -> None:
        self.lock.confirm()
        self.store.append(event)


@dataclass(frozen=True)
class Sending:
    """How a plan's changes go to the destination."""

    shape: Shape
    pages: Callable[[Iterable[list[Change]]], Iterable[list[Change]]] = lambda pages: pages


def send_models_plan(admitted: AdmittedPlan) -> None:
    """Sends a plan that dbt made. Claiming it makes its identity, account and fields the sync's."""
    sync, plan, connection, options = admitted.sync, admitted.plan, admitted.connection, admitted.options
    reads = sync.block.read_first and can_read_first(sync, connection) and not options.baseline
    state = replace(
        with_expiring_members(admitted.store, admitted.state, connection.destination),
        case_insensitive=connection.case_insensitive,
        account=connection.accounts[0],
        settings_digest=connection.settings_digest,
        record_identity=plan.record_identity,
        accept=plan.accept or admitted.state.accept,
        target=plan.target,
        relation=plan.relation,
        model_columns=plan.sent_columns,
    )

    def sending(writer: OutcomeWriter) -> Sending:
        shape = shape_of(sync, connection.destination, admitted.result, plan)
        pages = partial(with_versions, admitted.store, plan, state, connection, writer)
        if not (reads and admitted.result.pending):
            return Sending(shape, pages)
        observed = ObservedWriter(admitted.store, state.state_id, options.run_id)
        comparer = Comparer(sync, connection)
        prepare = ReadFirst(comparer, observed, writer.seen, admitted.already_read, only_changed=shape.only_changed)
        return Sending(replace(shape, prepare=prepare), pages)

    # A test or a baseline that is cut short must leave the brakes on for the rest.
    send_plan(admitted, state if options.only or options.baseline else _approved(state, plan), sending)


def _approved(state: SyncState, plan: Plan) -> SyncState:
    """An undo holds the sync until something is sent, so an empty plan does not end that."""
    undone = None if plan.inserts or plan.updates or plan.deletes else state.undone_run_id
    owned = owned_fields(plan, state)
    return replace(state, has_started=True, approved_plan_id=plan.plan_id, field_kinds=owned, undone_run_id=undone)


def send_plan(admitted: AdmittedPlan, state: SyncState | None, sending: Callable[[OutcomeWriter], Sending]) -> None:
    """`state` is what the sync's becomes once the plan is claimed, or None for a plan that leaves it alone."""
    store, sync, plan, before, result = admitted.store, admitted.sync, admitted.plan, admitted.state, admitted.result
    keeps_state, result.state_id, result.claimed = state is None, before.state_id, state is not None
    state = (
        _claimed(admitted, state) if state else replace(before, sent_plan_id=plan.plan_id, sent_run_id=result.run_id)
    )
    admitted.append(Event("started", sync.name, result, None if keeps_state else state))
    # Read only now: the hook records a newer plan first and then looks for a claim, so one of the two sees the other.
    resumes = before.sent_plan_id == plan.plan_id
    history = PlanHistory(store, plan, state, admitted.siblings, resumes=resumes, rewrites=sync.mode.rewrites)
    stored = admitted.stored_state or before
    if history.is_replaced:
        result.end("blocked", "a dbt command has just replaced the plan. Run again when it has ended.")
        admitted.append(Event("ended", sync.name, result, replace(stored, event_number=state.event_number + 1)))
        return
    if stored.starts_after != before.starts_after:
        admitted.connection.session.memo.clear()
        drop_records(store, before.state_id, through=before.starts_after)

    staged = admitted.connection.destination.staged() and not admitted.options.baseline
    writer = OutcomeWriter(store, admitted.lock, plan, state, history, result, staged)
    writer.changes_state, whole = not keeps_state, False
    try:
        whole = _send(admitted, history, writer, sending(writer))
        result.completed = True
    except WarehouseError:
        # The run stays open, as after a crash.
        raise
    except Exception as error:
        result.fail(error)
    writer.close(committed=result.completed)
    if result.completed:
        _judge(sync, result)
    state = _ended(before, state, writer)
    if whole and plan.blocked_by != "runner":
        cursor_plan_id = plan.cursor_shape and plan.plan_id
        state = replace(
            _approved(state, plan),
            cursor_value=plan.cursor_value,
            cursor_shape=plan.cursor_shape,
            cursor_plan_id=cursor_plan_id,
        )
    admitted.append(Event("ended", sync.name, result, None if keeps_state else state))


def _claimed(admitted: AdmittedPlan, state: SyncState) -> SyncState:
    plan, before = admitted.plan, admitted.state
    number, now = before.event_number + 1, datetime.now(UTC)
    state = replace(
        state,
        event_number=number,
        version=number,
        sent_plan_id=plan.plan_id,
        sent_run_id=admitted.options.run_id,
        is_open=True,
        merged_at=before.merged_at if before.plans_to_merge else now,
        trimmed_at=before.trimmed_at if before.has_started else now,
    )
    if not plan.changes:
        return state
    has_no_records = not before.plans_to_merge and before.merged_through == before.starts_after
    if has_no_records or (before.first_plan_id == plan.plan_id and not admitted.sync.mode.rewrites):
        state = replace(state, first_plan_id=plan.plan_id, first_load_through=number)
    return replace(state, unmerged_plans=" ".join(sorted({*before.unmerged_plans.split(), plan.plan_id})))


def _send(admitted: AdmittedPlan, history: PlanHistory, writer: OutcomeWriter, how: Sending) -> bool:
    """Returns whether it went through the whole plan."""
    sync, plan, options, result = admitted.sync, admitted.plan, admitted.options, admitted.result
    destination, session = admitted.connection.destination, admitted.connection.session
    kept = {*sync.block.identifiers, *(name for name, source in sync.block.sources.items() if source.set_if_empty)}
    blanks = dict.fromkeys(name for name in plan.kinds if name not in kept)
    suffix = f"-{options.run_id[:8]}" if sync.mode.rewrites else ""
    sendable = SendableChanges(writer, history, options, result, blanks, suffix)
    previous = how.shape.only_changed or destination.needs_previous or how.shape.prepare is not None
    must_exist = sync.mode.on_new == "update"
    pages = pending_changes(admitted.store, plan, history, previous=previous, must_exist=must_exist, only=options.only)
    if options.baseline or not (result.pending or sync.mode.rewrites):
        for page in pages:
            if session.stop.is_set():
                raise Stopped("the run was stopped")
            list(sendable.of([page]))
            writer.tick()
    else:
        total = min(result.pending, 1 if options.only else options.limit or result.pending)
        Dispatcher(destination, session, how.shape, writer).run(how.pages(sendable.of(pages)), total)
    return not (sendable.cut_short or options.only)


def _ended(before: SyncState, state: SyncState, writer: OutcomeWriter) -> SyncState:
    unmerged = writer.unconfirmed + (0 if state.first_load_through == state.version else writer.confirmed)
    return replace(
        state,
        event_number=state.event_number + 1,
        is_open=False,
        unmerged_plans=state.unmerged_plans if unmerged else before.unmerged_plans,
        unmerged_rows=state.unmerged_rows + unmerged,
    )


def _judge(sync: Sync, result: SyncResult) -> None:
    rows = result.delivered + result.skipped + result.failed
    if result.failed <= sync.block.failures_allowed(rows):
        result.end("succeeded")
        return
    error = f"{result.failed:,} of {rows:,} rows failed."
    if result.parked:
        error += f" {result.parked:,} are parked after {PARK_AFTER} tries, and are tried again once a day:"
        error += f" `dbt-retl retry -s {sync.name}` sends them now."
    result.end("failed", error)
