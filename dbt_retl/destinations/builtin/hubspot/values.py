"""A property's definition, and values in the form that it takes. HubSpot wants strings throughout."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dbt_retl.destinations.comparing import as_number, canonical_text, same_value, utc_text
from dbt_retl.destinations.contract import Kind
from dbt_retl.destinations.kit import Invalid, Unchanged, Values
from dbt_retl.exact_json import as_text

RECORD_ID, EMAIL = "hs_object_id", "email"
# An enumeration has no kind, as it takes text, numbers, booleans and arrays.
KINDS: dict[str, Kind] = {"string": "text", "phone_number": "text", "number": "number", "bool": "boolean"}
KINDS |= {"date": "date", "datetime": "instant"}


@dataclass(frozen=True)
class Property(Values):
    name: str = ""
    label: str = ""
    field_type: str = "text"
    unique: bool = False
    writable: bool = True

    def convert(self, value: Any, kind: Kind = "unknown") -> str:
        """Raises `Invalid` for what HubSpot would take and get wrong. It refuses the rest itself."""
        return "" if value is None else self._spelling(value)

    def unchanged(self, kind: Kind) -> Unchanged:
        return Unchanged(longest_text=sys.maxsize if self._spelling is as_text else 0)

    @cached_property
    def _spelling(self) -> Callable[[Any], str]:
        if self.name in (RECORD_ID, EMAIL):
            return lambda value: self.folded(as_text(value))
        if self.field_type == "checkbox":
            return _choices
        if self.kind == "boolean" or self.field_type == "booleancheckbox":
            return _boolean
        return self._moment if self.kind in ("date", "instant") else as_text

    def _moment(self, value: Any) -> str:
        text = as_text(value)
        if not isinstance(value, str) or text.isdecimal():
            return text
        try:
            return utc_text(text)[:10] if self.kind == "date" else utc_text(text)
        except (ValueError, OverflowError):
            return text

    def same(self, sent: Any, found: Any, kind: Kind) -> bool:
        if self.field_type == "checkbox":
            with suppress(Invalid):
                return set(self.convert(sent).split(";")) == set(self.convert(found).split(";"))
        return same_value(kind, sent, found) or super().same(sent, found, kind)

    def folded(self, key: str) -> str:
        """The same for every spelling that HubSpot may give back for a key."""
        if (self.kind == "number" or self.name == RECORD_ID) and (number := as_number(key.strip())) is not None:
            return canonical_text(number)
        return key.strip().lower()


def _choices(value: Any) -> str:
    if not isinstance(value, list):
        # A leading semicolon would add to the record's choices instead of replacing them.
        return as_text(value).lstrip(";")
    choices = [as_text(each) for each in value if each not in (None, "")]
    if any(";" in each for each in choices):
        raise Invalid("HubSpot would split a choice at its ';'. Remove it in the model.")
    return ";".join(choices)


def _boolean(value: Any) -> str:
    return as_text(bool(value) if value in (0, 1) else value)
