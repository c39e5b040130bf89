"""What is wrong in triggers, post-run actions and their sections of retl.yml, found with no network."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from dbt_retl.errors import ConfigError
from dbt_retl.project.automation import Alerts, DbtCloud, PostRun, Serve
from dbt_retl.project.config import Config
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.project.yaml_file import render, unset_variables
from dbt_retl.validation import Model, keyword, validate

API_KEYS = ("base_url", "account_id", "token")


def automation_problems(project: ProjectFiles, syncs: Sequence[Sync]) -> list[str]:
    """A faulty block is left out: `sync.block` raises for it, a faulty `trigger` or `post_run` included."""
    config, problems = project.config, []
    for name, model in (("dbt_cloud", DbtCloud), ("serve", Serve)):
        try:
            _section_at_hand(config, name, model)
        except ConfigError as error:
            problems += str(error).splitlines()
    for found in (_alert_problems(config), *(_sync_problems(project, sync) for sync in valid_and_enabled(syncs))):
        try:
            for problem in found:
                problems.append(problem)
        except ConfigError as error:
            problems += str(error).splitlines()
    return list(dict.fromkeys(problems))


def valid_and_enabled(syncs: Sequence[Sync]) -> Iterator[Sync]:
    """The syncs that are enabled and have a valid block."""
    for sync in syncs:
        with suppress(ConfigError):
            if sync.block.enabled:
                yield sync


def _section_at_hand(config: Config, name: str, model: type[Model]) -> Model:
    """Leaves out keys whose variables are not set: only the machine that calls dbt Cloud or serves has them."""
    written = getattr(config.file, name) or {}
    at_hand = {key: None if unset_variables(value) else value for key, value in written.items()}
    where = f"{config.path}, {name}"
    return validate(model, render(at_hand, where, secret=True), where)


def _alert_problems(config: Config) -> Iterator[str]:
    alerts = config.section("alerts", Alerts)
    for recipient in alerts.notify if alerts else ():
        if problem := _unfit(config, recipient.destination, ("slack", "http")):
            yield f"{config.path}, alerts: notify: {problem}"
        elif keyword((entry := config.entry(recipient.destination)[1]).type) == "slack":
            for target, settings in entry.targets.items():
                if ("token" in map(keyword, settings or {})) != bool(recipient.object):
                    yield (
                        f"{config.path}, alerts: notify: '{recipient.destination}' does not fit the target {target}. "
                        "Name a channel in `object` if the destination has a `token`, and only then."
                    )


def _unfit(config: Config, name: str, types: tuple[str, ...]) -> str | None:
    try:
        name, entry = config.entry(name)
    except ConfigError as error:
        return str(error)
    if keyword(entry.type) not in types:
        return f"the destination '{name}' has the type {entry.type}. Name one of the type {' or '.join(types)}."
    return None


def _sync_problems(project: ProjectFiles, sync: Sync) -> Iterator[str]:
    config, trigger = project.config, sync.block.trigger
    if trigger.dbt_cloud is not None:
        problems = [_unusable_job(config, job) for job in trigger.dbt_cloud or map(int, config.cloud_targets)]
        for problem in problems or [f"{config.path} lists no job. Add one under dbt_cloud.jobs."]:
            if problem:
                yield f"{sync.location}: trigger: {problem}"
    for action in sync.block.post_run:
        if problem := action_problem(project, sync, action):
            yield f"{sync.location}: post_run: {problem}"


def action_problem(project: ProjectFiles, sync: Sync, action: PostRun) -> str | None:
    if action.dbt_cloud_job is None:
        return _unfit(project.config, action.webhook or "", ("http",))
    return _unusable_job(project.config, action.dbt_cloud_job) or _loop(project, sync, action.dbt_cloud_job)


def _unusable_job(config: Config, job: int) -> str | None:
    if str(job) not in config.cloud_targets:
        return f"{config.path} does not list the job {job}. Add it under dbt_cloud.jobs."
    given = {keyword(key) for key, value in (config.file.dbt_cloud or {}).items() if value is not None}
    if missing := [key for key in API_KEYS if key not in given]:
        return f"{config.path} lacks what a call to dbt Cloud needs. Add {', '.join(missing)} under dbt_cloud."
    return None


def _loop(project: ProjectFiles, sync: Sync, first: int) -> str | None:
    """Follows jobs to the syncs that they trigger, and those to the jobs that they start."""
    syncs = list(valid_and_enabled(project.manifest.syncs))
    routes, seen = [(first, f"job {first}")], {first}
    for job, route in routes:
        if sync.block.trigger.follows(job):
            return (
                f"the job {first} would trigger this sync again ({sync.name} -> {route} -> {sync.name}). "
                "Start another job, or name other jobs in `trigger`."
            )
        for other in (other for other in syncs if other.block.trigger.follows(job)):
            for action in other.block.post_run:
                if action.dbt_cloud_job and action.dbt_cloud_job not in seen:
                    seen.add(action.dbt_cloud_job)
                    routes.append((action.dbt_cloud_job, f"{route} -> {other.name} -> job {action.dbt_cloud_job}"))
    return None
