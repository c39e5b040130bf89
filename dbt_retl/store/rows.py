"""The rows of the stored tables that the runner works with. The macro `tables` has their columns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from typing import Any, Self, TypeVar

from dbt_retl.destinations.contract import Kind
from dbt_retl.warehouses.base import Row

PARK_AFTER = 3
"""Tries in which the same change is rejected before it is parked."""
TRIES_APART = timedelta(minutes=10)
"""A rejection that comes sooner after the last try does not count as another."""
PARKED_FOR = timedelta(days=1)
UNSEEN_OPS = ("remember", "forget", "release", "forgotten")
"""Changes to the state alone, which no count shows."""
COUNTED_AS = {"insert": "inserted", "update": "updated", "delete": "deleted", "clear": "deleted", "drop": "deleted"}

Identity = Mapping[str, str | list[str]]
"""What the records are known by, as the macro `identity_of` gives it."""
_JSON_COLUMNS = (
    "block",
    "held_by",
    "record_identity",
    "changed_keys",
    "field_kinds",
    "model_columns",
    "waiting_columns",
)
T = TypeVar("T")


def from_row(cls: type[T], row: Row, prefix: str = "", **given: Any) -> T:
    """A null takes the field's default."""
    cells = {field.name: row.get(prefix + field.name) for field in fields(cls)}  # type: ignore[arg-type]
    values = {
        name: json.loads(cell) if name in _JSON_COLUMNS else cell for name, cell in cells.items() if cell is not None
    }
    return cls(**values | given)


def to_row(value: Any, cls: type) -> Row:
    cells = {field.name: getattr(value, field.name) for field in fields(cls)}
    return {
        name: json.dumps(cell) if name in _JSON_COLUMNS and cell is not None else cell for name, cell in cells.items()
    }


@dataclass(frozen=True)
class Plan:
    sync_name: str
    state_id: str
    plan_id: str
    planned_at: datetime
    invocation_id: str
    model: str
    target: str
    relation: str | None = None
    cloud_job_id: str | None = None
    cloud_context: str | None = None
    blocked_by: str | None = None
    """`planning`, `gate`, `block` or `reading`. A plan that the runner made itself has `runner`."""
    blocked: str | None = None
    held_by: list[str] | None = None
    """The brakes that hold it."""
    held: str | None = None
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    invalid: int = 0
    changes: int | None = None
    """The highest `seq`. Every number from 1 up to it is a change. None where there is no diff."""
    widest: int = 0
    """Bytes of JSON in the largest change."""
    max_refused: int | None = None
    """How many rows a full refresh may lose to the destination before its brake holds."""
    schema_changes: str | None = None
    block: Mapping[str, Any] | None = None
    record_identity: Identity | None = None
    changed_keys: list[str] | None = None
    """The block's keys by which that differs from the state's."""
    rekeyed: bool = False
    """They include what the records are stored by."""
    accept: str | None = None
    field_kinds: Mapping[str, Kind] | None = None
    model_columns: Mapping[str, str] | None = None
    waiting_columns: list[str] | None = None
    saw_event: int = 0
    saw_open_run: bool = False
    case_insensitive: bool = False
    cursor_value: str | None = None
    cursor_shape: str | None = None

    @property
    def is_first(self) -> bool:
        return self.plan_id == self.state_id

    @property
    def kinds(self) -> Mapping[str, Kind]:
        return self.field_kinds or {}

    @property
    def sent_columns(self) -> dict[str, str]:
        """The model's columns, but for new ones that wait to be accepted."""
        columns = self.model_columns or {}
        return {name: type for name, type in columns.items() if name not in (self.waiting_columns or ())}


