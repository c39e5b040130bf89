"""Changes as rows for the kit to route. Their fields stay the JSON text that the warehouse made."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dbt_retl.destinations.builtin.http.templates import fits_path, values_of
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.kit import Invalid, Row

if TYPE_CHECKING:
    from dbt_retl.destinations.builtin.http.records import Records

_CANNOT_RENAME = (
    "Its match value changed, and no request carries both values. Add options.update with the match "
    "field or {@id} in its path, and the match field in its body, or set options.keep_old_on_rename."
)


def key_of(match: Mapping[str, Any]) -> Any:
    """The kit knows one key, so a composite match goes as one whose values are mappings."""
    return next(iter(match.values())) if len(match) == 1 else match


def match_of(names: Sequence[str], key: Any) -> dict[str, Any]:
    return {names[0]: key} if len(names) == 1 else key


def to_send(records: "Records", change: Change) -> Row:
    row = Row(records, change, {}, key_of(change.match()))
    if change.former_json:
        _route_former(records, row)
    if records.has("find") and not records.endpoints.appends and records.needs_lookup(row):
        records.check(row.key)
    return row


def to_read(records: "Records", change: Change) -> Row:
    row = Row(records, change._replace(found=None), {}, key_of(change.match()))
    # Where the old record is left be, the row means another one.
    if change.former_json and not _leaves_old(records, change):
        row.former = _former(change, row.key)
    return row


def _former(change: Change, current: Any) -> list[Any]:
    return [value for value in map(key_of, change.former()) if value != current]


def _leaves_old(records: "Records", change: Change) -> bool:
    renames = records.endpoints.for_change(change).renames
    return change.op != "delete" and not renames and records.options.keep_old_on_rename


def _route_former(records: "Records", row: Row) -> None:
    """Hands former values to the kit, which tries each in turn. Those left on the change all go at once."""
    change, endpoints = row.change, records.endpoints
    endpoint = endpoints.for_change(change)
    if _leaves_old(records, change) or endpoints.appends:
        row.change = change._replace(former_json=None, record_id=None)
    elif change.op != "delete" and not endpoint.renames:
        raise Invalid(_CANNOT_RENAME)
    elif endpoint.name == "delete" or (endpoint.name == "update" and endpoints.tells_missing(endpoint)):
        row.change, row.former = change._replace(former_json=None), _former(change, row.key)
    if endpoint.name == "delete" and endpoint.in_path and not records.has("find"):
        # A value that no path can hold must not keep the record under another from being deleted.
        fit = [key_of(match) for match in change.known_as() if fits_path(endpoint.path, values_of(change) | match)]
        *row.former, row.key = fit or [row.key]
