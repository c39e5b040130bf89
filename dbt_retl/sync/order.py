"""The `after` graph."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from dbt_retl.errors import ConfigError, nearest
from dbt_retl.project.manifest import Sync
from dbt_retl.validation import listed


class Order:
    def __init__(self, syncs: Sequence[Sync]) -> None:
        """`syncs` are all of the project's, selected or not."""
        by_lower = {sync.name.lower(): sync for sync in syncs}
        self.after: dict[str, set[str]] = {sync.name: set() for sync in syncs}
        self.problems: dict[str, str] = {}
        for sync in syncs:
            for name in map(str, listed(sync.written.get("after") or [])):
                if name.lower() in by_lower:
                    self.after[sync.name].add(by_lower[name.lower()].name)
                else:
                    hint = nearest(name, self.after)
                    self.problems[sync.name] = f"{sync.location}: `after` names no sync '{name}'. {hint}"
        self.disabled = self._disabled(self._sorted(by_lower), by_lower)
        """Why each sync that is off is so."""

    def _sorted(self, by_lower: Mapping[str, Sync]) -> list[str]:
        while True:
            try:
                return list(TopologicalSorter(self.after).static_order())
            except CycleError as error:
                cycle = error.args[1]
                for name in cycle:
                    self.after[name] -= set(cycle)
                    where = by_lower[name.lower()].location
                    self.problems[name] = f"{where}: `after` forms a cycle, {' -> '.join(cycle)}. Break it."

    def _disabled(self, names: list[str], by_lower: Mapping[str, Sync]) -> dict[str, str]:
        disabled: dict[str, str] = {}
        for name in names:
            if not by_lower[name.lower()].enabled:
                disabled[name] = "it has `enabled: false`"
            elif off := self.after[name] & disabled.keys():
                disabled[name] = f"it runs after {min(off)}, which is disabled"
        return disabled

    def before(self, name: str) -> set[str]:
        """Every sync that this one comes after, directly or not."""
        found: set[str] = set()
        frontier = self.after[name]
        while frontier:
            found |= frontier
            frontier = set().union(*(self.after[other] for other in frontier)) - found
        return found

    def check(self, name: str) -> None:
        if name in self.problems:
            raise ConfigError(self.problems[name])
