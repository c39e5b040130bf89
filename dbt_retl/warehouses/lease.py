"""One runner a sync, where the warehouse has no locks: a claim that lapses unless it is renewed.

A runner adds its claims and then reads all claims, and holds a name only if its own is the one alive. Of two that race,
at least one sees the other. Claims and renewals are inserts, which never wait for each other, and one insert covers all
of a runner's syncs. Whether a claim is alive goes by the warehouse's clock; the holder's own clocks only ever make it
give up sooner.
"""

import logging
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self
from uuid import uuid4

from dbt_retl.errors import WarehouseError
from dbt_retl.warehouses.base import Busy, Lock, Warehouse, this_runner

log = logging.getLogger(__name__)

_RENEWALS = 5
"""In each term. The last fifth of a term is not trusted, which leaves requests in flight time to end."""
_LOOKS = 5


@dataclass(frozen=True, order=True)
class _Claim:
    since: datetime
    token: str
    name: str
    holder: str
    left: timedelta


class Lease(Lock):
    def __init__(self, warehouse: Warehouse, table: str, names: Collection[str], seconds: int) -> None:
        """`warehouse` is a connection of its own, so that no long statement holds up a renewal."""
        self._warehouse = warehouse
        self._table = table
        self._names = sorted(names)
        self._seconds = seconds
        self._renew_every = seconds / _RENEWALS
        self._token = uuid4().hex
        self._rivals: dict[str, _Claim] = {}
        self._lapsed: set[str] = set()
        self._renewed = _clocks()
        self._lost = False
        self._cause = "the warehouse did not answer in time, or this process was paused"
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="retl-lease", daemon=True)

    def __enter__(self) -> Self:
        try:
            self._renewed = _clocks()
            self._add_claims()
            self._outlast_rivals()
        except BaseException:
            self._withdraw(self._names)
            raise
        self.taken_at = time.monotonic()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        # A renewal that landed after the withdrawal would hold the syncs for another term.
        self._renewer.join(self._renew_every)
        if not self._renewer.is_alive():
            self._withdraw(self._names)

    @contextmanager
    def hold(self, name: str) -> Iterator[Lock]:
        if name not in self._names:
            rival = self._rivals[name]
            raise Busy(f"{rival.holder} (if it has died, its lease ends in {rival.left.total_seconds():.0f} s)")
        self.confirm()
        yield self

    def confirm(self) -> None:
        if self._is_lost():
            raise WarehouseError(
                f"the lease on {', '.join(self._names)} could not be renewed ({self._cause}), so another runner may "
                "hold it now and this one has stopped. Run again to send the rest."
            )

    def _is_lost(self) -> bool:
        """Once lost, lost for good: another runner may have come and gone."""
        elapsed = max(now - then for now, then in zip(_clocks(), self._renewed, strict=True))
        if elapsed >= self._seconds - self._renew_every:
            self._lost = True
        return self._lost

    def _add_claims(self) -> None:
        if self._names:
            rows = ", ".join([f"(?, ?, ?, ?, {self._warehouse.now})"] * len(self._names))
            self._warehouse.execute(
                f"insert into {self._table} (name, token, holder, seconds, renewed_at) values {rows}",
                [value for name in self._names for value in (name, self._token, this_runner(), self._seconds)],
            )

    def _living_claims(self) -> list[_Claim]:
        _, rows = self._warehouse.fetch(
            "select name, token, holder, seconds, min(renewed_at) as first_at, max(renewed_at) as last_at, "
            f"{self._warehouse.now} as read_at from {self._table} group by name, token, holder, seconds"
        )
        claims = [
            _Claim(first, token, name, holder, timedelta(seconds=int(seconds)) - (now - last))
            for name, token, holder, seconds, first, last, now in rows
            if name in self._names
        ]
        self._lapsed |= {claim.token for claim in claims if claim.left <= timedelta(0)}
        return sorted(claim for claim in claims if claim.left > timedelta(0))

    def _outlast_rivals(self) -> None:
        """Where runners start together the earliest waits for the others to withdraw, so that one does run."""
        for look in range(_LOOKS):
            time.sleep(look * self._renew_every / 60)
            claims = self._living_claims()
            earliest = {claim.name: claim for claim in reversed(claims)}
            rivals = {claim.name: claim for claim in reversed(claims) if claim.token != self._token}
            given_up = [name for name in rivals if earliest[name].token != self._token or look == _LOOKS - 1]
            self._rivals |= rivals
            self._withdraw(given_up)
            self._names = [name for name in self._names if name not in given_up]
            if len(given_up) == len(rivals):
                return

    def _keep_renewing(self) -> None:
        pause = self._renew_every
        while not self._ended.wait(pause) and not self._is_lost():
            asked = _clocks()
            try:
                self._add_claims()
            except WarehouseError as error:
                log.debug("The lease was not renewed: %s", error)
                self._cause, pause = str(error), self._renew_every / 4
                continue
            if not self._is_lost():
                self._renewed, pause = asked, self._renew_every

    def _withdraw(self, names: Collection[str]) -> None:
        tokens = [self._token, *sorted(self._lapsed)[:100]]
        where = f"name in ({', '.join('?' * len(names))}) and token in ({', '.join('?' * len(tokens))})"
        # Failing that, the claims lapse.
        with suppress(WarehouseError):
            if names:
                self._warehouse.execute(f"delete from {self._table} where {where}", (*names, *tokens))


def _clocks() -> tuple[float, float]:
    # The monotonic clock stands still while a machine sleeps, and the wall clock can be set back.
    return time.monotonic(), time.time()
