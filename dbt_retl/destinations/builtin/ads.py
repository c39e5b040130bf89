"""What ad platforms share: audience members that are known by any one identifier, and a fixed list of fields."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.audience import Audience
from dbt_retl.destinations.changes import Change, Identifier, Sharing, not_found
from dbt_retl.destinations.comparing import SHA256
from dbt_retl.destinations.contract import Kind, S
from dbt_retl.destinations.kit import FieldInfo, Invalid, Job, JobExpired, Key, Outcome, Row, Values
from dbt_retl.destinations.kit.decoding import Decoder
from dbt_retl.destinations.kit.limits import set_positions
from dbt_retl.destinations.kit.problems import choices
from dbt_retl.errors import nearest

DAY = 24 * 3600
MEMBERS_IN_A_REQUEST = 10_000
Person = dict[str, Any]
"""Identifiers by field."""
Groups = Sequence[tuple[str, ...]]


def with_start_time(id: str) -> str:
    """A job's ID with the time at which it began, for `age`."""
    return f"{id}@{time.time():.0f}"


def age(job: Job) -> float:
    return time.time() - int(job.id.rpartition("@")[2])


@dataclass(frozen=True)
class IsoCode(Values):
    """A country or a currency."""

    length: int = 2

    def convert(self, value: Any, kind: Kind) -> str | None:
        code = "" if value is None else str(value).strip().upper()
        if code and not re.fullmatch(f"[A-Z]{{{self.length}}}", code):
            raise Invalid(f"it is not an ISO code of {self.length} letters. Correct it in the model.")
        return code or None


def present(fields: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if fields.get(name) not in (None, "")}


def whole_groups(fields: Mapping[str, Any], groups: Groups) -> Person:
    """A part of a group, such as a first name alone, identifies nobody and is left out."""
    return {name: fields[name] for group in groups if len(present(fields, group)) == len(group) for name in group}


class Member(NamedTuple):
    """One entry of a request."""

    person: Person
    fields: Mapping[str, Any]
    """The whole row, for its consent. Empty in a removal."""


@dataclass(frozen=True)
class Entries:
    """What a row sends in one of its two steps."""

    members: Sequence[Member]
    is_removal: bool = False
    follows_removal: bool = False
    """Someone was removed for this row, in this attempt or an earlier one."""


def in_requests(members: Iterable[Member]) -> Iterator[list[Member]]:
    """Each only once, as several rows can have the same one."""
    distinct = list({repr(member): member for member in members}.values())
    return kit.Limit(rows=MEMBERS_IN_A_REQUEST).chunks(distinct)


def _identifier(fields: Mapping[str, Any], group: Sequence[str]) -> Identifier:
    return tuple((name, fields.get(name)) for name in group)


class AdResource(kit.Resource[S, kit.Options]):
    kinds: ClassVar[Mapping[str, Kind]]
    """Every field that it takes."""
    id_field: ClassVar[str]
    """What `suggest` proposes as the match field."""

    def problems(self) -> Iterator[str]:
        if not re.fullmatch(r"[0-9]+", self.params["id"]):
            yield f"'{self.params['id']}' in `object` is not an ID. Put the number there, not the name."
        for name in self.sync.fields:
            if name not in self.kinds and name not in self.sync.match:
                yield f"there is no field '{name}', and it would not be sent. {nearest(name, self.kinds)}"

    def describe(self) -> Sequence[FieldInfo]:
        # A match field of any other name only tells rows apart, and is not sent.
        matches = (self.id_field, *self.sync.match)
        kinds: dict[str, Kind] = {**dict.fromkeys(matches, "text"), **self.kinds}
        return [
            FieldInfo(
                name,
                kind=kind,
                required=name in self.required,
                matchable=name in matches,
                recommended=name == self.id_field,
            )
            for name, kind in kinds.items()
        ]


