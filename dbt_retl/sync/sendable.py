"""Sorts a plan's pending changes into those to send and those that are settled without the destination."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dbt_retl import exact_json
from dbt_retl.destinations.changes import Change
from dbt_retl.store.history import PlanHistory
from dbt_retl.store.outcomes import Verdict
from dbt_retl.store.rows import PARK_AFTER, PARKED_FOR, UNSEEN_OPS
from dbt_retl.sync.options import RunOptions
from dbt_retl.sync.outcome_writer import OutcomeWriter
from dbt_retl.sync.result import SyncResult

_SENT = {"insert", "update", "delete"}
_DUPLICATE_KEY = "another row has the same match value, as the destination compares them"


@dataclass
class SendableChanges:
    writer: OutcomeWriter
    history: PlanHistory
    options: RunOptions
    result: SyncResult
    blanks: dict[str, None]
    """The fields that `on_remove: clear` empties."""
    id_suffix: str = ""
    """A full refresh writes its rows anew in each run, which a receiver must not take for repeats."""
    cut_short: bool = field(default=False, init=False)

    def of(self, pages: Iterable[list[Change]]) -> Iterator[list[Change]]:
        room = self.options.limit
        for page in pages:
            if room is not None:
                page, room = self._within(page, room)
            elif self.history or self.options.baseline or self.id_suffix or not {change.op for change in page} <= _SENT:
                page = list(filter(None, map(self._sort, page)))
            if page:
                self.writer.first_sendable = self.writer.first_sendable or page[0].seq
                if self.cut_short or self.options.only:
                    self.writer.last_sendable = page[-1].seq
                yield page
            if self.cut_short:
                return

    def _within(self, page: list[Change], room: int) -> tuple[list[Change], int]:
        taken: list[Change] = []
        for change in filter(None, map(self._sort, page)):
            if len(taken) == room:
                self.cut_short = True
                break
            taken.append(change)
        return taken, room - len(taken)

    def _sort(self, change: Change) -> Change | None:
        op, past, settle = change.op, self.history[change.seq], self.writer.settle
        releases = self.options.release_parked or self.options.only is not None
        if op == "invalid" or past.duplicate_key:
            settle(
                change,
                Verdict(op, "invalid", changes_state=False, error=_DUPLICATE_KEY if past.duplicate_key else None),
            )
        elif past.already_delivered:
            settle(change, Verdict(op, "already_delivered", done=True, changes_state=False))
        elif op in (*UNSEEN_OPS, "drop"):
            settle(change, Verdict(op, "succeeded", done=True))
        elif past.held_elsewhere:
            settle(change, Verdict(op, "skipped", done=True, error="another sync still holds the record"))
        elif self.options.baseline:
            settle(change, Verdict(op, "skipped", done=True, error="taken as the baseline"))
        elif (
            not releases
            and past.attempts >= PARK_AFTER
            and past.tried_at
            and self.result.started_at - past.tried_at < PARKED_FOR
        ):
            self.result.parked += 1
        else:
            return self._prepared(change._replace(attempts=0) if releases and change.attempts else change)
        return None

    def _prepared(self, change: Change) -> Change:
        if change.op == "clear":
            fields = exact_json.dumps({**self.blanks, **change.match()})
            change = change._replace(op="update", payload=fields, must_exist=True, clears=True)
        return change._replace(change_id=change.change_id + self.id_suffix) if self.id_suffix else change
