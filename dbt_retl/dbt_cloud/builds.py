"""What a dbt Cloud run built, and so which plans are its own."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from dbt_retl.dbt_cloud.client import ENDINGS, SUCCESS, CloudClient, CloudError, CloudRun
from dbt_retl.errors import ConfigError
from dbt_retl.project.manifest import Manifest, Sync
from dbt_retl.store.rows import Plan
from dbt_retl.sync.guards import Refused
from dbt_retl.sync.options import ExpectedPlan

# `docs generate` and `compile` also write results, which call models a success that they never built.
_BUILDING = ("build", "run", "test", "retry", "seed", "snapshot")


class NothingBuilt(CloudError):
    """The run had no command that could plan."""


@dataclass
class Work:
    """What the dbt commands of one run, or of several, did."""

    invocations: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)

    def read(self, cloud: CloudClient, run: CloudRun) -> int | None:
        """Adds a run that has its steps. Returns the step whose manifest to use."""
        building = operation = None
        for step in sorted(step.index for step in run.run_steps):
            results = cloud.artifact(run.id, step, "run_results.json") or {}
            which = (results.get("args") or {}).get("which")
            invocation = (results.get("metadata") or {}).get("invocation_id")
            # A step that writes no results is served those of the step before.
            if which in (*_BUILDING, "run-operation") and invocation and invocation not in self.invocations:
                self.invocations.add(invocation)
                self.nodes |= {result.get("unique_id") for result in results.get("results") or ()}
                if which in _BUILDING:
                    building = step
                else:
                    operation = step
        if run.retrying_run_id and run.retrying_run_id < run.id:
            # A retry resumes where the failed run stopped, so the two together are the job's work.
            failed = cloud.run(run.retrying_run_id)
            if failed.job_definition_id == run.job_definition_id and not failed.why_ci:
                self.read(cloud, failed)
        return building or operation


@dataclass
class Build:
    run: CloudRun
    work: Work
    manifest: Manifest

    @property
    def job(self) -> int:
        return self.run.job_definition_id

    @property
    def label(self) -> str:
        return f"dbt_cloud run {self.run.id}"

    def expected_plans(self, syncs: Sequence[Sync], plans: Mapping[str, Plan]) -> dict[str, ExpectedPlan]:
        """One for each of the syncs that is this run's to deliver."""
        pairs = ((sync, plans.get(sync.name)) for sync in syncs)
        return {sync.name: self._expected(sync, plan) for sync, plan in pairs if self._concerns(sync, plan)}

    def _concerns(self, sync: Sync, plan: Plan | None) -> bool:
        """Whether the run planned the sync, or built or tested its model."""
        model = sync.node["unique_id"]
        if model in self.work.nodes or (plan and plan.invocation_id in self.work.invocations):
            return True
        tests = (self.manifest.nodes.get(id, {}) for id in self.work.nodes if str(id).startswith("test."))
        return any(model in test.get("depends_on", {}).get("nodes", ()) for test in tests)

    def overtaken_by(self, plan: Plan | None) -> bool:
        return bool(plan and plan.invocation_id not in self.work.invocations and plan.planned_at > self.run.ended_at)

    def _expected(self, sync: Sync, plan: Plan | None) -> ExpectedPlan:
        """A run that only tested the model vouches for the plan that it found. Any other, for its own alone."""
        only_tested = sync.node["unique_id"] not in self.work.nodes and not self.overtaken_by(plan)
        is_vouched_for = plan is not None and (only_tested or plan.invocation_id in self.work.invocations)
        refusal = Refused(
            f"its newest plan was not made by the dbt Cloud run {self.run.id}. If a later run has replaced it, "
            "deliver that one once it has succeeded. If not, check that the profile reaches the job's warehouse, "
            "and that the vars retl_enabled and retl_targets let the job plan."
        )
        return ExpectedPlan(only=plan.plan_id if plan and is_vouched_for else "", refusal=refusal)


def download(cloud: CloudClient, run: CloudRun) -> tuple[Build, dict[str, Any]]:
    """The build, and its manifest as dbt wrote it."""
    if not run.run_steps:
        run = cloud.run(run.id)
    work = Work()
    step = work.read(cloud, run)
    if step is None:
        raise NothingBuilt(
            f"The dbt Cloud run {run.id} has no artifacts of a step that built. Add `dbt build` to the job "
            f"{run.job_definition_id}, and run it again."
        )
    content = cloud.artifact(run.id, step, "manifest.json") or {}
    try:
        return Build(run, work, Manifest(content)), content
    except (KeyError, TypeError, AttributeError):
        raise CloudError(
            f"The dbt Cloud run {run.id} has no whole manifest.json in step {step}. Run the job again."
        ) from None


def keep(manifest: dict[str, Any], path: Path) -> None:
    """Leaves a copy for `status`, `reset` and the like. Nothing here needs it, so the folder may be read-only."""
    partial = path.with_name(f".{uuid4().hex}.json")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        try:
            partial.write_text(json.dumps(manifest))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def latest_run(cloud: CloudClient, job: int) -> CloudRun:
    _require_listed(cloud, job)
    run = next(cloud.successes(job), None)
    if run is None:
        raise CloudError(f"The dbt Cloud job {job} has no successful run outside CI. Check the ID, or run the job.")
    return run


def await_success(cloud: CloudClient, run: CloudRun, minutes: float) -> CloudRun:
    _require_listed(cloud, run.job_definition_id)
    if run.why_ci:
        raise CloudError(f"The dbt Cloud run {run.id} {run.why_ci}, and is never delivered. Run a deployment job.")
    clock = cloud.session.limiter.clock
    deadline, pause = clock.now() + minutes * 60, 0.5
    while not run.has_ended or (run.status == SUCCESS and run.still_saving):
        if clock.now() >= deadline:
            raise CloudError(f"The dbt Cloud run {run.id} has not ended in {minutes:g} minutes. Raise --wait.")
        cloud.session.sleep(min(pause, deadline - clock.now()))
        run, pause = cloud.run(run.id), min(pause * 2, 15)
    if run.status != SUCCESS:
        raise CloudError(f"The dbt Cloud run {run.id} {ENDINGS[run.status]}, so nothing is sent. See its log.")
    return run


def _require_listed(cloud: CloudClient, job: int) -> None:
    if job not in cloud.jobs:
        listed = [str(id) for id in cloud.jobs] or ["none"]
        raise ConfigError(
            f"{cloud.config.path} does not list the dbt Cloud job {job}, only: {', '.join(listed)}. "
            "Add it under dbt_cloud.jobs, with the target name that it builds under."
        )
