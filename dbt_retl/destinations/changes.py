"""What goes into a destination and what comes out: changes, outcomes and failures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import msgspec

from dbt_retl import exact_json
from dbt_retl.errors import RetlError


@dataclass(frozen=True)
class Record:
    id: Any
    fields: Mapping[str, Any] = field(hash=False)


Identifier = tuple[tuple[str, Any], ...]
"""The names and values of one of a destination's `identifier_groups`."""


class Sharing(NamedTuple):
    """What the rows of an audience have in common with the earlier versions of one row."""

    held: frozenset[Identifier] = frozenset()
    """A current row has these, so they must not be removed."""
    rows: Sequence[str] = ()
    """The fields of the other rows to add again after a removal, which can take out a whole person."""


class Change(msgspec.Struct, frozen=True, gc=False):
    """One row of a plan. Values stay JSON text until a destination asks for them."""

    seq: int
    """Its place in the plan, unique within a run."""
    change_id: str
    """The idempotency key: the same on a repeat, new for each new change. URL- and JSON-safe."""
    op: str
    """`insert`, `update` or `delete`. Both writes are upserts: `insert` is only new to this sync."""
    primary_key: str
    match_json: str
    payload: str | bytes
    """The fields as JSON. It stays UTF-8 where the warehouse gives that, as most rows go on without being decoded."""
    former_json: str | None = None
    previous_json: str | None = None
    in_doubt: bool = False
    """An earlier attempt may have landed, so look before creating."""
    must_exist: bool = False
    """Never create the record: yield `skipped` if there is none."""
    attempts: int = 0
    problem: str | None = None
    record_id: str | None = None
    """The ID that the destination last gave for this row's record, if it gave one."""
    clears: bool = False
    """An update that blanks the fields of a row which left the model."""
    receipt: str | None = None
    """Set if an earlier run left this very change `awaiting`. Ask what became of it, and do not send it again."""
    unconfirmed: Sequence[str] | None = None
    """The JSON of the row's other versions that may have landed since `previous_json`. It needs `needs_previous`."""
    sharing: Sharing | None = None
    """Set for a change that may remove a member of an audience."""
    found: Sequence[Record] | None = None
    """What `read` has just returned for this change, which spares a second look. None once it may be stale."""

    def __hash__(self) -> int:
        # Changes serve as keys, and `found` can be a list.
        return hash((self.seq, self.change_id))

    @property
    def fields_json(self) -> str:
        return self.payload if isinstance(self.payload, str) else self.payload.decode()

    @property
    def fields_utf8(self) -> bytes:
        return self.payload if isinstance(self.payload, bytes) else self.payload.encode()

    def _replace(self, **changed: Any) -> Self:
        """As of a named tuple, which `Outcome` is. One takes several times as long to make and to copy."""
        return msgspec.structs.replace(self, **changed)

    def match(self) -> dict[str, Any]:
        """Match field to value, as the row has it now."""
        match: dict[str, Any] = exact_json.loads(self.match_json)
        return match

    def former(self) -> list[dict[str, Any]]:
        """Match values that the record may still carry. Not empty means: rename it."""
        return exact_json.loads(self.former_json) if self.former_json else []

    def known_as(self) -> list[dict[str, Any]]:
        """Where to look for the record. Write to the first that exists, else create it."""
        return [*self.former(), self.match()] if self.former_json else [self.match()]

    def versions(self) -> list[str]:
        """The JSON of all that the row may have written before this change, the confirmed version first."""
        return [*filter(None, [self.previous_json]), *(self.unconfirmed or ())]

    def fields(self) -> dict[str, Any]:
        """What to write, match fields included. Null clears a field; an absent one is left alone."""
        fields: dict[str, Any] = exact_json.loads(self.payload)
        return fields


Status = Literal["succeeded", "rejected", "invalid", "skipped", "waiting", "again", "unanswered", "awaiting"]


class Outcome(NamedTuple):
    """What became of one change, or of several alike."""

    changes: Sequence[Change]
    status: Status
    error: str | None = None
    destination_id: str | None = None
    in_doubt: bool = False
    not_found: bool = False
    """A delete that succeeded because there was no record."""
    receipt: str | None = None


def succeeded(*changes: Change, destination_id: str | None = None) -> Outcome:
    """The reply confirms these. Deleting a record that is not there succeeds."""
    return Outcome(changes, "succeeded", destination_id=destination_id)


def not_found(*changes: Change) -> Outcome:
    """The reply shows that these deletes have no record. They are done, and counted apart."""
    return Outcome(changes, "succeeded", not_found=True)


def awaiting(*changes: Change, receipt: str) -> Outcome:
    """Handed over, with the result still to come. A later run gives each back with its `receipt`."""
    return Outcome(changes, "awaiting", in_doubt=True, receipt=receipt)


def rejected(change: Change, error: str, *, in_doubt: bool = False) -> Outcome:
    """The destination refused this row. `in_doubt` if a part of it may have been written."""
    return Outcome((change,), "rejected", error, in_doubt=in_doubt)


def invalid(change: Change, error: str) -> Outcome:
    """Not sent, as the destination would refuse or mangle it."""
    return Outcome((change,), "invalid", error)


def skipped(change: Change, reason: str = "no record matches") -> Outcome:
    """A `must_exist` change whose record is not there. It is no failure, and later runs look again."""
    return Outcome((change,), "skipped", reason)


def waiting(change: Change, error: str, *, in_doubt: bool = False) -> Outcome:
    """Refused for want of something else, such as a parent record. It fails but is never parked."""
    return Outcome((change,), "waiting", error, in_doubt=in_doubt)


def again(change: Change, error: str) -> Outcome:
    """Refused for a moment, as by a row lock. The engine backs off and sends it again."""
    return Outcome((change,), "again", error)


class BatchRefused(RetlError):
    """Nothing more was written, and a row may be the cause. The engine splits the rest to find it."""


class Unavailable(RetlError):
    """An outage. The engine backs off and calls `send` with the changes that have no outcome yet."""

    def __init__(self, message: str, *, maybe_applied: bool = True, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.maybe_applied = maybe_applied
        self.retry_after = retry_after


class Throttled(Unavailable):
    """Too many requests. Every sync of the destination pauses."""

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message, maybe_applied=False, retry_after=retry_after)


class Fatal(RetlError):
    """No row's fault, and no retry helps: credentials, permissions, quota. The sync stops."""


class Unauthorized(Fatal):
    """The token was refused. The engine gets one new token before it gives up."""
