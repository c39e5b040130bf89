"""A run with all that follows it, for `Project.run` and the server alike."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dbt_retl.api.results import RunResult
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.sync.run import RunContext
from dbt_retl.sync.run_many import SyncEvent, run_syncs
from dbt_retl.sync.status import Overview, unclaimed_warnings

if TYPE_CHECKING:
    from dbt_retl.dbt_cloud.builds import Build
    from dbt_retl.dbt_cloud.client import CloudRun


def run_and_follow_up(
    context: RunContext,
    syncs: Sequence[Sync],
    on_event: Callable[[SyncEvent], None] = lambda event: None,
    cancel: threading.Event | None = None,
    build: "Build | None" = None,
) -> RunResult:
    """A run on a store that is open already, with its post-run actions and alerts."""
    files, store, options = context.project, context.store, context.options
    warnings = unclaimed_warnings(files, store)
    results = run_syncs(context, syncs, on_event, cancel)
    warnings += [f"{result.sync_name}: {warning}" for result in results for warning in result.warnings]
    unused = options.approve - {id for result in results for id in (result.plan_id or "", *result.approvals)}
    warnings += [f"{plan_id} covers no held plan of a selected sync, so it approved nothing." for plan_id in unused]
    result = RunResult(results, warnings, options.run_id)
    if _has_follow_ups(files, syncs) and not (options.dry_run or options.baseline):
        from dbt_retl.alerts.after_run import follow_up

        result.follow_ups = follow_up(files, store, syncs, results, context.limiters, build.job if build else None)
    return result


def cloud_build(
    files: ProjectFiles,
    *,
    run_id: int | None = None,
    job_id: int | None = None,
    minutes: float = 360,
    keep_manifest: bool = False,
    on_found: "Callable[[CloudRun], None]" = lambda run: None,
    cancel: threading.Event | None = None,
) -> "Build":
    """What `Project.run` takes as `build`: a dbt Cloud run once it has succeeded, or else the job's latest success."""
    from dbt_retl.dbt_cloud import builds
    from dbt_retl.dbt_cloud.client import CloudClient

    files.profile  # noqa: B018 - a missing profile shows before the wait, not after it
    with CloudClient(files.config, cancel) as cloud:
        run = builds.latest_run(cloud, job_id or 0) if run_id is None else cloud.run(run_id)
        on_found(run)
        build, manifest = builds.download(cloud, builds.await_success(cloud, run, minutes))
    if keep_manifest:
        builds.keep(manifest, files.manifest_file)
    return build


def compare_live(context: RunContext, views: Sequence[Overview]) -> None:
    """A dry run of each sync by itself, so that one which is held does not hide those that run after it."""
    for view in views:
        if view.state in ("pending", "held"):
            [result] = run_syncs(context, [view.sync])
            view.comparison = result.comparison
            if not result.ok:
                view.state, view.reason = result.status, result.error


def _has_follow_ups(files: ProjectFiles, syncs: Sequence[Sync]) -> bool:
    return files.config.file.alerts is not None or any(sync.written.get("post_run") for sync in syncs)
