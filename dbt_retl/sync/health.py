"""Finds each sync's problems in what is stored. It calls no destination."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.audit import Audit, DriftCheck
from dbt_retl.store.corrections import find_plan
from dbt_retl.store.rows import Plan, Run
from dbt_retl.store.store import Store
from dbt_retl.sync import guards
from dbt_retl.sync.approval import Approvals
from dbt_retl.sync.causes import Cause, causes_of
from dbt_retl.sync.first_contact import new_fields
from dbt_retl.sync.problems import Advice, Problem, counted
from dbt_retl.sync.status import Overview

SAMPLES_OF_CAUSE = 5
_FAILURES_READ = 5000
_CAUSES_NAMED = 3


@dataclass
class Health:
    view: Overview
    advice: Advice
    drift: DriftCheck | None = None
    """The newest check."""
    causes: list[Cause] = field(default_factory=list)
    """Of the records that stand failed, the commonest first."""
    problems: list[Problem] = field(default_factory=list)
    """The most urgent first."""

    @property
    def sync_name(self) -> str:
        return self.view.sync.name


def check_health(project: ProjectFiles, store: Store, views: Sequence[Overview]) -> list[Health]:
    audit = Audit(store, project.manifest)
    checks = audit.drift_checks()
    # Looking for failed records reads them all, which a clean run makes needless.
    may_have_failures = [
        audit.stored_name(view.sync.name)
        for view in views
        if (run := view.last_run) and (run.failed or run.pending or run.status != "succeeded")
    ]
    failures = (
        audit.failures(may_have_failures, SAMPLES_OF_CAUSE, _FAILURES_READ)
        if may_have_failures and audit.has_records
        else []
    )
    found = []
    for view in views:
        state = store.status(view.sync.name).state
        health = Health(view, Advice(project, view.sync), checks.get(state.state_id) if state else None)
        name = audit.stored_name(view.sync.name)
        health.causes = causes_of([row for row in failures if row["sync_name"] == name])
        if view.state != "disabled":
            problems = [*_of_plan(store, health), *_of_runs(store, health), *_of_drift(audit, health)]
            health.problems = sorted(filter(None, problems), key=lambda problem: problem.urgency)
        found.append(health)
    return found


def most_urgent_first(found: Iterable[Health]) -> list[Problem]:
    return sorted((problem for health in found for problem in health.problems), key=lambda problem: problem.urgency)


def is_first_contact(store: Store, sync: Sync, plan: Plan) -> bool:
    """Whether the plan would write a field that the sync does not own yet."""
    return bool(new_fields(sync, plan, store.status(sync.name).planned_state))


def _of_plan(store: Store, health: Health) -> Iterator[Problem]:
    view, advice, plan, run = health.view, health.advice, health.view.plan, health.view.last_run
    if view.state == "held" and plan:
        status = store.status(view.sync.name)
        if run and (run.plan_id, run.status) == (plan.plan_id, "held"):
            reason, is_compared = advice.hold_of(run, plan), True
        else:
            approvals = Approvals(store, plan, status.planned_state, ())
            reason, is_compared = guards.hold_reason(advice.project, store, view.sync, status, approvals) or "", False
        yield advice.held(plan, reason, first_contact=is_first_contact(store, view.sync, plan), is_compared=is_compared)
    elif view.state == "misconfigured":
        yield advice.misconfigured(view.reason)
    elif not view.ok:
        yield advice.blocked(view.reason)


def _of_runs(store: Store, health: Health) -> Iterator[Problem | None]:
    view, advice, run = health.view, health.advice, health.view.last_run
    if run is None:
        yield advice.never_ran() if view.state == "pending" else None
        return
    ran_through = _only_rows_failed(store, run)
    if health.causes:
        totals = health.causes[0].failures[0]
        errors = [f"{counted(cause.records, 'row')}: {cause.text}" for cause in health.causes[:_CAUSES_NAMED]]
        errors += [f"In the last run: {run.error}"] if ran_through else []
        yield advice.rows_failed(int(totals["rejected"]), int(totals["invalid"]), int(totals["parked"]), errors)
    if ran_through:
        if not health.causes:
            yield advice.rows_failed(run.rejected + run.parked, run.invalid, run.parked, [run.error])
    elif run.claimed or run.status == "failed":
        yield advice.of_run(run) if run.status != "interrupted" or view.state == "pending" else None
    elif view.ok and view.plan:
        yield _of_refusal(store, health, run, view.plan)


def _only_rows_failed(store: Store, run: Run) -> bool:
    """Whether a failed run got to its end. One that stops early leaves changes that it never tried."""
    plan = find_plan(store, run.plan_id) if run.status == "failed" and run.failed and run.plan_id else None
    return plan is not None and run.pending + plan.invalid <= run.failed + run.skipped + run.awaiting


def _of_refusal(store: Store, health: Health, run: Run, plan: Plan) -> Problem | None:
    """The last run sent nothing, and nothing that is stored stands in the way now. Only a run sees some obstacles."""
    view, advice = health.view, health.advice
    if run.status == "misconfigured" or (run.status == "blocked" and run.plan_id == plan.plan_id):
        return advice.of_run(run)
    if view.state == "in sync":
        return None
    if run.status not in ("held", "blocked"):
        return advice.of_run(run)
    earlier = find_plan(store, run.plan_id) if run.plan_id else None
    if not earlier or earlier.blocked or earlier.held:
        return None
    if run.status == "blocked":
        return advice.blocked_before()
    return advice.held_before(advice.hold_of(run, earlier)) if is_first_contact(store, view.sync, plan) else None


def _of_drift(audit: Audit, health: Health) -> Iterator[Problem]:
    check, sync = health.drift, health.view.sync
    if check and (check.edited or check.missing) and not audit.is_repaired(check, sync.mode.rewrites):
        yield health.advice.drifted(check.edited, check.missing, check.checked_at)
