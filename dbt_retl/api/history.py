"""All that is stored about one row."""

from dataclasses import dataclass, field
from typing import Any

from dbt_retl import exact_json
from dbt_retl.store.lookup import find_row
from dbt_retl.store.row_audit import RowAudit
from dbt_retl.store.store import Store
from dbt_retl.sync.status import Overview
from dbt_retl.warehouses.base import Row

_MOST_ROWS = 10


@dataclass
class RecordHistory:
    sync_name: str
    key: str
    """The row's primary key, or what was asked for if no row has it."""
    state: str
    reason: str | None
    """The sync's own state and the reason for it, as in a plan."""
    records: list[Row] = field(default_factory=list)
    """What the destination has confirmed."""
    pending: list[Row] = field(default_factory=list)
    history: list[Row] = field(default_factory=list)
    """Attempts, newest first."""
    more_history: bool = False
    other_keys: list[str] = field(default_factory=list)
    """Some other rows that have or had the same value."""

    @property
    def is_known(self) -> bool:
        return bool(self.records or self.pending or self.history)


def record_history(store: Store, view: Overview, key: str, limit: int) -> RecordHistory:
    # A zero byte and bytes that are not UTF-8 can be in no stored key, and no driver takes them.
    key = key.encode(errors="replace").decode().replace("\0", "?")
    name = view.sync.name
    status = store.status(name)
    row = find_row(store, status, key)
    if row is None:
        return RecordHistory(name, key, view.state, view.reason)
    audit = RowAudit(store, status, row)
    attempts = audit.attempts(limit + 1)
    return RecordHistory(
        name,
        row.primary_key or key,
        view.state,
        view.reason,
        records=list(map(parsed, audit.records(_MOST_ROWS))),
        pending=list(map(parsed, audit.pending(view.sync.mode.rewrites, _MOST_ROWS) if view.pending else [])),
        history=list(map(parsed, attempts[:limit])),
        more_history=len(attempts) > limit,
        other_keys=row.other_keys[:_MOST_ROWS],
    )


def parsed(row: Row) -> Row:
    """The row with its JSON columns read."""
    return row | {name: _json(row[name]) for name in ("match_value", "fields", "previous_fields") if name in row}


def _json(text: str | None) -> Any:
    try:
        return text and exact_json.loads(text)
    except ValueError:
        # The match value of a row that is invalid for holding NaN.
        return text