@dataclass(frozen=True)
class SyncState:
    """Where a sync stands. Each event that changes it holds all of it, and the highest number counts."""

    state_id: str
    event_number: int = 0
    version: int = 0
    """The number of the last event that could change a record. Outcomes and records carry their run's."""
    sent_plan_id: str | None = None
    sent_run_id: str | None = None
    is_open: bool = False
    """That run has not ended, or its runner has died."""
    starts_after: int = 0
    """Records up to this version belong to an earlier object or account, and no longer count."""
    merged_through: int = 0
    first_load_through: int = 0
    """Until it is merged, what was confirmed up to this version is read from the first plan."""
    first_plan_id: str | None = None
    unmerged_plans: str = ""
    """The plans that have any other unmerged outcome, with spaces between."""
    unmerged_rows: int = 0
    merged_at: datetime | None = None
    trimmed_at: datetime | None = None
    """An adoption clears it, so that the next run trims."""
    resend_through: int = 0
    """Records up to this version are in doubt."""
    contested_through: int = 0
    """Records up to this version have an old primary key, which must not pair up a rename."""
    case_insensitive: bool = False
    account: str | None = None
    settings_digest: str | None = None
    record_identity: Identity | None = None
    accept: str | None = None
    """The block's last `accept` text, which is used up."""
    target: str | None = None
    relation: str | None = None
    model_columns: Mapping[str, str] | None = None
    cursor_value: str | None = None
    cursor_shape: str | None = None
    cursor_plan_id: str | None = None
    has_started: bool = False
    approved_plan_id: str | None = None
    field_kinds: Mapping[str, Kind] | None = None
    """The fields that the sync owns, having been let write them."""
    expects_records: bool = False
    """It has started afresh under another match, so its records are there already."""
    undone_run_id: str | None = None
    """Set from an undo until the next approval."""

    @property
    def plans_to_merge(self) -> list[str]:
        return sorted({*self.unmerged_plans.split(), *filter(None, [self.first_plan_id])})

    def keys_changed_by(self, plan: Plan) -> list[str]:
        """None are left once the change has been accepted."""
        return [] if self.record_identity in (None, plan.record_identity) else plan.changed_keys or []

    def accepting(self, plan: Plan, *, afresh: bool, moved: bool) -> "SyncState":
        """With the plan's key, match and object taken as right. `moved` says that the records are elsewhere now."""
        number, changed = self.event_number, self.keys_changed_by(plan)
        if not afresh:
            contested = number if "primary_key" in changed else self.contested_through
            return replace(self, record_identity=plan.record_identity, contested_through=contested, cursor_value=None)
        return SyncState(
            self.state_id,
            number,
            starts_after=number,
            merged_through=number,
            expects_records="match" in changed and not moved,
            accept=self.accept,
            model_columns=self.model_columns,
            target=self.target,
            relation=self.relation,
        )


@dataclass
class Run:
    sync_name: str
    run_id: str
    triggered_by: str
    started_at: datetime
    state_id: str | None = None
    plan_id: str | None = None
    claimed: bool = False
    status: str = "running"
    finished_at: datetime | None = None
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    rejected: int = 0
    invalid: int = 0
    skipped: int = 0
    parked: int = 0
    pending: int = 0
    unchanged: int = 0
    """Those of the inserts and updates that needed no write."""
    not_found: int = 0
    """Those of the deletes that found no record."""
    awaiting: int = 0
    """Rows that the vendor has taken, and has yet to give a result for."""
    error: str | None = None

    def count(self, op: str, status: str, rows: int) -> None:
        name = COUNTED_AS.get(op) if status == "succeeded" else status
        if name in (*COUNTED_AS.values(), "rejected", "invalid", "skipped", "awaiting") and op not in UNSEEN_OPS:
            setattr(self, name, getattr(self, name) + rows)

    @property
    def delivered(self) -> int:
        return self.inserted + self.updated + self.deleted

    @property
    def failed(self) -> int:
        return self.rejected + self.invalid + self.parked


@dataclass(frozen=True)
class SyncStatus:
    """A row of the view `_retl_status`: all that is stored of one sync, but for its records and history."""

    sync_name: str
    plan: Plan | None = None
    state: SyncState | None = None
    last_run: Run | None = None
    pending_inserts: int = 0
    pending_updates: int = 0
    pending_deletes: int = 0
    pending_changes: int = 0
    """Also those that are invalid, or change the state alone."""
    is_overtaken: bool = False
    """A run or a reset has changed the state since the plan was made."""
    tables_dropped_at: datetime | None = None
    former_name: str | None = None
    """The name that its state still has, where the plan follows `renamed_from` and no run has followed the plan."""

    @classmethod
    def of(cls, row: Row) -> Self:
        name, state_id = row["sync_name"], row["y_state_id"]
        return from_row(
            cls,
            row,
            plan=from_row(Plan, row) if row["plan_id"] else None,
            state=from_row(SyncState, row, "y_") if state_id else None,
            last_run=from_row(Run, row, "r_", sync_name=name, state_id=state_id) if row["r_run_id"] else None,
        )

    @property
    def planned_state(self) -> SyncState:
        """The state that the plan starts from: a first one, the stored one, or that with a change accepted."""
        assert self.plan
        state = self.state or SyncState(self.plan.state_id)
        changed = [] if self.plan.blocked_by == "block" else state.keys_changed_by(self.plan)
        moved = "object" in changed
        if not changed:
            return state
        # The block says nothing of the account, so it accepts no change of that.
        return replace(
            state.accepting(self.plan, afresh=self.plan.rekeyed or moved, moved=moved), account=state.account
        )

    def pending(self, rewrites: bool = False) -> dict[str, int]:
        """What a run would deal with. A full refresh sends its rows again in every run."""
        inserts = self.plan.inserts if rewrites and self.plan else self.pending_inserts
        invalid = self.plan.invalid if self.plan else 0
        return {
            "inserts": inserts,
            "updates": self.pending_updates,
            "deletes": self.pending_deletes,
            "invalid": invalid,
        }
