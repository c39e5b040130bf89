"""Post-run actions. Each happens once for a request, however many of its syncs name it."""

from collections import defaultdict
from collections.abc import Sequence
from uuid import uuid4

from dbt_retl.alerts.finished import FinishedSync, FollowUp, target_for
from dbt_retl.alerts.messages import facts, post
from dbt_retl.check.automation import action_problem
from dbt_retl.dbt_cloud.client import CloudClient
from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.automation import PostRun
from dbt_retl.project.files import ProjectFiles
from dbt_retl.redaction import redact
from dbt_retl.sync.binding import RateLimiters


def run_actions(
    project: ProjectFiles, finished: Sequence[FinishedSync], limiters: RateLimiters, after_job: int | None
) -> list[FollowUp]:
    """`after_job` is the dbt Cloud job whose run is being delivered."""
    follow_ups = []
    due: dict[tuple[int | None, str, str, str], dict[str, FinishedSync]] = defaultdict(dict)
    for one in finished:
        for action in _due(one):
            try:
                target = _target(project, one, action, after_job)
            except RetlError as error:
                follow_ups.append(_failed(_name(action.dbt_cloud_job, action.webhook), [one], error))
                continue
            if target is None:
                follow_ups.append(_passed_over(project, one, action))
            else:
                webhook = project.config.entry(action.webhook)[0] if action.webhook else ""
                due[action.dbt_cloud_job, webhook, target, action.path.lstrip("/")][one.sync.name] = one
    for (job, webhook, target, path), requesters in due.items():
        name, runs = _name(job, webhook), [one.result for one in requesters.values()]
        try:
            if job:
                with CloudClient(project.config) as cloud:
                    detail = f"started the run {cloud.start(job, 'dbt-retl, after ' + ', '.join(requesters))}."
            else:
                event = {"event": "post_run", "event_id": str(uuid4()), "syncs": list(map(facts, runs))}
                post(limiters, project.config.destination_target(webhook, target), path, event)
                detail = ""
            follow_ups.append(FollowUp("action", name, list(requesters), "succeeded", detail))
        except RetlError as error:
            follow_ups.append(_failed(name, list(requesters.values()), error))
    return follow_ups


def _due(one: FinishedSync) -> list[PostRun]:
    try:
        actions = one.sync.block.post_run
    except ConfigError:
        return []
    run = one.result
    succeeded = run.status == "succeeded"
    holds = {"succeeded": succeeded, "changed": succeeded and run.delivered, "failed": not succeeded, "always": True}
    return [action for action in actions if holds[action.when]]


def _target(project: ProjectFiles, one: FinishedSync, action: PostRun, after_job: int | None) -> str | None:
    """A webhook's target, or nothing for a job. None if the action is not for this target."""
    if problem := action_problem(project, one.sync, action):
        raise ConfigError(f"{one.sync.location}: post_run: {problem}")
    if action.webhook:
        return target_for(project, action.webhook, one.cloud_target)
    if action.dbt_cloud_job == after_job:
        raise ConfigError(
            f"{one.sync.location}: post_run: this run follows the job {after_job}, so that starting it would "
            "trigger this sync again. Start another job."
        )
    # A developer's run must not start a production job.
    own_targets = {one.cloud_target or project.profile.target}
    if one.cloud_target == "default":
        own_targets.add(project.profile.target)
    return "" if own_targets.intersection(_job_targets(project, action)) else None


def _job_targets(project: ProjectFiles, action: PostRun) -> Sequence[str]:
    return action.targets or [project.config.cloud_targets[str(action.dbt_cloud_job)]]


def _passed_over(project: ProjectFiles, one: FinishedSync, action: PostRun) -> FollowUp:
    if action.webhook:
        why = f"its destination exists only for: {', '.join(project.config.entry(action.webhook)[1].targets)}."
    else:
        why = f"it follows only runs of the target {', '.join(_job_targets(project, action))}. `targets` can name more."
    return FollowUp("action", _name(action.dbt_cloud_job, action.webhook), [one.sync.name], "skipped", why)


def _name(job: int | None, webhook: str | None) -> str:
    return f"dbt_cloud_job {job}" if job else f"webhook {webhook}"


def _failed(name: str, requesters: Sequence[FinishedSync], error: RetlError) -> FollowUp:
    for one in requesters:
        one.failed_actions.append(name)
    return FollowUp("action", name, [one.sync.name for one in requesters], "failed", redact(str(error)))
