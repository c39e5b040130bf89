"""Whether a held plan has been approved: itself, or through an earlier plan that held as much."""

import json
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from dbt_retl.store.corrections import find_plan
from dbt_retl.store.pending import among_seqs, is_within
from dbt_retl.store.rows import Plan, SyncState
from dbt_retl.store.store import Condition, Store

_SENT = "op in ('insert', 'update', 'delete', 'clear')"
_HELD_ROWS = {
    "max_deletes": "op in ('delete', 'clear', 'drop')",
    "max_renames": "op = 'update' and old_keys is not null",
    "max_updates": "op = 'update'",
    "first_plan": _SENT,
}


class Approvals:
    """A plan that a run has begun to send counts as approved, so that a build halfway does not stop the rest."""

    def __init__(self, store: Store, plan: Plan, state: SyncState | None, given: Collection[str]) -> None:
        self._store, self._plan = store, plan
        self._ids = {*given, *filter(None, [state.approved_plan_id if state else None])}
        self.used = {plan.plan_id} & self._ids

    @property
    def is_outright(self) -> bool:
        return self._plan.plan_id in self._ids

    @cached_property
    def _earlier(self) -> list[Plan]:
        plans = filter(None, (find_plan(self._store, id) for id in sorted(self._ids)))
        return [plan for plan in plans if (plan.sync_name, plan.block) == (self._plan.sync_name, self._plan.block)]

    def cover_brakes(self) -> bool:
        """Those that the hook found: each of the records that one holds must have been held the same way."""
        brakes = self._plan.held_by or []
        return self.is_outright or (bool(brakes) and all(map(self._covers_brake, brakes)))

    def _covers_brake(self, name: str) -> bool:
        if not _has_rows(self._plan):
            # A full refresh of no rows empties the dataset, which approving a plan with rows does not allow.
            return self._use_first(
                plan for plan in self._earlier if name in (plan.held_by or ()) and not _has_rows(plan)
            )
        if name in _HELD_ROWS:
            return self._cover(_HELD_ROWS[name], exactly=False)
        if name.startswith("shared_name "):
            # The text of a change does not tell which of the fields with that name it blanks.
            return self.cover_changes()
        return self._cover(*_blanking(name.removeprefix("max_blanks ")), exactly=False)

    def cover_changes(self, seqs: Sequence[int] | None = None) -> bool:
        """The changes, by default all, must have been in the earlier plan with the same values."""
        if self.is_outright:
            return True
        if seqs is None and not _has_rows(self._plan):
            return self._use_first(self._earlier)
        return self._cover(_SENT if seqs is None else among_seqs(seqs), exactly=True)

    def _cover(self, where: str, params: Sequence[str] = (), *, exactly: bool) -> bool:
        store, plan_id = self._store, self._plan.plan_id
        return self._use_first(
            plan for plan in self._earlier if is_within(store, plan_id, plan.plan_id, where, params, exactly)
        )

    def _use_first(self, covering: Iterable[Plan]) -> bool:
        plan = next(iter(covering), None)
        if plan:
            self.used.add(plan.plan_id)
        return plan is not None


def _has_rows(plan: Plan) -> bool:
    return bool(plan.inserts or plan.updates or plan.deletes)


def _blanking(field: str) -> Condition:
    """The condition, with its parameters, that a change blanks a field of this name at any depth.

    A JSON value can hold the name too, so its blanks are counted: each one makes the text a character shorter.
    """
    label = json.dumps(field)
    count = "length({0}) - length(replace(replace({0}, ?, ?), ?, ?))"
    shortening = [f"{label}:null", f"{label}:nul", f'{label}:""', f'{label}:"']
    return f"{count.format('fields')} > {count.format('previous_fields')}", shortening * 2
