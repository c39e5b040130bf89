"""What is due, what waits and what runs. It touches neither the warehouse nor a clock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from dbt_retl.check.automation import valid_and_enabled
from dbt_retl.dbt_cloud.builds import Build
from dbt_retl.project.automation import Trigger
from dbt_retl.project.manifest import Sync
from dbt_retl.sync.order import Order

_FIRST_PAUSE, _LONGEST_PAUSE = 5, 300


@dataclass(frozen=True)
class TriggerEvent:
    """A reason to look at a sync. For a trigger, the state in the warehouse decides whether it runs."""

    sync: str
    kind: str
    """`schedule`, `dbt_cloud`, `request`, or `fault` for a faulty block."""
    at: datetime
    """For a schedule, since when this server has known it."""
    build: Build | None = None
    tries: int = 0
    not_before: datetime | None = None

    @property
    def has_state(self) -> bool:
        return self.kind in ("schedule", "dbt_cloud")

    @property
    def key(self) -> tuple[str, str, int]:
        return self.sync, self.kind, self.build.job if self.build else 0


@dataclass
class Timer:
    trigger: Trigger
    since: datetime
    next: datetime


class Scheduler:
    """Not safe for threads by itself."""

    def __init__(self) -> None:
        self.timers: dict[str, Timer] = {}
        self.waiting: dict[tuple[str, str, int], TriggerEvent] = {}
        self.running: set[str] = set()
        self._models: dict[str, str] = {}
        self._order = Order([])

    def load(self, everything: Sequence[Sync], served: Sequence[Sync], now: datetime) -> None:
        """Takes a manifest's syncs. A new schedule is looked at straight away, as it may have been missed."""
        self._order = Order(everything)
        self._models = {sync.name: sync.node["unique_id"] for sync in everything}
        known, self.timers = self.timers, {}
        for sync in valid_and_enabled(served):
            trigger, timer = sync.block.trigger, known.get(sync.name)
            if trigger.timed:
                self.timers[sync.name] = timer if timer and timer.trigger == trigger else Timer(trigger, now, now)

    def add(self, event: TriggerEvent) -> None:
        """However often a trigger fires during a run, one more run follows."""
        self.waiting[event.key] = event

    def take(self, now: datetime) -> list[TriggerEvent]:
        """Events that can be served together, now. Their syncs count as running until `finish`."""
        for name, timer in self.timers.items():
            if timer.next <= now:
                self.add(TriggerEvent(name, "schedule", timer.since))
                timer.next = timer.trigger.next_after(now) or timer.next
        ready = [event for event in self.waiting.values() if (event.not_before or now) <= now]
        held_up = {event.sync for event in ready if self._clashes(event.sync)}
        ready = [event for event in ready if held_up.isdisjoint({event.sync, *self._before(event.sync)})]
        batch = [event for event in ready if event.build is ready[0].build]
        for event in batch:
            del self.waiting[event.key]
            self.running.add(event.sync)
        return batch

    def _clashes(self, name: str) -> bool:
        # Building a model replaces the plans of all its syncs.
        same_model = any(self._models.get(other, other) == self._models.get(name, name) for other in self.running)
        return same_model or bool(self._before(name) & self.running)

    def _before(self, name: str) -> set[str]:
        return self._order.before(name) if name in self._models else set()

    def finish(self, batch: Iterable[TriggerEvent], unserved: Iterable[TriggerEvent], now: datetime) -> None:
        self.running -= {event.sync for event in batch}
        for event in unserved:
            pause = timedelta(seconds=min(_FIRST_PAUSE * 2 ** min(event.tries, 10), _LONGEST_PAUSE))
            self.waiting.setdefault(event.key, replace(event, tries=event.tries + 1, not_before=now + pause))
