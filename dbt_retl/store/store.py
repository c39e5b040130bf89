"""Opens the stored tables, reads where each sync stands, and appends the events of runs."""

import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, Literal

from dbt_retl.errors import ConfigError, WarehouseError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Node
from dbt_retl.store.rows import Plan, Run, SyncState, SyncStatus, to_row
from dbt_retl.warehouses import connect
from dbt_retl.warehouses.base import Lock, Warehouse

FORMAT = 2
COVERS = "o.plan_id = c.plan_id and o.block = c.seq - mod(c.seq, 100) and c.seq between o.first_seq and o.last_seq"
"""Joins outcomes `o` to their changes `c`."""
_EVENT_COLUMNS = list(dict.fromkeys(["event", "recorded_at", *(f.name for f in (*fields(Run), *fields(SyncState)))]))
_STATUS_SECONDS = 10
Condition = tuple[str, list[str]]
"""SQL for a `where`, and its parameters."""


def marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


@dataclass(frozen=True)
class Event:
    """A row of `_retl_run_events`: a run as it stands, a sync's new state, or both."""

    kind: Literal["started", "ended", "died", "amended", "reset", "renamed", "upkeep"]
    sync_name: str | None
    """None retires the state."""
    run: Run | None = None
    state: SyncState | None = None


@dataclass
class _LastRead:
    statuses: dict[str, SyncStatus] = field(default_factory=dict)
    at: float = float("-inf")
    turn: threading.RLock = field(default_factory=threading.RLock)


@contextmanager
def open_store(project: ProjectFiles) -> Iterator["Store"]:
    home = project.manifest.home
    with connect(project.profile) as warehouse:
        store = Store(warehouse, home)
        _check_target(project, home, store.newest_plans().values())
        yield store


def _check_target(project: ProjectFiles, home: Node, plans: Iterable[Plan]) -> None:
    """A manifest does not name its target, and one that was written for another points at that one's schema."""
    target, place = project.profile.target, f"the schema {home['schema']}, which {project.manifest_file} points at"
    others = {plan.target for plan in plans if not plan.cloud_context and not plan.cloud_job_id}
    if not plans:
        raise ConfigError(
            f"Nothing has been planned in {place}. Run `dbt build -t {target}`, and check that the vars "
            "retl_enabled and retl_targets allow it."
        )
    if all(plan.target in others - {target} for plan in plans):
        raise ConfigError(
            f"All plans in {place}, were built for the target '{min(others)}', not '{target}'. "
            f"Run `dbt parse -t {target}` to write that target's manifest, or pass the plans' target with -t."
        )


def _with_renames(statuses: dict[str, SyncStatus]) -> dict[str, SyncStatus]:
    """A plan that follows `renamed_from` has a state that still stands under the old name. The newer plan decides."""
    names = {status.state.state_id: name for name, status in statuses.items() if status.state}
    for name, new in list(statuses.items()):
        if new.plan and not new.state and (old := statuses.get(names.get(new.plan.state_id, ""))):
            if old.plan and old.plan.planned_at > new.plan.planned_at:
                del statuses[name]
            else:
                del statuses[old.sync_name]
                statuses[name] = replace(new, state=old.state, last_run=old.last_run, former_name=old.sync_name)
    return statuses


class Store:
    def __init__(self, warehouse: Warehouse, home: Node) -> None:
        self.warehouse = warehouse
        self.home = home
        self.schema = str(home["relation_name"]).rsplit(".", 1)[0]
        self._last = _LastRead()

    def table(self, name: str) -> str:
        return f"{self.schema}._retl_{name}"

    @contextmanager
    def branch(self) -> Iterator["Store"]:
        with self.warehouse.branch() as warehouse:
            branch = copy(self)
            branch.warehouse = warehouse
            yield branch

    def statuses(self, *, since: float = float("-inf")) -> dict[str, SyncStatus]:
        """By sync. One statement reads them all, unless that was done just now and after the moment `since`."""
        with self._last.turn:
            if self._last.at <= max(since, time.monotonic() - _STATUS_SECONDS):
                asked = time.monotonic()
                self._last.statuses, self._last.at = self._read_statuses(), asked
            return dict(self._last.statuses)

    def status(self, name: str, lock: Lock | None = None) -> SyncStatus:
        """With the sync's lock, its state is sure to be the current one."""
        return self.statuses(since=lock.taken_at if lock else float("-inf")).get(name) or SyncStatus(name)

    def refresh(self) -> None:
        self.statuses(since=time.monotonic())

    def newest_plans(self) -> dict[str, Plan]:
        return {name: status.plan for name, status in self.statuses().items() if status.plan}

    def events_of(self, names: Collection[str]) -> Condition:
        """The condition on the events of these syncs' plans and runs.

        A sync that adopts a state keeps the history of its own. One that is renamed takes its history along.
        """
        states = {name: status.state.state_id for name, status in self.statuses().items() if status.state}
        own = [id for name, id in states.items() if name in names] or [""]
        others = [id for name, id in states.items() if name not in names] or [""]
        by_name = f"sync_name in ({marks([*names])}) and (state_id is null or state_id not in ({marks(others)}))"
        return f"(state_id in ({marks(own)}) or ({by_name}))", [*own, *names, *others]

    def _read_statuses(self) -> dict[str, SyncStatus]:
        try:
            rows = self.warehouse.lookup(f"select * from {self.table('status')}")
        except WarehouseError:
            if self._has_format():
                raise
            return {}
        if any(row.get("store_format") != FORMAT for row in rows):
            self._has_format()
        return _with_renames({row["sync_name"]: SyncStatus.of(row) for row in rows})

    def _has_format(self) -> bool:
        """False where there are no tables. Raises where they have another format."""
        if not self.warehouse.columns(self.home["database"], self.home["schema"], "_retl_format"):
            return False
        versions = {version for (version,) in self.warehouse.fetch(f"select version from {self.table('format')}")[1]}
        if versions and versions != {FORMAT}:
            newer = max(versions) > FORMAT
            remedy = "Upgrade dbt_retl in packages.yml, then run `dbt deps` and `dbt build`, which migrates them."
            raise ConfigError(
                f"The tables in the schema {self.home['schema']} "
                f"have format {max(versions) if newer else min(versions)}, "
                f"and this runner uses {FORMAT}. {'Upgrade the runner.' if newer else remedy}"
            )
        return bool(versions)

    def append(self, *events: Event) -> None:
        """All or none. An event with a state needs its sync's lock."""
        now = datetime.now(UTC)
        rows = [
            (to_row(event.run, Run) if event.run else {})
            | (to_row(event.state, SyncState) if event.state else {})
            | {"event": event.kind, "sync_name": event.sync_name, "recorded_at": now}
            for event in events
        ]
        if not rows:
            return
        self.warehouse.append(
            self.table("run_events"), _EVENT_COLUMNS, [list(map(row.get, _EVENT_COLUMNS)) for row in rows]
        )
        with self._last.turn:
            for event in events:
                if event.state and (name := event.sync_name):
                    self._last.statuses[name] = replace(
                        self._last.statuses.get(name) or SyncStatus(name), state=event.state, former_name=None
                    )
