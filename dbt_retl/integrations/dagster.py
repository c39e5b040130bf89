"""Each sync as a Dagster asset, downstream of its dbt model."""

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DbtCliResource, DbtProject

from dbt_retl.api import Project
from dbt_retl.api.selection import Selection
from dbt_retl.integrations.steps import StepReport, cause_of, metadata_of, run_step, selector, step_name
from dbt_retl.project.manifest import Manifest, Sync
from dbt_retl.sync.order import Order

FOLLOWS_TAG = "dbt_retl/follows_run"
_Event = dg.DagsterEventType


class SyncConfig(dg.Config):
    approve: list[str] = []
    """The IDs of held plans to send."""


def sync_definitions(
    project: DbtProject,
    *,
    translator: DagsterDbtTranslator | None = None,
    select: Selection = (),
    exclude: Selection = (),
    name: str = "retl",
    dbt_resource_key: str = "dbt",
    parse_args: Sequence[str] = (),
    threads: int = 4,
    retry_policy: dg.RetryPolicy | None = None,
    op_tags: Mapping[str, Any] | None = None,
) -> dg.Definitions:
    """The assets, a job of them, and the sensors that run it for syncs which a run has left out.

    It reads only the project's manifest.
    """
    deployed = Project(project.project_dir, manifest=project.manifest_path)
    order = Order(deployed.syncs())
    syncs = {dg.AssetKey([name, step_name(sync.name)]): sync for sync in deployed.syncs(select, exclude)}
    if not syncs:
        return dg.Definitions()
    keys = {sync.name: key for key, sync in syncs.items()}
    manifest, translator = json.loads(project.manifest_path.read_bytes()), translator or DagsterDbtTranslator()
    models = {
        key: translator.get_asset_spec(manifest, sync.node["unique_id"], project).key for key, sync in syncs.items()
    }
    specs = [
        _spec(key, sync, [models[key], *(keys[other] for other in sorted(order.before(sync.name) & keys.keys()))])
        for key, sync in syncs.items()
    ]

    # One step for all, as only within a run do syncs share rate limits, take turns at an object, and share DuckDB.
    @dg.multi_asset(
        name=name,
        specs=specs,
        can_subset=True,
        required_resource_keys={dbt_resource_key},
        retry_policy=retry_policy,
        op_tags=op_tags,
    )
    def assets(context: dg.AssetExecutionContext, config: SyncConfig) -> Iterator[Any]:
        _await_steps_that_built(context, {models[key] for key in context.selected_asset_keys})
        run = partial(
            _as_dbt_sees_it(getattr(context.resources, dbt_resource_key), parse_args).run,
            [selector(syncs[key]) for key in context.selected_asset_keys],
            approve=config.approve,
            threads=threads,
            triggered_by=f"dagster run {context.run.run_id}",
        )
        yield from _events(run_step(run, threading.Event(), context.log.log), name)

    job = dg.define_asset_job(f"{name}_job", selection=[assets])
    statuses = (dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.SUCCESS)
    sensors = [_catch_up_sensor(assets, job, status, dbt_resource_key) for status in statuses]
    return dg.Definitions(assets=[assets], jobs=[job], sensors=sensors)


def _spec(key: dg.AssetKey, sync: Sync, deps: list[dg.AssetKey]) -> dg.AssetSpec:
    place = {"destination": sync.destination, "object": str(sync.written.get("object") or "")}
    return dg.AssetSpec(
        key,
        deps=deps,
        description=f"Sends the model {sync.model} to {sync.destination}.",
        group_name=key.path[0],
        metadata=place,
        skippable=True,
    )


