"""What a trigger starts: lock, plan, run, follow up, and record that it was served."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice, takewhile

from dbt_retl.api.run import run_and_follow_up
from dbt_retl.check.automation import valid_and_enabled
from dbt_retl.dbt_cloud.builds import Build, Work
from dbt_retl.dbt_cloud.client import CloudClient
from dbt_retl.errors import RetlError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.rows import Plan, Run
from dbt_retl.sync.binding import RateLimiters
from dbt_retl.sync.options import ExpectedPlan, RunOptions
from dbt_retl.sync.order import Order
from dbt_retl.sync.result import cut_short
from dbt_retl.sync.run import RunContext
from dbt_retl_runner.serve.dbt import Dbt
from dbt_retl_runner.serve.log import log
from dbt_retl_runner.serve.metrics import Metrics
from dbt_retl_runner.serve.scheduler import TriggerEvent
from dbt_retl_runner.serve.trigger_state import TriggerState

MOST_MISSED_RUNS = 25


@dataclass
class Services:
    """What all runs of a server share."""

    stop: threading.Event
    dbt: Dbt
    now: Callable[[], datetime]
    threads: int
    limiters: RateLimiters = field(default_factory=RateLimiters)
    metrics: Metrics = field(default_factory=Metrics)


def admits_one_process(project: ProjectFiles) -> bool:
    return project.profile.warehouse_type == "duckdb"


def _by_name(project: ProjectFiles) -> dict[str, Sync]:
    disabled = Order(project.manifest.syncs).disabled
    return {sync.name: sync for sync in project.manifest.syncs if sync.name not in disabled}


class TriggeredRun:
    def __init__(self, services: Services, project: ProjectFiles, events: Sequence[TriggerEvent]) -> None:
        self._services, self._project = services, project
        self._build = events[0].build
        self._syncs = _by_name(project)
        self._triggers = {sync.name: sync.block.trigger for sync in valid_and_enabled(project.manifest.syncs)}
        self.unserved = list(filter(self._still_holds, events))
        """What is to be tried again, also if `execute` raises."""

    def execute(self) -> None:
        if not self.unserved:
            return
        now = self._services.now()
        with ExitStack() as stack:
            state = self._lock_triggers(stack, now)
            if not state.due:
                return
            expected: dict[str, ExpectedPlan] = {}
            if self._build:
                expected = self._plans_of_build(state, self._build)
            elif self._project.has_checkout:
                state, expected = self._plan(stack, state, now)
            self._run(state, expected)

    def _still_holds(self, event: TriggerEvent) -> bool:
        """The manifest may have changed while it waited."""
        trigger = self._triggers.get(event.sync)
        holds = {"schedule": trigger is not None and trigger.timed, "fault": trigger is None}
        return event.sync in self._syncs and holds.get(event.kind, True)

    def _lock_triggers(self, stack: ExitStack, now: datetime) -> TriggerState:
        state = TriggerState(stack, self._project, self._syncs, self.unserved, now)
        self.unserved = state.locked_elsewhere + state.due
        return state

    def _plan(
        self, stack: ExitStack, state: TriggerState, now: datetime
    ) -> tuple[TriggerState, dict[str, ExpectedPlan]]:
        syncs = list(valid_and_enabled([self._syncs[name] for name in sorted({event.sync for event in state.due})]))
        before = state.store.newest_plans()
        if alone := admits_one_process(self._project):
            stack.close()
        self._services.dbt.plan(self._project, syncs)
        # dbt has written the manifest anew, from files that may have changed.
        self._project = replace(self._project, given_manifest=None)
        if alone:
            state = self._lock_triggers(stack, now)
        # Sending the old plan would report "in sync" of a model that nobody looked at.
        refusal = RetlError("dbt made no fresh plan for it. See dbt's output in the server's log.")
        return state, {s.name: ExpectedPlan(refusal, never=before[s.name].plan_id) for s in syncs if s.name in before}

    def _plans_of_build(self, state: TriggerState, build: Build) -> dict[str, ExpectedPlan]:
        """Events that leave nothing to send are marked as served."""
        build = self._with_missed_runs(state, build)
        plans = state.store.newest_plans()
        expected = build.expected_plans([self._syncs[event.sync] for event in state.due], plans)
        for event in list(state.due):
            if job := self._replacing_job(build, event.sync, plans.get(event.sync)):
                log.info(f"{event.sync}: a later run of the job {job} has replaced its plan, and fires if it succeeds.")
            if job or event.sync not in expected:
                state.due.remove(event)
                self._mark_served(state, event)
        return expected

    def _replacing_job(self, build: Build, sync: str, plan: Plan | None) -> int | None:
        """The job that has planned the sync since the build, if it is one that triggers the sync."""
        job = plan.cloud_job_id if plan and build.overtaken_by(plan) else None
        if job and job in self._project.config.cloud_targets and self._triggers[sync].follows(int(job)):
            return int(job)
        return None

    def _with_missed_runs(self, state: TriggerState, build: Build) -> Build:
        """A run that this server missed may have built a model that the newest did not."""
        through = min(filter(None, map(state.served_through, state.due)), default=None)
        if through is None:
            return build
        work = Work(set(build.work.invocations), set(build.work.nodes))
        with CloudClient(self._project.config, self._services.stop) as cloud:
            missed = takewhile(lambda run: run.ended_at > through, cloud.successes(build.job))
            for run in islice((run for run in missed if run.ended_at < build.run.ended_at), MOST_MISSED_RUNS):
                work.read(cloud, cloud.run(run.id))
        return replace(build, work=work)

    def _run(self, state: TriggerState, expected: dict[str, ExpectedPlan]) -> None:
        services, current = self._services, _by_name(self._project)
        syncs = [current[name] for name in sorted({event.sync for event in state.due}) if name in current]
        if services.stop.is_set():
            return
        causes = {event.sync: self._cause(event) for event in state.due}
        options = RunOptions(causes, expected_plans=expected, threads=services.threads)
        state.store.refresh()
        context = RunContext(self._project, state.store, options, services.limiters)
        result = run_and_follow_up(context, syncs, cancel=services.stop, build=self._build)
        for run in result.syncs:
            services.metrics.count_run(run)
            log.info(_in_words(run))
        for follow_up in result.follow_ups:
            services.metrics.follow_ups.labels(follow_up.kind, follow_up.status).inc()
            log.info(str(follow_up))
        again = cut_short(result.syncs, Order(self._project.manifest.syncs))
        for event in state.due:
            if event.sync not in again:
                self._mark_served(state, event)

    def _mark_served(self, state: TriggerState, event: TriggerEvent) -> None:
        state.mark_served(event)
        self.unserved.remove(event)

    def _cause(self, event: TriggerEvent) -> str:
        if event.build:
            return event.build.label
        return {"request": "request", "fault": "serve"}.get(event.kind) or self._triggers[event.sync].kind


def _in_words(run: Run) -> str:
    counts = f", {run.delivered:,} delivered, {run.failed:,} failed" if run.claimed else ""
    return f"{run.sync_name}: {run.status}{counts} ({run.triggered_by})" + (f": {run.error}" if run.error else "")
