"""Whether a destination holds the value that was sent, however it spells it."""

import re
from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from dbt_retl import exact_json
from dbt_retl.exact_json import NESTED

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SHA256 = re.compile(r"[0-9a-f]{64}")
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,4})?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d\.\d{3,6}(Z|\+00:?00)")
_SECOND, _MILLISECOND = timedelta(seconds=1), timedelta(milliseconds=1)
_BINARY = (bytes, bytearray, memoryview)
_NUMBERS = (int, Decimal)
_SPELLED_AS_JSON = (dict, list, Decimal, bool)
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
TIMES = ("date", "timestamp", "instant")


def same_value(kind: str, sent: Any, found: Any) -> bool:
    """`kind` is that of the model's column. Null and empty text are one value."""
    if sent in (None, "") or found in (None, ""):
        return sent in (None, "") and found in (None, "")
    if isinstance(found, _BINARY):
        found = b64encode(found).decode()
    if kind in TIMES or isinstance(found, date):
        return _text(sent) == _text(found) or _same_moment(sent, found)
    if kind == "boolean" or isinstance(sent, bool):
        return bool(BOOLEANS.get(_text(sent).lower(), sent) == BOOLEANS.get(_text(found).lower(), found))
    if kind in ("integer", "number") or isinstance(sent, _NUMBERS):
        return _text(sent) == _text(found) or (as_number(sent) is not None and as_number(sent) == as_number(found))
    if isinstance(sent, NESTED) or isinstance(found, NESTED):
        return _same_json(_parsed(sent), _parsed(found))
    ours, theirs = _text(sent), _text(found)
    return ours == theirs or (theirs == ours.strip().lower() and bool(_EMAIL.fullmatch(theirs)))


def as_number(value: Any) -> Decimal | None:
    if type(value) is int:
        return Decimal(value)
    text = str(value)
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def canonical_text(value: Any) -> str:
    """A value as text, in which 1.50 and 1.5 are spelled alike."""
    text = exact_json.as_text(value)
    return text.rstrip("0").rstrip(".") if isinstance(value, Decimal) and "." in text else text


def as_moment(text: str) -> datetime:
    """From ISO 8601. One with no zone is in UTC. Raises `ValueError`."""
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def utc_text(text: str) -> str:
    """From ISO 8601 to the form `2031-03-09T17:05:00.000Z`. Raises `ValueError` or `OverflowError`."""
    moment = datetime.fromisoformat(text)
    # Formatting takes ten times as long as parsing, and the usual forms need none.
    if _INSTANT.fullmatch(text):
        return f"{text[:23]}Z"
    if _DATE.fullmatch(text):
        return f"{text}T00:00:00.000Z"
    if moment.tzinfo:
        moment = moment.astimezone(UTC)
    return f"{moment.isoformat('T', 'milliseconds')[:23]}Z"


def _text(value: Any) -> str:
    return exact_json.as_text(value) if isinstance(value, _SPELLED_AS_JSON) else str(value)


def _moments(value: Any) -> list[timedelta]:
    """The times since 1970 that the value can stand for."""
    try:
        if (number := as_number(value)) is not None:
            return [timedelta(microseconds=int(number * unit)) for unit in (1000, 1_000_000)]
        if isinstance(value, date) and not isinstance(value, datetime):
            value = datetime.combine(value, time())
        return [as_moment(str(value)) - EPOCH]
    except (ValueError, OverflowError):
        return []


def _same_moment(sent: Any, found: Any) -> bool:
    theirs = _moments(found)
    for ours in _moments(sent):
        if ours in theirs or ours - ours % _MILLISECOND in theirs or ours - ours % _SECOND in theirs:
            return True
        halfway = ours + _MILLISECOND / 2
        if halfway - halfway % _MILLISECOND in theirs:
            return True
    return False


def _parsed(value: Any) -> Any:
    try:
        return exact_json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _same_json(sent: Any, found: Any) -> bool:
    if isinstance(sent, dict) and isinstance(found, Mapping):
        return sent.keys() == found.keys() and all(_same_json(sent[name], found[name]) for name in sent)
    if isinstance(sent, list) and isinstance(found, list):
        return len(sent) == len(found) and all(map(_same_json, sent, found))
    if isinstance(found, float):
        found = Decimal(str(found))
    # In Python 1 equals True.
    return isinstance(sent, bool) == isinstance(found, bool) and bool(sent == found)
