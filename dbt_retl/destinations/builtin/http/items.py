"""The items of the default request. Rows stay the JSON text that the warehouse made."""

import hashlib
from collections.abc import Sequence
from operator import attrgetter

from dbt_retl import exact_json
from dbt_retl.destinations.changes import Change


def split_by_match(changes: Sequence[Change]) -> Sequence[Change]:
    """The changes with one match value each: the one under which the API knows the record."""
    if not any(map(attrgetter("former_json"), changes)):
        return changes
    return [part for change in changes for part in _split(change)]


def _split(change: Change) -> list[Change]:
    if not (former := change.former()):
        return [change]
    known = change.known_as() if change.op == "delete" else former
    matches = list(dict.fromkeys(map(exact_json.dumps, known)))
    if len(matches) == 1:
        return [change._replace(match_json=matches[0])]
    items = [change._replace(match_json=match, change_id=derived_id(change.change_id, match)) for match in matches]
    # Only the last may create the record: an earlier one would leave a later one a second record to rename.
    return [*(item._replace(must_exist=True) for item in items[:-1]), items[-1]]


def derived_id(change_id: str, detail: str) -> str:
    """For one of several requests or items of a change. It is the same on a repeat."""
    return f"{change_id}-{hashlib.sha256(detail.encode()).hexdigest()[:8]}"


def envelope(change: Change) -> bytes:
    start = f'{{"change_id":"{change.change_id}","op":"{change.op}","match":{change.match_json}'.encode()
    if change.op == "delete":
        return start + b"}"
    return b'%b,"fields":%b%b}' % (start, change.fields_utf8, b',"create":false' if change.must_exist else b"")
