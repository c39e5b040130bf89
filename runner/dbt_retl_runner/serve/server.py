"""Watches the clock, the manifest and dbt Cloud, and starts runs. While idle it leaves the warehouse alone."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from dbt_retl.check.automation import automation_problems, valid_and_enabled
from dbt_retl.dbt_cloud.builds import Build
from dbt_retl.errors import ConfigError
from dbt_retl.project.automation import Serve
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Manifest, Sync
from dbt_retl.project.selection import select
from dbt_retl.sync.order import Order
from dbt_retl_runner.serve.dbt import Dbt
from dbt_retl_runner.serve.health import ServerHealth
from dbt_retl_runner.serve.log import log
from dbt_retl_runner.serve.scheduler import Scheduler, TriggerEvent
from dbt_retl_runner.serve.sources import CloudPoller, ManifestFile
from dbt_retl_runner.serve.triggered_run import Services, TriggeredRun, admits_one_process

TICK_SECONDS = 0.25


class Server:
    def __init__(
        self,
        project: ProjectFiles,
        selection: tuple[Sequence[str], Sequence[str]] = ((), ()),
        threads: int = 4,
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        """Raises `ConfigError` for what no waiting would mend."""
        self.settings = project.config.section("serve", Serve) or Serve()
        self.stop = threading.Event()
        self.services = Services(self.stop, Dbt(self.stop, self.settings.dbt_minutes), now, threads)
        self.health = ServerHealth(project, self.services.limiters)
        self._project, self._selection = project, selection
        self._most_runs = 1 if admits_one_process(project) else threads
        self._scheduler, self._lock = Scheduler(), threading.RLock()
        self._runs: list[threading.Thread] = []
        self._manifest: Manifest | None = None
        self._warnings: set[str] = set()
        self.cloud = CloudPoller.of(project, self.stop, self.health, self._on_build)
        local = project.has_checkout or project.manifest_path or not self.cloud
        self._file = ManifestFile(project.manifest_file) if local else None

    def prepare(self) -> None:
        if self._file:
            if self._project.has_checkout and not self._project.manifest_file.exists():
                self.services.dbt.run(self._project, ["parse"])
            self._file.read(self._use_manifest, self.services.now())

    def run_until_stopped(self) -> None:
        """Until `stop`, and then until what is in flight is recorded."""
        while not self.stop.is_set():
            self.tick()
            self.stop.wait(TICK_SECONDS)
        self.join()

    def tick(self) -> None:
        if self._file and self._file.changed(self.services.now()):
            with self.health.watching("the manifest"):
                self._file.read(self._use_manifest, self.services.now())
        with self._lock:
            self._runs = [thread for thread in self._runs if thread.is_alive()]
            while len(self._runs) < self._most_runs and (batch := self._scheduler.take(self.services.now())):
                self._runs.append(threading.Thread(target=self._run, args=(batch,), name="retl-triggered-run"))
                self._runs[-1].start()

    def join(self) -> None:
        for thread in list(self._runs):
            thread.join()

    def request(self, name: str) -> str:
        """Queues a run, and returns the sync's own spelling. Raises `KeyError`, or `ConfigError` if it is off."""
        with self._lock:
            if self._manifest is None:
                raise ConfigError("No listed dbt Cloud job has given a manifest yet. Run one, or see the server's log.")
            name = {sync.name.lower(): sync.name for sync in self._served(self._manifest)}[name.lower()]
            if why := Order(self._manifest.syncs).disabled.get(name):
                raise ConfigError(f"{name} is off: {why}.")
            self._scheduler.add(TriggerEvent(name, "request", self.services.now()))
        return name

    def metrics_text(self) -> bytes:
        with self._lock:
            names = [sync.name for sync in self._manifest.syncs] if self._manifest else []
            return self.services.metrics.text(names, self._scheduler, self.health.failing())

    def _served(self, manifest: Manifest) -> list[Sync]:
        return select(manifest, *self._selection)

    def _use_manifest(self, manifest: Manifest) -> None:
        served, order = self._served(manifest), Order(manifest.syncs)
        with self._lock:
            self._manifest = manifest
            enabled = [sync for sync in served if sync.name not in order.disabled]
            self._scheduler.load(manifest.syncs, enabled, self.services.now())
            # A faulty block has no trigger to fire. A run sends nothing of it, but records the fault and alerts.
            faults = {sync.name: fault for sync in enabled if sync.written.get("trigger") and (fault := _fault(sync))}
            for name in (name for name, fault in faults.items() if fault not in self._warnings):
                self._scheduler.add(TriggerEvent(name, "fault", self.services.now()))
        warnings = {*faults.values(), *automation_problems(replace(self._project, given_manifest=manifest), enabled)}
        for warning in sorted(warnings - self._warnings):
            log.warning("Warning: %s", warning)
        self._warnings = warnings

    def _on_build(self, build: Build, newest: bool) -> None:
        if newest and not self._file:
            self._use_manifest(build.manifest)
        with self._lock:
            for sync in valid_and_enabled(self._served(build.manifest)):
                if sync.block.trigger.follows(build.job):
                    self._scheduler.add(TriggerEvent(sync.name, "dbt_cloud", self.services.now(), build))

    def _run(self, batch: list[TriggerEvent]) -> None:
        run = None
        try:
            with self.health.watching("runs"):
                manifest = batch[0].build.manifest if batch[0].build else self._manifest
                project = replace(self._project, given_manifest=manifest)
                run = TriggeredRun(self.services, project, batch)
                run.execute()
        finally:
            with self._lock:
                self._scheduler.finish(batch, run.unserved if run else batch, self.services.now())


def _fault(sync: Sync) -> str | None:
    try:
        sync.block  # noqa: B018
    except ConfigError as error:
        return str(error)
    return None
