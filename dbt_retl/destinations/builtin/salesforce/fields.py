"""A field as the org describes it: the forms that it takes, and how Salesforce compares them."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import time
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal
from types import NoneType
from typing import Any

from dbt_retl.destinations.comparing import BOOLEANS, as_number, utc_text
from dbt_retl.destinations.contract import Kind, Mode
from dbt_retl.destinations.kit import FieldInfo, Invalid, Unchanged, Values
from dbt_retl.exact_json import as_text

_TEXTS = ("id", "reference", "string", "textarea", "email", "phone", "url", "picklist", "combobox")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_TEXTS, "text"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("double", "currency", "percent"), "number"),
    "boolean": "boolean",
    "date": "date",
    "datetime": "instant",
}
_ID = re.compile(r"[A-Za-z0-9]{15}(?:[A-Z0-5]{3})?")
_OPT_OUT = re.compile(r"(Person)?(HasOptedOut[A-Za-z]+|DoNotCall)")
_LONGEST_LITERAL = 4000
_TOO_LARGE = 10**40
_WIDE = Context(prec=100)


class Field(Values):
    def __init__(self, described: Mapping[str, Any]) -> None:
        self.opt_out = described["type"] == "boolean" and bool(_OPT_OUT.fullmatch(described["name"]))
        # Null would untick an opt-out, and so subscribe the person again.
        super().__init__(kind=_KINDS.get(described["type"]), withheld=(None,) if self.opt_out else ())
        self.name: str = described["name"]
        self.label: str = described.get("label") or ""
        self.type: str = described["type"]
        self.step = Decimal(10) ** -(described.get("scale") or 0)
        self.createable = bool(described.get("createable"))
        self.updateable = bool(described.get("updateable"))
        self.groupable = bool(described.get("groupable"))
        self.unique = self.type == "id" or bool(described.get("unique"))
        self.holds_id = self.type in ("id", "reference")
        self.folds_case = self.kind == "text" and not self.holds_id and not described.get("caseSensitive")
        self.matchable = bool(described.get("filterable", True)) and self.kind not in ("boolean", None)
        self.required = self.createable and not (described.get("nillable") or described.get("defaultedOnCreate"))
        # An upsert also takes keys that are not unique, but may then heed case and needs "View All Data".
        self.upsertable = self.unique and bool(described.get("externalId") or described.get("idLookup"))
        self._blank = False if self.kind == "boolean" and not self.opt_out else None
        self._converter = self._choose_converter()

    def info(self, mode: Mode) -> FieldInfo:
        by_mode = {"update_only": self.updateable, "append_only": self.createable}
        writable, kind = by_mode.get(mode, self.createable or self.updateable), self.kind or "unknown"
        return FieldInfo(self.name, self.label, kind, writable, self.required, self.matchable, self.unique)

    def convert(self, value: Any, kind: Kind = "unknown") -> Any:
        # Salesforce has no blank text, and its APIs disagree on whether one clears a field. Null always does.
        if value is None or (isinstance(value, str) and not value.strip()):
            return self._blank
        return self._converter(value)

    def unchanged(self, kind: Kind) -> Unchanged:
        if self.kind == "boolean":
            return Unchanged(frozenset({bool}))
        return Unchanged(frozenset({NoneType}), sys.maxsize if self._converter is as_text else 0)

    def _choose_converter(self) -> Callable[[Any], Any]:
        if self.holds_id:
            return _long_id
        if self.kind in ("integer", "number"):
            return self._number
        if self.kind in ("date", "instant"):
            return self._moment
        if self.kind == "boolean":
            return _boolean
        return _multipicklist if self.type == "multipicklist" else as_text

    def as_key(self, value: Any) -> Any:
        """Like `convert`, but only for a value by which the stored record can be found again."""
        if (key := self.convert(value)) is None:
            raise _bad("", "is blank, so it finds no record")
        if isinstance(key, Decimal) and key != key.quantize(self.step, context=_WIDE):
            raise _bad(key, "has more decimals than the field")
        if isinstance(key, str) and len(key.encode()) > _LONGEST_LITERAL:
            raise _bad(key, "is too long to match on")
        return key.strip() if isinstance(key, str) else key

    def identity(self, value: Any) -> str:
        """The same for all spellings of one match value, Salesforce's own echo among them."""
        if self.folds_case and isinstance(value, str):
            return value.strip().lower()
        with suppress(Invalid):
            value = self.convert(value)
        text = as_text(value.normalize(_WIDE) if isinstance(value, Decimal) else value).strip()
        return text[:19] if self.kind == "instant" else text.lower() if self.folds_case else text

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        with suppress(Invalid, ValueError):
            ours, theirs = self.convert(sent), self.convert(found)
            if ours is None or theirs is None:
                return ours is theirs
            if self.kind == "number":
                kept = [Decimal(ours).quantize(self.step, how, _WIDE) for how in (ROUND_DOWN, ROUND_HALF_UP)]
                return theirs in (ours, *kept, Decimal(repr(float(ours))))
            if self.type == "multipicklist":
                return _choices(ours) == _choices(theirs)
            if self.type == "time":
                return time.fromisoformat(ours.removesuffix("Z")) == time.fromisoformat(theirs.removesuffix("Z"))
            if self.folds_case and self.type not in ("email", "picklist"):
                return bool(ours.strip() == theirs.strip())
        return self.identity(sent) == self.identity(found)

    def _number(self, value: Any) -> int | Decimal:
        if isinstance(value, int) and abs(value) < _TOO_LARGE:
            return int(value)
        number = value if isinstance(value, Decimal) else as_number(as_text(value).strip())
        if number is None or not -400 < number.adjusted() < 40:
            raise _bad(value, "is not a number that Salesforce can hold")
        if number == number.to_integral_value():
            return int(number)
        if self.kind == "integer":
            raise _bad(value, "is not a whole number")
        return number

    def _moment(self, value: Any) -> str:
        text = as_text(value).strip()
        try:
            moment = utc_text(text)
        except (ValueError, OverflowError):
            raise _bad(text, "is not an ISO 8601 date or time") from None
        if not "1700" <= moment[:4] <= "4000":
            raise _bad(text, "is outside the years 1700 to 4000")
        return moment[:10] if self.kind == "date" else moment


def _bad(value: Any, problem: str) -> Invalid:
    return Invalid(f"'{as_text(value).strip()[:100]}' {problem}. Correct it in the model.")


def _boolean(value: Any) -> bool:
    if (truth := BOOLEANS.get(as_text(value).strip().lower())) is None:
        raise _bad(value, "is neither true nor false")
    return truth


def _multipicklist(value: Any) -> str | None:
    if not isinstance(value, list):
        return as_text(value)
    choices = [as_text(item) for item in value if item is not None]
    if any(";" in choice for choice in choices):
        raise _bad(value, "has a choice with a semicolon, which would split it in two")
    return ";".join(choices) or None


def _choices(text: str) -> set[str]:
    return {choice.strip().lower() for choice in text.split(";")}


def _long_id(value: Any) -> str:
    text = as_text(value).strip()
    if _ID.fullmatch(text):
        # The last three characters say which of the first fifteen are capitals.
        capitals = sum(1 << place for place, letter in enumerate(text[:15]) if letter.isupper())
        suffix = "".join("ABCDEFGHIJKLMNOPQRSTUVWXYZ012345"[capitals >> shift & 31] for shift in (0, 5, 10))
        if text[15:] in ("", suffix):
            return text[:15] + suffix
    raise _bad(text, "is not a Salesforce ID of 15 or 18 characters, in their own letter case")
