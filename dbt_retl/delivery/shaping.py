"""The parts of a mapping that only the runner can apply: variables, lookups and partial updates."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.changes import Change, Outcome, Record, rejected, waiting
from dbt_retl.destinations.contract import Destination

Rows = list[tuple[Change, dict[str, Any]]]


@dataclass(frozen=True)
class Shape:
    variables: Mapping[str, str] = field(default_factory=dict)
    set_if_empty: Sequence[str] = ()
    only_changed: bool = False
    prepare: Callable[[Sequence[Change]], tuple[Sequence[Change], Sequence[Outcome]]] | None = None
    """Comes before each attempt at a batch, and gives the changes to send and the outcomes of the others."""
    is_resolved: bool = False
    """The fields hold the IDs of related records already."""


def send_shaped(changes: Sequence[Change], shape: Shape, destination: Destination[Any, Any]) -> Iterator[Outcome]:
    """Sends the changes as the destination is to get them, but for those that a lookup holds back."""
    sync = destination.sync
    is_partial = shape.only_changed and any(map(may_go_in_part, changes))
    is_plain = not (shape.variables or shape.set_if_empty or is_partial or sync.lookups)
    if changes[0].op == "delete" or is_plain or shape.is_resolved:
        yield from destination.send(changes)
        return
    rows = [(change, change.fields()) for change in changes]
    if is_partial:
        keep = {*sync.match, *sync.identifiers}
        rows = [(change, _changed(change, fields, keep)) for change, fields in rows]
    if shape.set_if_empty:
        _spare_filled(rows, shape.set_if_empty, destination)
    for name in sync.lookups:
        rows = yield from _look_up(rows, name, destination)
    if rows:
        yield from destination.send(
            [change._replace(payload=exact_json.dumps({**fields, **shape.variables})) for change, fields in rows]
        )


def may_go_in_part(change: Change) -> bool:
    """A row in doubt may hold other values than the confirmed ones, and a rename may end as a new record."""
    is_whole = change.in_doubt or change.clears or change.former_json or not change.previous_json
    return change.op == "update" and not is_whole


def _changed(change: Change, fields: dict[str, Any], keep: set[str]) -> dict[str, Any]:
    # A record that has gone is about to be made anew.
    if not may_go_in_part(change) or (change.found is not None and not change.found):
        return fields
    previous = exact_json.loads(change.previous_json or "{}")
    return {
        name: value
        for name, value in fields.items()
        # Compared as JSON, since in Python 1 equals True.
        if name in keep or name not in previous or exact_json.dumps(previous[name]) != exact_json.dumps(value)
    }


def _spare_filled(rows: Rows, names: Sequence[str], destination: Destination[Any, Any]) -> None:
    unread = [change for change, _ in rows if change.found is None]
    found = iter(destination.read(unread, names) if unread else ())
    for change, fields in rows:
        records = next(found) if change.found is None else change.found
        for name in names:
            if any(record.fields.get(name) not in (None, "") for record in records):
                fields.pop(name, None)


def related_records(
    rows: Sequence[Mapping[str, Any]], name: str, destination: Destination[Any, Any]
) -> dict[str, Sequence[Record]]:
    """What the lookup of a field finds, by the text of each of its values."""
    related, by = destination.sync.lookups[name]
    values = {exact_json.as_text(fields[name]): fields[name] for fields in rows if fields.get(name) is not None}
    return dict(zip(values, destination.find(related, by, list(values.values()), ()), strict=True)) if values else {}


def _look_up(rows: Rows, name: str, destination: Destination[Any, Any]) -> Generator[Outcome, None, Rows]:
    related, by = destination.sync.lookups[name]
    found = related_records([fields for _, fields in rows], name, destination)
    resolved = []
    for change, fields in rows:
        if fields.get(name) is not None:
            value = exact_json.as_text(fields[name])
            records = found[value]
            if not records:
                yield waiting(change, f"{name}: no {related} has {by} = {value}")
                continue
            if len(records) > 1:
                yield rejected(change, f"{name}: {len(records)} {related} records have {by} = {value}")
                continue
            fields[name] = records[0].id
        resolved.append((change, fields))
    return resolved
