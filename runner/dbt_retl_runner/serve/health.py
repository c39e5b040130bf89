"""Faults of the server's own parts. Their state is in memory, as the warehouse may be the fault."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from dbt_retl.alerts.alerts import HEALTHY, Alert, recipients, send_alert
from dbt_retl.delivery.pacing import Stopped
from dbt_retl.errors import RetlError
from dbt_retl.project.automation import Recipient
from dbt_retl.project.files import ProjectFiles
from dbt_retl.sync.binding import RateLimiters
from dbt_retl_runner.serve.log import explained, log

# One failure can be dbt in the midst of writing the manifest, or holding a DuckDB file.
ALERT_AFTER = 3


class ServerHealth:
    def __init__(self, project: ProjectFiles, limiters: RateLimiters) -> None:
        self._project, self._limiters = project, limiters
        self._failures: dict[str, int] = {}
        self._causes: dict[str, str] = {}
        self._told: dict[tuple[str, Recipient], str] = {}
        self._telling = threading.Lock()

    def failing(self) -> dict[str, bool]:
        return {part: bool(count) for part, count in self._failures.copy().items()}

    @contextmanager
    def watching(self, part: str) -> Iterator[None]:
        """Logs what is raised, once while it stays the same, and carries on."""
        try:
            yield
        except Stopped:
            return
        except Exception as error:
            self._failures[part] = self._failures.get(part, 0) + 1
            if self._causes.get(part) != (cause := explained(error)):
                log.warning(f"Trouble with {part}, which is tried again: {cause}")
            self._causes[part] = cause
        else:
            self._failures[part] = 0
            if self._causes.pop(part, None):
                log.info(f"The trouble with {part} is over.")
        self._alert(part)

    def _alert(self, part: str) -> None:
        failing = self._failures[part] >= ALERT_AFTER
        if not failing and (self._failures[part] or not self._told):
            return
        state = "server_failing" if failing else HEALTHY
        text = f"the server has trouble with {part}. See its log." if failing else f"the trouble with {part} is over."
        # A faulty retl.yml is the trouble that was just logged.
        with self._telling, suppress(RetlError):
            project = replace(self._project)
            for recipient in recipients(project):
                if self._told.get((part, recipient), HEALTHY) != state:
                    self._tell(project, part, recipient, Alert(state, text))

    def _tell(self, project: ProjectFiles, part: str, recipient: Recipient, alert: Alert) -> None:
        follow_up = send_alert(project, self._limiters, recipient, alert)
        if follow_up is None:
            return
        log.info(str(follow_up))
        if follow_up.status != "succeeded":
            return
        if alert.state == HEALTHY:
            del self._told[part, recipient]
        else:
            self._told[part, recipient] = alert.state
