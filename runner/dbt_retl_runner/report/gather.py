"""What the report says of each sync. Without `rows`, nothing that comes from a row is kept."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from dbt_retl.api.history import parsed
from dbt_retl.store.audit import ERROR_CHARS, Audit
from dbt_retl.store.pending import pending_samples
from dbt_retl.store.rows import COUNTED_AS, Run
from dbt_retl.sync.causes import Cause
from dbt_retl.sync.health import SAMPLES_OF_CAUSE, Health
from dbt_retl.sync.problems import MOST_SAMPLES
from dbt_retl.warehouses.base import Row

MOST_RUNS = 40
MOST_CAUSES = 10
_RUNS_SAMPLED = 3
_PLANNED_AS = {"inserted": "inserts", "updated": "updates", "deleted": "deletes"}
_HEALTH = {
    "mass_deletion": "held",
    "failed": "failing",
    "rows_failed": "failing",
    "drift": "drifted",
}


@dataclass
class Section(Health):
    stored_name: str = ""
    runs: list[Run] = field(default_factory=list)
    """Oldest first."""
    last_succeeded: datetime | None = None
    rows: dict[str, int] = field(default_factory=dict)
    """As `Audit.row_counts` gives them."""
    pending: list[Row] = field(default_factory=list)
    """One that has been tried has its `failure`."""
    drifted: list[Row] = field(default_factory=list)
    delivered: list[Row] = field(default_factory=list)

    @property
    def health(self) -> str:
        last = self.runs[-1].status if self.runs else "never ran"
        if not self.problems:
            return last if last == "running" else self.view.state
        kind = self.problems[0].kind
        return last if kind == "unsent" else _HEALTH.get(kind, kind.replace("_", " "))

    @property
    def left_out(self) -> dict[str, int]:
        """How many pending changes of each operation are not listed."""
        listed = Counter(_PLANNED_AS.get(COUNTED_AS.get(row["op"], ""), "invalid") for row in self.pending)
        return {op: rows - listed[op] for op, rows in self.view.pending.items() if rows > listed[op]}

    def list_command(self, op: str) -> str | None:
        """None where there are more than the command lists."""
        rows = self.view.pending[op]
        return self.advice.command("plan", "--samples", str(rows)) if rows <= MOST_SAMPLES else None


def gather(audit: Audit, found: Sequence[Health], rows: int) -> list[Section]:
    """The most urgent first."""
    succeeded = audit.last_succeeded()
    sections = []
    for health in found:
        name = audit.stored_name(health.view.sync.name)
        section = Section(**vars(health), stored_name=name, last_succeeded=succeeded.get(name))
        section.causes = section.causes[:MOST_CAUSES]
        section.rows = audit.row_counts(audit.store.status(health.view.sync.name))
        # A hold's text has a command that a later build or run outdates. If it still stands, it is a problem.
        section.runs = [replace(r, error=None) if r.status == "held" else r for r in audit.runs(name, MOST_RUNS)]
        if rows:
            _sample_causes(audit, section, min(SAMPLES_OF_CAUSE, rows))
            _sample_changes(audit, section, rows)
        else:
            _drop_values(section)
        sections.append(section)
    return sorted(sections, key=lambda each: (not each.problems, each.problems[0].urgency if each.problems else 0))


def _drop_values(section: Section) -> None:
    """A destination's error can quote a row, and a run's error can quote that."""
    section.causes = [Cause(cause.status, None, cause.records, []) for cause in section.causes]
    section.runs = [replace(run, error=None) for run in section.runs]
    section.problems = list(map(section.advice.without_errors, section.problems))


def _sample_causes(audit: Audit, section: Section, each: int) -> None:
    chosen = [row for cause in section.causes for row in cause.failures[:each]]
    attempts = audit.failed_attempts(section.stored_name, chosen, each) if chosen else []
    for cause in section.causes:
        wanted = {_identity(row): row for row in cause.failures[:each]}
        found = [row for row in attempts if _identity(row) in wanted]
        pruned = [row | {"op": None} for key, row in wanted.items() if key not in map(_identity, found)]
        cause.samples = sorted(map(parsed, (found + pruned)[:each]), key=_key_order)


def _identity(row: Row) -> tuple[str, ...]:
    return row["run_id"], row["primary_key"], (row["error"] or "")[:ERROR_CHARS]


def _key_order(row: Row) -> tuple[int, str]:
    return len(row["primary_key"] or ""), row["primary_key"] or ""


def _sample_changes(audit: Audit, section: Section, rows: int) -> None:
    view = section.view
    if view.plan and any(view.pending.values()):
        samples = pending_samples(audit.store, view.plan, rows, view.sync.mode.rewrites)
        keys = sorted({row["primary_key"] for row in samples if row["op"] != "invalid"})
        failures = audit.failures_among(section.stored_name, keys) if keys and section.rows["failed"] else {}
        section.pending = [parsed(row) | {"failure": failures.get(row["primary_key"])} for row in samples]
    if section.drift and any(problem.kind == "drift" for problem in section.problems):
        section.drifted = audit.drift_findings(section.drift, rows)
    for run in [run for run in reversed(section.runs) if run.delivered][:_RUNS_SAMPLED]:
        if room := rows - len(section.delivered):
            section.delivered += sorted(map(parsed, audit.delivered(run, room)), key=_key_order)
