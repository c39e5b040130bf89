"""Fields in Braze's forms. What Braze would cut, drop or misread while replying "success" is refused here.

https://www.braze.com/docs/api/objects_filters/user_attributes_object
https://www.braze.com/docs/api/objects_filters/event_object
"""

import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from importlib.resources import files
from typing import Any
from zoneinfo import available_timezones

from dbt_retl.destinations.comparing import as_moment
from dbt_retl.destinations.kit import Invalid, Kind, Unchanged, Values
from dbt_retl.exact_json import NESTED, encode

MOST_BYTES = 100_000
_LONGEST_TEXT = 255
_CODES = tomllib.loads(files(__package__).joinpath("codes.toml").read_text())
_RAILS_ZONES = dict(_CODES["time_zones"])
_LANGUAGE = f"(?i)([a-z]{{2}}|{'|'.join(_CODES['languages'].split())})(-[a-z]+)?"
_zones = cache(lambda: available_timezones() | _RAILS_ZONES.keys())


def moment(name: str, value: Any) -> datetime:
    with suppress(TypeError, ValueError, OverflowError):
        if (found := as_moment(value).astimezone(UTC)).year <= 3000:
            return found
    raise Invalid(f"{name} must be an ISO 8601 date or timestamp, up to the year 3000. Correct it in the model.")


@dataclass(frozen=True)
class Standard(Values):
    """A profile field that Braze defines."""

    max_text: int | None = _LONGEST_TEXT
    as_text: bool = True
    wanted: str = ""
    takes: Callable[[str], object] | None = None
    folded: Callable[[str], str] = str
    """One text for all of Braze's spellings."""

    def convert(self, value: Any, kind: Kind) -> Any:
        if (text := super().convert(value, "text")) is not None and self.takes and not self.takes(text):
            raise Invalid(f"it must be {self.wanted}, or null. Convert it in the model.")
        return text

    def unchanged(self, kind: Kind) -> Unchanged:
        return Unchanged() if self.takes else super().unchanged("text")

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        return super().same(sent, found, kind) or self.folded(str(sent)) == self.folded(str(found))


@dataclass(frozen=True)
class Property(Values):
    """A property of an event."""

    max_text: int | None = _LONGEST_TEXT
    keys: re.Pattern[str] = re.compile(r"[^$].{0,254}")
    keys_rule: str = "no leading '$'"

    def convert(self, value: Any, kind: Kind) -> Any:
        if isinstance(value, NESTED):
            return self._nested(value)
        if kind == "timestamp" and isinstance(value, str) and value[-1:].isdigit():
            value += "Z"
        return super().convert(value, "text")

    def unchanged(self, kind: Kind) -> Unchanged:
        return Unchanged() if kind == "timestamp" else super().unchanged("text")

    def _nested(self, value: Any) -> Any:
        value = self._cleaned(value)
        # Only sizes are left to check, and none can be too large in so little JSON.
        return value if len(encode(value)) <= _LONGEST_TEXT else super().convert(value, "text")

    def _cleaned(self, value: Any) -> Any:
        """One nested null or bad `$time` makes Braze drop the nested values of a whole request."""
        if isinstance(value, list):
            return [self._cleaned(item) if isinstance(item, NESTED) else item for item in value if item is not None]
        cleaned = {}
        for key, item in value.items():
            if item is None:
                continue
            if key == "$time":
                moment("$time", item)
            elif not self.keys.fullmatch(key):
                raise Invalid(f"the key '{key[:60]}' needs 1 to 255 characters, and {self.keys_rule}. Rename it.")
            cleaned[key] = self._cleaned(item) if isinstance(item, NESTED) else item
        return cleaned


@dataclass(frozen=True)
class Custom(Property):
    """A custom attribute."""

    max_json: int | None = MOST_BYTES
    keys: re.Pattern[str] = re.compile(r"[^ .$]{1,255}")
    keys_rule: str = "no space, '.' or '$'"

    def _nested(self, value: Any) -> Any:
        value = super()._nested(value)
        if isinstance(value, dict) and (operators := {"inc", "add", "remove"} & value.keys()):
            raise Invalid(f"Braze would run the key '{min(operators)}' as an edit. Rename the key.")
        if isinstance(value, list) and len(value) > 500 and not all(isinstance(item, dict) for item in value):
            raise Invalid(f"it has {len(value)} items; Braze keeps 500. Send fewer.")
        return value

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        return super().same(sent, found, kind) or bool(_as_kept(sent) == _as_kept(found))


def _as_kept(value: Any) -> Any:
    """Braze keeps fractions as doubles, text that looks like a date as a time, and each item of an array once."""
    if isinstance(value, dict):
        return {key: _as_kept(item) for key, item in value.items() if item is not None} or None
    if isinstance(value, list):
        items = [_as_kept(item) for item in value if item is not None]
        return (items if any(isinstance(item, dict | list | set) for item in items) else set(items)) or None
    if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d|\d\d/\d\d/\d{4}$", value):
        with suppress(ValueError):
            time = as_moment(re.sub(r"^(..)/(..)/(....)$", r"\3-\1-\2", value))
            return time.replace(microsecond=time.microsecond // 1000 * 1000)
    # In Python 1 equals True.
    return (value,) if isinstance(value, bool) else float(value) if isinstance(value, Decimal) else value


EXPORTED = {
    **dict.fromkeys(("first_name", "last_name", "home_city", "email_subscribe", "push_subscribe"), Standard()),
    "email": Standard(folded=str.lower),
    "phone": Standard(folded=lambda text: re.sub(r"[-+(). ]", "", text)),
    "dob": Standard(wanted="a date", takes=re.compile(r"\d{4}-\d\d-\d\d").fullmatch),
    "gender": Standard(wanted="M, F, O, N or P", takes=re.compile("[MFONP]").fullmatch),
    "language": Standard(wanted="a code such as en or fil", takes=re.compile(_LANGUAGE).fullmatch, folded=str.lower),
    "country": Standard(
        wanted="an ISO 3166-1 code such as NZ",
        takes=re.compile("|".join(_CODES["countries"].split()), re.IGNORECASE).fullmatch,
        folded=str.upper,
    ),
    "time_zone": Standard(
        wanted="an IANA or Rails name, such as Europe/Paris or Paris",
        takes=lambda text: text in _zones(),
        folded=lambda text: str(_RAILS_ZONES.get(text, text)),
    ),
}
IDS = {"external_id": Standard(max_text=None, max_bytes=987), "user_alias": Standard(max_text=None)}
