"""Sends hand-made changes through the real delivery layer."""

import itertools
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dbt_retl import exact_json
from dbt_retl.delivery.dispatcher import Dispatcher
from dbt_retl.delivery.pacing import Clock, RateLimiter, Stopped
from dbt_retl.delivery.session import Session
from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.changes import Change, Outcome
from dbt_retl.destinations.contract import Destination, SyncInfo
from dbt_retl.errors import RetlError
from dbt_retl.validation import validate


class StillClock(Clock):
    """Only waits move it, and they take no time. Give a fake its `now` to test rate limits on a busy machine."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return self.seconds

    def wait(self, seconds: float, stop: threading.Event) -> None:
        if seconds > 0 and stop.is_set():
            raise Stopped("the run was stopped")
        with self._lock:
            self.seconds += max(seconds, 0)


class SkippingClock(Clock):
    """Real time, less the waits. A request that times out counts against `retry_for`, and threads wait together."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.monotonic() + self._skipped

    def wait(self, seconds: float, stop: threading.Event) -> None:
        until = self.now() + seconds
        super().wait(min(seconds, 0.001), stop)
        with self._lock:
            self._skipped += max(0.0, until - self.now())


@dataclass
class Delivered:
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    error: RetlError | None = None
    """What stopped the run, if anything did."""

    def __getitem__(self, change: Change) -> Outcome:
        return self.outcomes[change.seq]

    def statuses(self, changes: Sequence[Change]) -> list[str | None]:
        return [self[change].status if change.seq in self.outcomes else None for change in changes]

    def record(self, outcome: Outcome) -> None:
        self.outcomes.update((change.seq, outcome) for change in outcome.changes)

    def sending(self, seq: int) -> None:
        """Nothing is stored here, so there is nothing to claim."""

    def before_commit(self) -> None:
        """Nor any brake to apply."""

    def tick(self) -> None:
        """Nor anything to checkpoint."""


class Driver:
    """Each `run` is a new run with a new destination object. Only the memo carries over."""

    def __init__(
        self,
        destination: type[Destination[Any, Any]],
        settings: Mapping[str, Any],
        sync: SyncInfo,
        options: Mapping[str, Any] | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.sync = sync
        self.memo: dict[str, str] = {}
        self.clock = clock or SkippingClock()
        self._class = destination
        self._settings = validate(destination.settings_model, settings, "settings")
        self._options = validate(destination.options_model, options or {}, "options")
        self._seq = itertools.count(1)
        self._connect()

    def _connect(self) -> None:
        self.session = Session(RateLimiter(self._settings, self._class.limits, self.clock), memo=self.memo)
        self.destination = self._class(self._settings, self._options, self.sync, self.session)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.destination.close()
        self.session.close()

    def change(
        self, op: str, fields: Mapping[str, Any], *, former: Sequence[Mapping[str, Any]] = (), **flags: Any
    ) -> Change:
        """`fields` holds the match fields. `flags` are `in_doubt`, `must_exist` and the like."""
        seq = next(self._seq)
        return Change(
            seq=seq,
            change_id=uuid.uuid4().hex,
            op=op,
            primary_key=str(seq),
            match_json=exact_json.dumps({name: fields[name] for name in self.sync.match}),
            payload="{}" if op == "delete" else exact_json.dumps(fields),
            former_json=exact_json.dumps(former) if former else None,
        )._replace(**{"must_exist": self.sync.mode == "update_only", **flags})

    def crash(self, changes: Sequence[Change]) -> Delivered:
        """A run that dies as it first waits for a job. Send what has no outcome again, `in_doubt`."""

        def die(seconds: float) -> None:
            raise Stopped("the run crashed")

        self.session.sleep = die  # type: ignore[method-assign]
        return self.run(changes)

    def run(self, changes: Sequence[Change], shape: Shape | None = None) -> Delivered:
        delivered = Delivered()
        try:
            Dispatcher(self.destination, self.session, shape or Shape(), delivered).run([changes], len(changes))
        except RetlError as error:
            delivered.error = error
            if self.destination.staged():
                delivered.outcomes.clear()
        finally:
            self.close()
            self._connect()
        return delivered
