"""Reads a sync's records, and tells which fields differ from its rows."""

import hashlib
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import simplejson

from dbt_retl import exact_json
from dbt_retl.delivery.dispatcher import batches, limits_of
from dbt_retl.delivery.pacing import Stopped
from dbt_retl.delivery.sender import with_retries
from dbt_retl.delivery.shaping import related_records
from dbt_retl.destinations.changes import BatchRefused, Change, Fatal, Record
from dbt_retl.destinations.comparing import SHA256
from dbt_retl.project.block import Match, Source
from dbt_retl.project.manifest import Sync
from dbt_retl.sync.binding import Connection

Fields = dict[str, Any]
UNKNOWN: Any = object()
"""Stands for a lookup that does not find one record."""


class Difference(NamedTuple):
    field: str
    ours: Any
    theirs: Any


class Reading(NamedTuple):
    change: Change
    records: Sequence[Record]
    differences: list[Difference]
    """Empty unless there is exactly one record."""


def is_empty(value: Any) -> bool:
    return value is None or value == ""


def is_hidden(value: Any) -> bool:
    """Whether this is what `Comparer.storable` keeps of a value that may only be stored hashed."""
    return isinstance(value, dict) and list(value) == ["sha256"]


def _plain(value: Any) -> str:
    return b64encode(value).decode() if isinstance(value, bytes | memoryview) else str(value)


def as_json(value: Any) -> str:
    """A destination of another package may read values of any type. Keys keep their order, as in a `json` column."""
    text = simplejson.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain, encoding=None)
    return text.encode(errors="replace").decode()


class Comparer:
    def __init__(self, sync: Sync, connection: Connection) -> None:
        block = sync.block
        self._destination, self._session = connection.destination, connection.session
        unreadable = with_retries(self._session, self._destination.unreadable)
        self.names = [name for name in self._destination.sync.fields if name not in unreadable]
        """The mapped fields that can be read."""
        self.reads_all = not set(unreadable) & set(self._destination.sync.fields)
        self.uses_found = self._destination.uses_found
        self.spared = {name for name, source in block.sources.items() if source.set_if_empty}
        listed = set(map(str.lower, block.hash))
        parts: dict[str, Match | Source] = {**block.sources, **{part.field: part for part in block.matches}}
        self._hashed = {name for name in self.names if _is_hashed(parts.get(name, Source(column=name)), listed)}

    def read(self, changes: Sequence[Change]) -> Sequence[Sequence[Record]]:
        try:
            return self._destination.read(changes, self.names)
        except BatchRefused:
            if len(changes) == 1:
                # No record has a value that the destination refuses to look for.
                return [()]
            half = len(changes) // 2
            return [*self.read(changes[:half]), *self.read(changes[half:])]
        except Fatal as error:
            raise type(error)(f"Reading the destination failed: {error}") from None

    def compare(self, changes: Sequence[Change], found: Sequence[Sequence[Record]]) -> list[Reading]:
        single = [change for change, records in zip(changes, found, strict=True) if len(records) == 1]
        rows = iter(self.with_ids([change.fields() for change in single]))
        return [
            Reading(change, records, self.differences(next(rows), records[0]) if len(records) == 1 else [])
            for change, records in zip(changes, found, strict=True)
        ]

    def differences(self, fields: Fields, record: Record) -> list[Difference]:
        return [
            Difference(name, None if ours is UNKNOWN else ours, theirs)
            for name in self.names
            if name in fields
            and not self.same(name, ours := fields[name], theirs := record.fields.get(name))
            and (name not in self.spared or is_empty(theirs))
        ]

    def same(self, name: str, ours: Any, theirs: Any) -> bool:
        if ours is UNKNOWN:
            return False
        if type(ours) is type(theirs) and ours == theirs and not isinstance(ours, dict | list):
            return True
        is_id = name in self._destination.sync.lookups and not is_empty(ours) and str(ours) == str(theirs)
        return is_id or self._destination.same_value(name, ours, theirs)

    def with_ids(self, rows: list[Fields]) -> list[Fields]:
        """Puts each related record's ID in place of the value that it is looked up by."""
        for name in self._destination.sync.lookups:
            related = related_records(rows, name, self._destination)
            for fields in (fields for fields in rows if fields.get(name) is not None):
                records = related[exact_json.as_text(fields[name])]
                fields[name] = records[0].id if len(records) == 1 else UNKNOWN
        return rows

    def storable(self, name: str, value: Any) -> Any:
        """A field that the sync only sends hashed may hold a clear value that someone else put there."""
        if name not in self._hashed or is_empty(value) or SHA256.fullmatch(str(value)):
            return value
        return {"sha256": hashlib.sha256(as_json(value).encode()).hexdigest()}

    def snapshot(self, record: Record) -> Mapping[str, Any]:
        return {name: self.storable(name, record.fields.get(name)) for name in self.names}

    def read_all(self, pages: Iterable[Sequence[Change]]) -> Iterator[Reading]:
        """In order, with as many batches in flight as the destination takes."""
        session, workers = self._session, self._session.limiter.concurrency
        limits = with_retries(session, lambda: limits_of(self._destination, 1))

        def read(batch: Sequence[Change]) -> list[Reading]:
            if session.stop.is_set():
                raise Stopped("the run was stopped")
            return with_retries(session, lambda: self.compare(batch, self.read(batch)))

        flying: deque[Future[list[Reading]]] = deque()
        pool = ThreadPoolExecutor(workers, "retl-read")
        try:
            for batch in batches(pages, replace(limits, rows=max(limits.rows, 100))):
                flying.append(pool.submit(read, batch))
                yield from flying.popleft().result() if len(flying) > workers else ()
            while flying:
                yield from flying.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _is_hashed(part: Match | Source, listed: set[str]) -> bool:
    inner = (part.object or {}).values() if isinstance(part, Source) else ()
    return bool(part.hash) or (part.column or "").lower() in listed or any(_is_hashed(each, listed) for each in inner)
