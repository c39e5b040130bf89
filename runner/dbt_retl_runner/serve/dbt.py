"""Runs dbt in the project at hand, one command at a time."""

import json
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence

from dbt_retl.delivery.pacing import Stopped
from dbt_retl.project.dbt_command import dbt_command
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl_runner.serve.log import log

_GRACE_SECONDS = 20
_TAIL_BYTES = 4000


class Dbt:
    def __init__(self, stop: threading.Event, minutes: float) -> None:
        self._stop = stop
        self._minutes = minutes
        self._turn = threading.Lock()

    def plan(self, project: ProjectFiles, syncs: Sequence[Sync]) -> None:
        """Plans afresh, or builds. The plans show how it went."""
        for builds in (True, False):
            group = [sync for sync in syncs if bool(sync.block.trigger.build) == builds]
            if not group:
                continue
            code = self.run(project, _arguments(group, builds))
            # A SQL error in one sync's diff ends the hook for all, and must not keep the others back.
            # From `build`, 1 only means that a model or test failed.
            if len(group) > 1 and code > (1 if builds else 0):
                for sync in group:
                    self.run(project, _arguments([sync], builds))

    def run(self, project: ProjectFiles, arguments: Sequence[str]) -> int:
        command = dbt_command(project, arguments, "pass --manifest to send only what is pending")
        with self._turn, tempfile.TemporaryFile() as output:
            self._unless_stopped()
            log.info(f"dbt {' '.join(arguments)}")
            process = subprocess.Popen(
                command,
                cwd=project.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            code = self._wait(process)
            self._unless_stopped()
            if code:
                output.seek(max(0, output.seek(0, 2) - _TAIL_BYTES))
                log.warning(f"dbt ended with code {code}:\n{output.read().decode(errors='replace').strip()}")
            return code

    def _wait(self, process: subprocess.Popen[bytes]) -> int:
        deadline = time.monotonic() + self._minutes * 60
        while process.poll() is None:
            if self._stop.wait(0.1) or time.monotonic() > deadline:
                log.info("Stopping dbt." if self._stop.is_set() else "Stopping dbt: it has passed serve.dbt_minutes.")
                # On SIGINT dbt cancels its queries.
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(_GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
                # Below zero, as for a signal, whatever dbt says: it is not to be tried again sync by sync.
                return -abs(process.wait()) or -1
        return process.returncode

    def _unless_stopped(self) -> None:
        if self._stop.is_set():
            raise Stopped("the server was stopped")


def _arguments(syncs: Sequence[Sync], builds: bool) -> list[str]:
    if not builds:
        return ["run-operation", "retl_plan", "--args", json.dumps({"sync": [sync.name for sync in syncs]})]
    selectors = (("+" if sync.block.trigger.build == "upstream" else "") + sync.model for sync in syncs)
    return ["build", "--select", *dict.fromkeys(selectors)]
