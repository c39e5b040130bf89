"""Where the server gets its manifests: a file, or the runs of dbt Cloud jobs."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from dbt_retl.dbt_cloud import builds
from dbt_retl.dbt_cloud.client import CloudClient
from dbt_retl.errors import ConfigError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Manifest
from dbt_retl.validation import keyword
from dbt_retl_runner.serve.health import ServerHealth
from dbt_retl_runner.serve.log import log

_REREAD = timedelta(seconds=10)
_SOON_SECONDS = 2
_SOON_TIMES = 5


def _has_package(manifest: Manifest) -> bool:
    try:
        return bool(manifest.home)
    except ConfigError:
        return False


class ManifestFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read: tuple[int, int, int] | None = None
        self._not_before = datetime.min.replace(tzinfo=UTC)

    def _stamp(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            found = self._path.stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
        return None

    def changed(self, now: datetime) -> bool:
        """A file that is gone, as after `dbt clean`, leaves the last one in force."""
        return now >= self._not_before and self._stamp() not in (None, self._read)

    def read(self, load: Callable[[Manifest], None], now: datetime) -> None:
        stamp, self._not_before = self._stamp(), now + _REREAD
        load(Manifest.load(self._path))
        self._read, self._not_before = stamp, now


class CloudPoller:
    """Polls the listed jobs. A webhook only brings the next poll forward: what counts is what the API says."""

    def __init__(
        self,
        project: ProjectFiles,
        stop: threading.Event,
        health: ServerHealth,
        found: Callable[[builds.Build, bool], None],
    ) -> None:
        self._project, self._stop, self._health, self._found = project, stop, health, found
        with CloudClient(project.config) as cloud:
            self.account_id, self.jobs = cloud.account_id, cloud.jobs
        self._latest: dict[int, int] = {}
        self._newest = datetime.min.replace(tzinfo=UTC)
        self._announced: deque[int] = deque(maxlen=10_000)
        self._expected: dict[int, tuple[int, int]] = {}
        """By job, the run that a webhook named and the quick polls that are left for it."""
        self._poll_due = threading.Event()

    @classmethod
    def of(
        cls,
        project: ProjectFiles,
        stop: threading.Event,
        health: ServerHealth,
        found: Callable[[builds.Build, bool], None],
    ) -> Self | None:
        """None where retl.yml lists jobs only so that their plans count."""
        calls = "token" in map(keyword, project.config.file.dbt_cloud or {})
        return cls(project, stop, health, found) if calls and project.config.cloud_targets else None

    def expect_run(self, job: int, run: int) -> bool:
        """Takes a webhook's word that a run has succeeded. False for a replay."""
        if run in self._announced or self._latest.get(job) == run:
            return False
        self._announced.append(run)
        self._expected[job] = run, _SOON_TIMES
        self._poll_due.set()
        return True

    def poll_now(self) -> None:
        self._poll_due.set()

    def keep_polling(self, seconds: float) -> None:
        while not self._stop.is_set():
            self.poll()
            self._poll_due.wait(min(seconds, _SOON_SECONDS) if self._expected else seconds)
            self._poll_due.clear()

    def poll(self) -> None:
        project = replace(self._project)
        with self._health.watching("dbt Cloud"), CloudClient(project.config, self._stop) as cloud:
            self.jobs = cloud.jobs
            for job in self.jobs:
                with self._health.watching(f"the dbt Cloud job {job}"):
                    self._poll_job(project, cloud, job)
                if self._stop.is_set():
                    return
        for job, expected in self._expected.copy().items():
            run, left = expected
            if self._expected[job] is expected:
                self._expected[job] = run, left - 1
                if left <= 1 or self._latest.get(job) == run:
                    del self._expected[job]

    def _poll_job(self, project: ProjectFiles, cloud: CloudClient, job: int) -> None:
        run = next(cloud.successes(job), None)
        if run is None or run.still_saving or self._latest.get(job) == run.id:
            return
        try:
            build, manifest = builds.download(cloud, run)
        except builds.NothingBuilt:
            log.info(f"The dbt Cloud run {run.id} of the job {job} built nothing.")
        else:
            # A job that is listed only to be started may belong to another project.
            if _has_package(build.manifest):
                log.info(f"The dbt Cloud run {run.id} of the job {job} has succeeded.")
                newest = run.ended_at > self._newest
                self._found(build, newest)
                self._newest = max(self._newest, run.ended_at)
                if newest and not (project.has_checkout or project.manifest_path):
                    builds.keep(manifest, project.manifest_file)
        self._latest[job] = run.id
