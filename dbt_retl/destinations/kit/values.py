"""What a field can hold, and in which form."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from types import NoneType
from typing import Any, NamedTuple

from dbt_retl import exact_json
from dbt_retl.destinations.comparing import EPOCH, TIMES, as_moment, as_number, same_value
from dbt_retl.destinations.contract import Kind
from dbt_retl.exact_json import NESTED

_UNITS = {"seconds": timedelta(seconds=1), "milliseconds": timedelta(milliseconds=1)}
_CAST = ("integer", "number", "boolean")


class Invalid(Exception):
    """The destination would refuse, drop or mangle this value. The message says why, and what to do."""


# Rows are compared before they are checked, and half a surrogate pair has no size in UTF-8.
_UNSENDABLE = (Invalid, UnicodeEncodeError)


class Form(NamedTuple):
    pattern: str
    description: str
    """What a value must be, for messages."""


class Unchanged(NamedTuple):
    """Values that `convert` would neither change nor refuse."""

    types: frozenset[type] = frozenset()
    longest_text: int = 0
    """Texts of up to so many characters, but for blank ones."""


EMAIL = Form(r"[^@\s]+@[^@\s]+\.[^@\s]+", "an email address")
PHONE = Form(r"\+[1-9][0-9]{6,14}", "in E.164 form, such as +14155550123")


@dataclass(frozen=True)
class Values:
    """By default every value goes as it is. Subclass it for rules of another sort."""

    max_text: int | None = None
    """Characters in a text, at any depth."""
    max_bytes: int | None = None
    """Bytes of UTF-8 in a text, at any depth."""
    max_depth: int | None = None
    """Levels of lists and objects. 0 allows none."""
    max_items: int | None = None
    """Items in a list, or keys in an object."""
    max_keys: int | None = None
    """Keys in an object, where that is not `max_items`."""
    max_json: int | None = None
    """Bytes in the JSON of a whole list or object."""
    max_integer: int | None = None
    """The largest whole number that is kept exactly, such as `2**53` where numbers are doubles."""
    choices: tuple[Any, ...] | None = None
    form: Form | None = None
    """What the value's text must be like. Empty text is null."""
    withheld: tuple[Any, ...] = ()
    """Converted values that are not sent and are no drift, such as a null that would reset a person's choice."""
    instant: str = "iso"
    """`iso`, `seconds`, `milliseconds` or a `strftime` pattern, in UTC. A timestamp with no zone counts as UTC."""
    date: str = "iso"
    """The same for dates, at midnight."""
    null: Any = None
    """What is sent to clear a field."""
    as_text: bool = False
    """Numbers, booleans, lists and objects are sent as text."""
    omits_empty: bool = False
    """The destination gives back false, an empty list and an empty object as nothing."""
    kind: Kind | None = None
    """The field's own kind, where it is known. Otherwise that of the model's column counts."""

    def convert(self, value: Any, kind: Kind) -> Any:
        """The value as it is sent. Raises `Invalid`. Kind `binary` is Base64 text, and stays so."""
        if value is None or (self.form and value == ""):
            return self.null
        if self.form and not re.fullmatch(self.form.pattern, exact_json.as_text(value)):
            raise Invalid(f"it must be {self.form.description}. Correct it or make it null.")
        kind = self.kind or kind
        if kind in TIMES and isinstance(value, str):
            value = self._time(value, self.date if kind == "date" else self.instant)
        elif self.kind in _CAST:
            value = self._of_kind(value)
        if self.choices is not None and value not in self.choices:
            raise Invalid(f"{_shown(value)} is not one of {', '.join(map(str, self.choices[:40]))}. Map it to one.")
        if self.as_text:
            value = exact_json.as_text(value)
        self._check(value, 0)
        return value

    def unchanged(self, kind: Kind) -> Unchanged:
        """The values for which a row is spared the call of `convert`. It is asked once for each field."""
        if self.form or self.choices is not None or self.kind in _CAST:
            return Unchanged()
        types: set[type] = {NoneType} if self.null is None else set()
        if not self.as_text and self.max_integer is None:
            types |= {bool, int, Decimal}
        return Unchanged(frozenset(types), 0 if (self.kind or kind) in TIMES else self._surely_fits)

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        """Whether `found` is the destination's spelling of `sent`, which may be converted or not."""
        kind = self.kind or kind
        if self.omits_empty and found is None and (sent is False or sent in ([], {})):
            return True
        if same_value(kind, sent, found):
            return True
        with suppress(*_UNSENDABLE):
            return same_value(kind, self.convert(sent, kind), found)
        return False

    def withholds(self, sent: Any, kind: Kind) -> bool:
        with suppress(*_UNSENDABLE):
            return bool(self.withheld) and self.convert(sent, kind) in self.withheld
        return False

    @cached_property
    def _surely_fits(self) -> int:
        """A character is at most four bytes."""
        return min(self.max_text or sys.maxsize, self.max_bytes // 4 if self.max_bytes else sys.maxsize)

    def _time(self, text: str, form: str) -> Any:
        # Reading gives the destination's own form, and an undo sends that back.
        if form in _UNITS and text.removeprefix("-").isdecimal():
            return int(text)
        try:
            moment = as_moment(text)
            if form == "iso":
                return text
            return (moment - EPOCH) // _UNITS[form] if form in _UNITS else moment.astimezone(UTC).strftime(form)
        except (ValueError, OverflowError):
            with suppress(ValueError):
                datetime.strptime(text, form)
                return text
            raise Invalid(
                f"{_shown(text)} is no time between the years 1 and 9999. Correct it or make it null."
            ) from None

    def _of_kind(self, value: Any) -> Any:
        if self.kind == "boolean":
            if value not in (True, False, "true", "false"):
                raise Invalid(f"{_shown(value)} is neither true nor false. Cast it in the model.")
            return value in (True, "true")
        if (number := as_number(value)) is None:
            raise Invalid(f"{_shown(value)} is not a number. Cast it in the model.")
        if self.kind == "integer" and number != number.to_integral_value():
            raise Invalid(f"{_shown(value)} would lose its fraction. Round it in the model.")
        return number if isinstance(value, str) else value

    def _check(self, value: Any, depth: int) -> None:
        if isinstance(value, str):
            if len(value) <= self._surely_fits:
                return
            if self.max_text is not None and len(value) > self.max_text:
                raise Invalid(
                    f"the text has {len(value):,} characters, and the limit is {self.max_text:,}. Shorten it."
                )
            if self.max_bytes is not None and (size := len(value.encode())) > self.max_bytes:
                raise Invalid(f"the text takes {size:,} bytes, and the limit is {self.max_bytes:,}. Shorten it.")
        elif isinstance(value, NESTED):
            if self.max_depth is not None and depth >= self.max_depth:
                allowed = f"more than {self.max_depth} levels of lists and objects" if depth else "a list or an object"
                raise Invalid(f"the field cannot hold {allowed}. Flatten it, or cast it to text.")
            if self.max_items is not None and len(value) > self.max_items:
                raise Invalid(f"it has {len(value):,} items, and the limit is {self.max_items:,}. Send fewer.")
            if self.max_keys is not None and isinstance(value, dict) and len(value) > self.max_keys:
                raise Invalid(f"an object has {len(value):,} keys, and the limit is {self.max_keys:,}. Send fewer.")
            if self.max_json is not None and not depth:
                check_size("it", value, self.max_json)
            for item in value.values() if isinstance(value, dict) else value:
                self._check(item, depth + 1)
        elif self.max_integer is not None and value is not None and abs(value) > self.max_integer:
            raise Invalid(f"{_shown(value)} is beyond {self.max_integer:,}, and would not be kept. Send it as text.")


@dataclass(frozen=True)
class EventTime(Values):
    """When an event happened. A null is invalid, as the destination would take it for the present."""

    kind: Kind | None = "instant"
    earliest: datetime = EPOCH
    max_age: timedelta | None = None
    max_ahead: timedelta | None = None
    """How far in the future it may be."""

    def convert(self, value: Any, kind: Kind) -> Any:
        sent = super().convert(value, kind)
        moment, now = self._moment(sent), datetime.now(UTC)
        if moment < self.earliest:
            raise Invalid(f"it is before {self.earliest:%Y-%m-%d}, the first day that is taken. Correct it.")
        if self.max_age is not None and now - moment > self.max_age:
            raise Invalid(f"only times in the last {self.max_age.days} days are taken. Leave the row out of the model.")
        if self.max_ahead is not None and moment - now > self.max_ahead:
            raise Invalid("it is too far in the future. Correct it, or leave the row out of the model until then.")
        return sent

    def _moment(self, sent: Any) -> datetime:
        with suppress(TypeError, ValueError, OverflowError):
            if self.instant not in _UNITS:
                return as_moment(sent)
            # Outside these bounds a number is in the other unit, or would be read so.
            if type(sent) is int and (0 < sent < 10**10 if self.instant == "seconds" else sent >= 10**11):
                return EPOCH + sent * _UNITS[self.instant]
        since = "March 1973" if self.instant == "milliseconds" else "1970"
        epoch = f", or epoch {self.instant}, after {since}" if self.instant in _UNITS else ""
        raise Invalid(f"it must be a timestamp{epoch}. Correct it.")


def unchanged_by(values: Values, kind: Kind) -> Unchanged:
    """A subclass that overrides only `convert` has rules that the `unchanged` it inherits knows nothing of."""
    declaring = next(cls for cls in type(values).__mro__ if "unchanged" in vars(cls))
    return values.unchanged(kind) if getattr(declaring, "convert", None) is type(values).convert else Unchanged()


def check_size(name: str, value: Any, most: int) -> None:
    if (size := len(exact_json.encode(value))) > most:
        raise Invalid(f"{name} takes {size:,} bytes, and the limit is {most:,}. Send less.")


def _shown(value: Any) -> str:
    text = exact_json.dumps(value)
    return text if len(text) <= 80 else f"{text[:80]}..."
