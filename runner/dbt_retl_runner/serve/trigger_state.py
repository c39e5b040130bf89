"""Trigger state. For each sync and trigger, the warehouse holds the time through which it has been served."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime

from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.notes import Notes
from dbt_retl.store.store import open_store
from dbt_retl.warehouses.base import Busy
from dbt_retl_runner.serve.scheduler import TriggerEvent


class TriggerState:
    """The events that are really due, with their syncs held against other servers until the stack closes."""

    def __init__(
        self,
        stack: ExitStack,
        project: ProjectFiles,
        syncs: Mapping[str, Sync],
        events: Sequence[TriggerEvent],
        now: datetime,
    ) -> None:
        self.store = stack.enter_context(open_store(project))
        self._syncs, self._now = syncs, now
        held = set()
        for name in sorted({event.sync for event in events}):
            with suppress(Busy):
                stack.enter_context(self.store.warehouse.lock(self.store.schema, f"trigger:{name}"))
                held.add(name)
        self._notes = Notes(self.store, "triggers")
        self.locked_elsewhere = [event for event in events if event.sync not in held]
        """Another server is at these. They are looked at again, in case it dies."""
        self.due = [event for event in events if event.sync in held and self._is_due(event)]

    def served_through(self, event: TriggerEvent) -> datetime | None:
        noted = self._notes.get(self._name(event))
        return datetime.fromisoformat(noted) if noted else None

    def mark_served(self, event: TriggerEvent) -> None:
        """Only after the run, so that a crash repeats a run and never loses one."""
        if event.has_state:
            self._notes[self._name(event)] = (event.build.run.ended_at if event.build else self._now).isoformat()

    def _is_due(self, event: TriggerEvent) -> bool:
        if not event.has_state:
            return True
        through = self.served_through(event)
        if event.build:
            return through is None or through < event.build.run.ended_at
        if through is None:
            through, self._notes[self._name(event)] = event.at, event.at.isoformat()
        following = self._syncs[event.sync].block.trigger.next_after(through)
        return following is not None and following <= self._now

    def _name(self, event: TriggerEvent) -> str:
        if event.build:
            return f"{event.sync}/job {event.build.job}"
        # A changed schedule starts afresh: it has missed nothing.
        schedule = self._syncs[event.sync].block.trigger.describe()
        return f"{event.sync}/{hashlib.sha256(schedule.encode()).hexdigest()[:12]}"
