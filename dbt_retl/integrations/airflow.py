"""An Airflow operator that runs syncs, and a task group with a task for each."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import BaseOperator, Context, TaskGroup

from dbt_retl.api import ConfigError, Project, RunResult, SyncEvent
from dbt_retl.api.run import cloud_build
from dbt_retl.api.selection import Selection, terms
from dbt_retl.integrations.steps import metadata_of, run_step, selector, step_name
from dbt_retl.project.manifest import Manifest, Sync
from dbt_retl.sync.order import Order
from dbt_retl.sync.sharing import object_of

APPROVE = "retl_approve"
"""The key of a DAG run's configuration that lists the held plans to send."""


class RetlOperator(BaseOperator):
    """Sends what is pending, as `dbt-retl run` does. Its XCom has each sync's status, counts and cause."""

    template_fields = ("project_dir", "target", "profiles_dir", "manifest", "select", "exclude", "dbt_cloud_run")

    def __init__(
        self,
        *,
        project_dir: str | Path,
        select: Selection = (),
        exclude: Selection = (),
        target: str | None = None,
        profiles_dir: str | Path | None = None,
        profile: str | None = None,
        profile_config: Any = None,
        manifest: str | Path | None = None,
        dbt_cloud_run: Any = None,
        threads: int = 4,
        after: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        """`profile_config` is Cosmos's. `after` gives the task of each sync that must have got to its end first."""
        super().__init__(**kwargs)
        self.project_dir, self.manifest = project_dir, manifest
        self.select, self.exclude = select, exclude
        self.target, self.profiles_dir, self.profile = target, profiles_dir, profile
        self.profile_config, self.threads, self.after = profile_config, threads, dict(after or {})
        self.dbt_cloud_run = dbt_cloud_run
        # The ID renders to None if its task failed, and that must not mean "send the newest plan".
        self.follows_dbt_cloud = dbt_cloud_run is not None

    @cached_property
    def _cancel(self) -> threading.Event:
        """Made late, as Airflow copies operators and a lock cannot be copied."""
        return threading.Event()

    def on_kill(self) -> None:
        self._cancel.set()

    def execute(self, context: Context) -> None:
        instance, dag_run = context["ti"], context["dag_run"]
        self._require_earlier_syncs(instance)
        approve = terms((dag_run.conf or {}).get(APPROVE) or ())

        with self._project() as project:

            def run(on_event: Callable[[SyncEvent], None], cancel: threading.Event) -> RunResult:
                build = None
                if self.follows_dbt_cloud:
                    build = cloud_build(project.files(), run_id=self._cloud_run_id(), cancel=cancel)
                return project.run(
                    self.select,
                    self.exclude,
                    approve=approve,
                    threads=self.threads,
                    triggered_by=build.label if build else f"airflow {self.dag_id} {dag_run.run_id}",
                    on_event=on_event,
                    cancel=cancel,
                    build=build,
                )

            report = run_step(run, self._cancel, self.log.log)
        # Not returned, as a task that fails has counts too.
        instance.xcom_push("return_value", {each.sync_name: metadata_of(each) for each in report.results})
        if report.interruption:
            raise report.interruption
        if report.failure:
            config = json.dumps({APPROVE: report.held_plans})
            hint = f"\nTo approve from Airflow, trigger the DAG with {config}" if report.held_plans else ""
            raise (AirflowException if report.worth_retrying else AirflowFailException)(report.failure + hint)

    def _require_earlier_syncs(self, instance: Any) -> None:
        """A task's state cannot tell: one that failed for single rows does not stop the syncs after it."""
        for name, task_id in self.after.items():
            reported = instance.xcom_pull(task_ids=task_id)
            facts = {"status": "not run", "completed": False} if reported is None else reported.get(name)
            # A sync has no entry if the dbt Cloud run did not build it.
            if facts and not facts["completed"] and facts["status"] != "disabled":
                raise AirflowFailException(
                    f"This sync runs after {name}, which did not finish ({facts['status']}). "
                    f"Mend that, then clear {task_id} with its downstream tasks."
                )

    def _cloud_run_id(self) -> int:
        if not str(self.dbt_cloud_run).isdecimal():
            raise ConfigError(
                f"dbt_cloud_run is '{self.dbt_cloud_run}' and not the ID of a run, so nothing is sent. "
                "See whether the task that runs the job has succeeded."
            )
        return int(self.dbt_cloud_run)

    @contextmanager
    def _project(self) -> Iterator[Project]:
        project = partial(Project, self.project_dir, manifest=self.manifest)
        if not (config := self.profile_config):
            yield project(target=self.target, profiles_dir=self.profiles_dir, profile=self.profile)
            return
        with config.ensure_profile() as (path, variables):
            if Path(path).name != "profiles.yml":
                raise AirflowFailException(
                    f"{path}: dbt reads profiles only from a file named profiles.yml. Rename it."
                )
            # A profile that Cosmos makes of a connection has its secrets in these. The process is this task's alone.
            os.environ.update({name: str(value) for name, value in variables.items()})
            yield project(target=config.target_name, profiles_dir=Path(path).parent, profile=config.profile_name)


class RetlTaskGroup(TaskGroup):
    """A task for each sync, between the empty tasks `syncs-start` and `syncs-end`. It reads only the manifest."""

    def __init__(
        self,
        group_id: str = "retl",
        *,
        project_dir: str | Path,
        select: Selection = (),
        exclude: Selection = (),
        manifest: str | Path | None = None,
        operator_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """`operator_args` go to each `RetlOperator`, and `kwargs` to the `TaskGroup`."""
        super().__init__(group_id=group_id, **kwargs)
        read = Project(project_dir, manifest=manifest).files().manifest
        syncs = {sync.name: sync for sync in Project(manifest=read).syncs(select, exclude)}
        order, inside = Order(read.syncs), {"dag": self.dag, "task_group": self}
        # Whatever failed upstream, the gate decides which syncs may go. The end keeps a failure from being hidden.
        self._start = EmptyOperator(task_id="syncs-start", trigger_rule="all_done", **inside)
        self._end = EmptyOperator(task_id="syncs-end", trigger_rule="none_failed", **inside)
        self._end.set_upstream(self._start)
        self.sync_tasks: dict[str, RetlOperator] = {}
        last_at: dict[tuple[str, str], RetlOperator] = {}
        before = {name: sorted(order.before(name) & syncs.keys()) for name in syncs}
        for name in TopologicalSorter(before).static_order():
            earlier = {other: self.sync_tasks[other] for other in before[name]}
            task = self.sync_tasks[name] = RetlOperator(
                task_id=step_name(name),
                project_dir=project_dir,
                manifest=manifest,
                select=selector(syncs[name]),
                after={other: each.task_id for other, each in earlier.items()},
                trigger_rule="all_done",
                **inside,
                **operator_args or {},
            )
            shared = _shared_things(syncs[name], read)
            task.set_upstream([self._start, *earlier.values(), *(last_at[each] for each in shared if each in last_at)])
            task.set_downstream(self._end)
            last_at |= dict.fromkeys(shared, task)

    def update_relative(self, other: Any, upstream: bool = True, edge_modifier: Any = None) -> None:
        """Waits for every task before `other` too, since a task is `upstream_failed` while others still run."""
        super().update_relative(other, upstream, edge_modifier)
        if not upstream:
            return
        waiting = list(other.leaves)
        self._end.set_upstream(waiting)
        while waiting:
            task = waiting.pop()
            if task.task_id not in self._start.upstream_task_ids:
                self._start.set_upstream(task)
                waiting += task.upstream_list


def _shared_things(sync: Sync, manifest: Manifest) -> Sequence[tuple[str, str]]:
    """What two processes must not use at once: they could pass a rate limit, or both create one record."""
    things = [("destination", sync.destination.lower())]
    if object_of(sync) and sync.mode.writes and not sync.mode.events:
        # Two destinations can be one account.
        things.append(("object", object_of(sync)))
    return [("file", "")] if manifest.adapter == "duckdb" else things
