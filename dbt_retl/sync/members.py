"""Tells a change what else its row may have written, and keeps the rows of an audience from undoing each other.

A change that removes identifiers spares those that other rows hold, and ends by adding those rows again. It is told of
them anew in each run, so it also restores a row that arrived while its removal was under way.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from dbt_retl.delivery.sender import with_retries
from dbt_retl.destinations.audience import Audience
from dbt_retl.destinations.changes import Change, Identifier, Outcome, Sharing
from dbt_retl.destinations.contract import Destination
from dbt_retl.store.members import Attempt, RowVersions, newest_version_before, row_versions, rows_sharing
from dbt_retl.store.rows import Plan, SyncState
from dbt_retl.store.store import Store
from dbt_retl.sync.binding import Connection
from dbt_retl.sync.outcome_writer import OutcomeWriter

MOST_SHARERS = 100
"""Rows that are added again for one identifier. More share only a placeholder, which could be the whole audience."""
_WAITS = "It is sent once the destination has finished an earlier request about the same person."

Pages = Iterable[list[Change]]


def with_expiring_members(store: Store, state: SyncState, destination: Destination[Any, Any]) -> SyncState:
    """Has the next plan send again the members that are halfway to expiring."""
    audience = destination.ad_audience()
    if not (audience and audience.membership_duration and state.has_started):
        return state
    version = newest_version_before(store, state, datetime.now(UTC) - audience.membership_duration / 2)
    return replace(state, resend_through=max(state.resend_through, version))


def with_versions(
    store: Store, plan: Plan, state: SyncState, connection: Connection, writer: OutcomeWriter, pages: Pages
) -> Pages:
    """A `Sending.pages`."""
    destination = connection.destination
    if plan.is_first or not destination.needs_previous or destination.sync.mode in ("append_only", "full_refresh"):
        return pages
    if audience := destination.ad_audience():
        return _Members(store, plan, state, connection, audience).sendable(pages, writer)
    return _with_unconfirmed(store, plan, state, pages)


def _with_unconfirmed(store: Store, plan: Plan, state: SyncState, pages: Pages) -> Iterator[list[Change]]:
    versions: dict[int, tuple[str, ...]] | None = None
    for page in pages:
        # Most runs have no row in doubt, and are spared the statement.
        if versions is None and any(change.in_doubt for change in page):
            rows = row_versions(store, plan, state, only_doubted=True)
            versions = {row.seq: unconfirmed for row in rows if (unconfirmed := row.unconfirmed)}
        yield [change._replace(unconfirmed=versions.get(change.seq)) for change in page] if versions else page


@dataclass(frozen=True)
class _Removal:
    """A change that may remove someone."""

    unconfirmed: tuple[str, ...]
    """The versions of its row that may have landed."""
    old_identifiers: set[Identifier]
    """All that its row was known by."""


class _Members:
    def __init__(self, store: Store, plan: Plan, state: SyncState, connection: Connection, audience: Audience) -> None:
        self._store, self._plan, self._state = store, plan, state
        self._connection, self._audience = connection, audience
        self._removals: dict[int, _Removal] = {}
        """By `seq`."""
        self._overtakes = bytearray((plan.changes or 0) + 1)
        """By `seq`: an earlier request for the same row is under way."""
        self._busy: dict[Identifier, set[int]] = defaultdict(set)
        """The removals under way that bear on each identifier."""
        self._holders: dict[Identifier, dict[str, None]] = {}
        """For each identifier that a current row holds, the rows to add again."""

    def sendable(self, pages: Pages, writer: OutcomeWriter) -> Iterator[list[Change]]:
        self._read_versions()
        if self._removals:
            self._read_holders()
        for page in pages:
            ready: list[Change] = []
            waiting: list[Change] = []
            for change in map(self._completed, page):
                (waiting if self._must_wait(change) else ready).append(change)
            writer.record(Outcome(waiting, "awaiting", _WAITS))
            writer.tick()
            yield ready

    def _read_versions(self) -> None:
        # The platform is asked only after the statement has ended, as a request may have to write to the store.
        unfinished: dict[Attempt, list[tuple[int, bool]]] = defaultdict(list)
        for row in row_versions(self._store, self._plan, self._state, only_doubted=False):
            removal = self._removal_of(row)
            if removal:
                self._removals[row.seq] = removal
            for attempt in row.attempts:
                is_other = attempt.fields != row.fields
                if (removal or is_other) and attempt.status in ("awaiting", "in_doubt", "sending"):
                    unfinished[attempt._replace(fields=None)].append((row.seq, is_other))
        for attempt, changes in unfinished.items():
            if not self._is_under_way(attempt):
                continue
            for seq, is_other in changes:
                self._overtakes[seq] |= is_other or attempt.status == "awaiting"
                for identifier in self._old_identifiers(seq):
                    self._busy[identifier].add(seq)

    def _removal_of(self, row: RowVersions) -> _Removal | None:
        identifiers = self._audience.identifiers
        others = [attempt.fields for attempt in row.attempts if attempt.fields != row.fields]
        old = {identifier for fields in (row.previous, *others) for identifier in identifiers(fields or "{}")}
        # An earlier change that lacked one of them has removed it, even if this one brings it back.
        since = [row.fields, *(fields for fields in others if fields != row.previous)]
        removes = not row.fields or any(old - identifiers(fields or "{}") for fields in since)
        return _Removal(row.unconfirmed, old) if removes else None

    def _old_identifiers(self, seq: int) -> set[Identifier]:
        return self._removals[seq].old_identifiers if seq in self._removals else set()

    def _is_under_way(self, attempt: Attempt) -> bool:
        if attempt.status == "awaiting" and (receipt := attempt.receipt):
            return with_retries(self._connection.session, lambda: self._audience.is_processing(receipt))
        return datetime.now(UTC) - attempt.recorded_at < self._audience.processing_time

    def _read_holders(self) -> None:
        destination, audience = self._connection.destination, self._audience
        wanted = {identifier for removal in self._removals.values() for identifier in removal.old_identifiers}
        mapped = [group for group in destination.identifier_groups if self._plan.kinds.keys() >= set(group)]
        groups = [[name for name in group if name in destination.hashed] for group in mapped]
        for row in rows_sharing(self._store, self._plan, self._state, groups) if wanted else ():
            if (shared := wanted & audience.identifiers(row.fields)) and audience.is_valid(row.fields):
                for identifier in shared:
                    holders = self._holders.setdefault(identifier, {})
                    if row.was_sent and len(holders) < MOST_SHARERS:
                        holders[row.fields] = None

    def _completed(self, change: Change) -> Change:
        if change.seq not in self._removals:
            return change
        removal = self._removals[change.seq]
        held = sorted(identifier for identifier in removal.old_identifiers if identifier in self._holders)
        rows = {fields: None for each in held for fields in self._holders[each] if fields != change.fields_json}
        return change._replace(unconfirmed=removal.unconfirmed, sharing=Sharing(frozenset(held), tuple(rows)))

    def _must_wait(self, change: Change) -> bool:
        """Only for requests that are with the platform already, so two changes never wait for each other."""
        if change.receipt:
            return False
        if self._overtakes[change.seq]:
            return True
        if not self._busy:
            return False
        old = self._old_identifiers(change.seq)
        others = [self._busy.get(each, ()) for each in old | self._audience.identifiers(change.fields_json)]
        # A repeat of a request that got no answer goes ahead, or two such rows would hold each other up.
        return any(others) and not any(change.seq in seqs for seqs in others)