class Members(AdResource[S]):
    """Removing one identifier can remove the whole person, so a change has two steps.

    The first removes what the row no longer has. The second adds the row, and those that shared an identifier with it.
    What each step holds can differ from run to run, but there are never more, so a receipt always fits.
    """

    id_field = "user_id"
    details: ClassVar[tuple[str, ...]] = ()
    """Fields that go along with a name, and identify nobody alone."""
    processing_time = timedelta(seconds=DAY)
    membership_duration: timedelta | None = None

    def remove(self, rows: list[Row]) -> Iterable[Outcome | Job]:
        """Each row's `item` is `Entries`, here and in `upsert`, which is also the second step of a delete."""
        raise NotImplementedError

    def consents(self, fields: Mapping[str, Any]) -> bool:
        return True

    def key(self, name: str) -> Key:
        return Key(name, on_change="replace")

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not self.sync.match_is_key:
            yield "a member is known by the primary key, which is never sent. Remove `match`, and map identifiers."
        for name in self.kinds.keys() & self.sync.match:
            yield f"the match field is never sent, so it cannot be '{name}'. Set `match` to the field user_id."
        if not any(self.sync.fields.keys() >= set(group) for group in self.destination.identifier_groups):
            yield f"no identifier is mapped. Map one of: {choices(self.destination.identifier_groups)}."

    def prepare(self, row: Row) -> None:
        # The kit hands a row's `former` value back as the key of a delete.
        if isinstance(row.key, Entries):
            row.item = row.key
            return
        change, groups = row.change, self.destination.identifier_groups
        now, versions = self._person(row.fields, groups), change.versions()
        if not (now or versions):
            if change.op == "delete":
                raise Invalid("Its identifiers are not on record, so it may still be a member. Remove it by hand.")
            raise Invalid(f"The row has no identifier. Give it one of: {choices(groups)}.")
        members = []
        if now and change.op != "delete" and self.consents(row.fields):
            self.check_member(row.fields)
            members.append(Member(now, row.fields))
        sharing = change.sharing or Sharing()
        kept = sharing.held | {_identifier(now, group) for group in groups if members}
        removals = []
        for version in map(self._as_sent, versions):
            dropped = [group for group in groups if _identifier(version, group) not in kept]
            if person := self._person(version, dropped):
                removals.append(Member(person, {}))
        follows_removal = bool(removals or (change.sharing and change.in_doubt))
        if follows_removal:
            members += [member for fields in sharing.rows for member in self._decoded(fields).members]
        row.item = Entries(members, follows_removal=follows_removal)
        row.former = [Entries(removals, is_removal=True)] if follows_removal or change.receipt else []

    def check_member(self, fields: Mapping[str, Any]) -> None:
        """Raises `Invalid` for a row that cannot be added."""

    def delete(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        is_removal = rows[0].item.is_removal
        if spared := [row.change for row in rows if not (row.item.members or row.item.follows_removal)]:
            yield not_found(*spared)
        if rows := [row for row in rows if row.item.members or row.item.follows_removal]:
            set_positions(rows)
            yield from self.remove(rows) if is_removal else self.upsert(rows)

    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        raise NotImplementedError

    def identifiers(self, fields_json: str) -> set[Identifier]:
        fields, groups = self._as_sent(fields_json), self.destination.identifier_groups
        return {_identifier(fields, group) for group in groups if whole_groups(fields, [group])}

    def is_valid(self, fields_json: str) -> bool:
        with suppress(Invalid):
            return bool(self._decoded(fields_json).members)
        return False

    def is_processing(self, receipt: str) -> bool:
        with suppress(JobExpired):
            return self.destination.jobs.status(Job(exact_json.loads(receipt)[0], wait=False)) is None
        return False

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self, None, self.destination.values_for, self.destination.hashed)

    def _decoded(self, fields_json: str) -> Entries:
        entries: Entries = self._decoder.row(Change(0, "", "insert", "", "{}", fields_json)).item
        return entries

    def _person(self, fields: Mapping[str, Any], groups: Groups) -> Person:
        person = whole_groups(fields, groups)
        return person | present(fields, self.details) if "last_name" in person else person

    def _as_sent(self, fields_json: str) -> dict[str, Any]:
        """Without what cannot have been sent, such as a value in the clear, or anything of one who denies consent."""
        sent = {}
        for name, value in present(exact_json.loads(fields_json), self.kinds).items():
            if name not in self.destination.hashed or SHA256.fullmatch(str(value)):
                with suppress(Invalid):
                    sent[name] = self.destination.values_for(name).convert(value, "unknown")
        return sent if self.consents(sent) else {}


class AdPlatform(kit.ResourceDestination[S, kit.Options]):
    limits = kit.Limits(rows=MEMBERS_IN_A_REQUEST, timeout=120)
    composite_match = True
    sends = ("all",)
    needs_previous = True

    def ad_audience(self) -> Audience | None:
        return self.resource if isinstance(self.resource, Members) else None