def _await_steps_that_built(context: dg.AssetExecutionContext, models: set[dg.AssetKey]) -> None:
    """With `require_upstream_step_success: false` this step starts once the models are built, before dbt plans."""
    logged = partial(context.instance.all_logs, context.run.run_id)
    built = logged(_Event.ASSET_MATERIALIZATION)
    steps = {entry.step_key for entry in built if entry.dagster_event.asset_key in models}
    # A step that is up for a retry may need this one's place in the executor.
    endings = {_Event.STEP_SUCCESS, _Event.STEP_FAILURE, _Event.STEP_UP_FOR_RETRY}

    def running() -> list[str]:
        newest = {entry.step_key: entry.dagster_event_type for entry in logged({*endings, _Event.STEP_RESTARTED})}
        return sorted(step for step in steps if newest.get(step) not in endings)

    if awaited := running():
        context.log.info(f"Waiting for {', '.join(awaited)} to end, as dbt plans at the end of a build.")
        while running():
            time.sleep(1)


def _as_dbt_sees_it(dbt: DbtCliResource, parse_args: Sequence[str]) -> Project:
    """The deployed manifest may be of another target, and the build's own may be on another machine."""
    with TemporaryDirectory() as folder:
        dbt.cli(["parse", *parse_args], target_path=Path(folder)).wait()
        manifest = Manifest.load(Path(folder, "manifest.json"))
    profiles_dir = dbt.profiles_dir or _dbt_variable("PROFILES_DIR")
    return Project(
        dbt.project_dir,
        target=dbt.target or _dbt_variable("TARGET"),
        profile=dbt.profile or _dbt_variable("PROFILE"),
        # dagster-dbt runs dbt in the project's folder.
        profiles_dir=profiles_dir and Path(dbt.project_dir, profiles_dir),
        manifest=manifest,
    )


def _dbt_variable(name: str) -> str | None:
    return os.environ.get(f"DBT_ENGINE_{name}") or os.environ.get(f"DBT_{name}")


def _events(report: StepReport, name: str) -> Iterator[Any]:
    for result in report.results:
        event = dg.MaterializeResult if result.status == "succeeded" else dg.AssetObservation
        metadata = {label: value for label, value in metadata_of(result).items() if value is not None}
        yield event(asset_key=dg.AssetKey([name, step_name(result.sync_name)]), metadata=metadata)
    if report.interruption:
        raise report.interruption
    if report.failure:
        config = json.dumps({"ops": {name: {"config": {"approve": report.held_plans}}}})
        hint = f"\nTo approve from Dagster, launch with the config {config}" if report.held_plans else ""
        causes = {each.sync_name: cause for each in report.results if (cause := cause_of(each))}
        raise dg.Failure(report.failure + hint, metadata=causes, allow_retries=report.worth_retrying)


def _catch_up_sensor(
    assets: dg.AssetsDefinition, job: Any, status: dg.DagsterRunStatus, dbt_resource_key: str
) -> dg.SensorDefinition:
    """Dagster starts no step below one that failed, whichever of its assets did, nor below a missing output.

    dbt has planned by then, and its gate knows better which syncs may go.
    """
    step = assets.op.name

    @dg.run_status_sensor(
        name=f"{step}_after_{status.value.lower()}",
        description="Runs the syncs of a run that never started their step.",
        run_status=status,
        request_job=job,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def sensor(context: dg.RunStatusSensorContext) -> dg.RunRequest | None:
        run = context.dagster_run
        if FOLLOWS_TAG in run.tags or run.tags.get("dagster/will_retry") == "true":
            return None
        logged = partial(context.instance.all_logs, run.run_id)
        started = {entry.step_key for entry in logged(_Event.STEP_START)}
        planned = logged(_Event.ASSET_MATERIALIZATION_PLANNED)
        left_out = {entry.dagster_event.asset_key for entry in planned if entry.step_key not in started} & assets.keys
        if not left_out:
            return None
        config = {
            section: {key: run.run_config[section][key]}
            for section, key in (("ops", step), ("resources", dbt_resource_key))
            if key in (run.run_config.get(section) or {})
        }
        return dg.RunRequest(run.run_id, config, {FOLLOWS_TAG: run.run_id}, asset_selection=list(left_out))

    return sensor
