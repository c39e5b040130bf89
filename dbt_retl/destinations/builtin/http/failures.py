"""Finds where a 2xx reply says that not all was applied, for a request whose `results` do not tell."""

import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.api import Reply

_PARTIAL = (206, 207)
_THINGS = "(count|records?|rows?|items?|events?|entries|documents|ids)"
_FAULT = "(err|errors?|faults?|exception|failed|failures?|rejected|invalid|unprocessed|skipped|ignored|dropped)"
_KEPT = "(accepted|processed|stored|saved|written|imported|ingested|applied|succeeded|successful|success)"
# What a key means, once it is in lower case and has only its letters.
_KEYS = {
    "flag": re.compile(f"(is)?(ok|{_KEPT})"),
    "kept": re.compile(f"(n|num|total|{_THINGS})?{_KEPT}{_THINGS}?"),
    "fault": re.compile(
        f"(has|is|n|num|number|numberof|total|user|validation|partial|{_THINGS}(with)?)?{_FAULT}"
        f"({_THINGS}{{1,2}}|messages?|msg|code|no|description|details|list)?"
    ),
    "absent": re.compile(f"notfound{_THINGS}?"),
    "touched": re.compile(f"(n|{_THINGS})?(found|matched|affected|updated|deleted){_THINGS}?"),
    "status": re.compile("(http)?status(code)?|result|outcome"),
    "remark": re.compile("code|state|type|message|msg|detail"),
    "envelope": re.compile("response|meta|data|body"),
}
_TROUBLE = re.compile(
    r"\b(err|errors?|fault|exception|fail(ed|ures?)?|false|rejected|refused|invalid|denied|unauthori[sz]ed|forbidden"
    r"|partial(ly)?|unsuccessful|nok|ko|not (ok|allowed|authori[sz]ed|authenticated)|(sign|log) ?in (required|first)"
    r"|please (sign|log) ?in|bad request|too many requests|(limit|quota) exceeded)\b"
)
_ABSENT = re.compile(r"\b(not ?found|no such)\b")
_NO_TROUBLE = re.compile(rf"\b(0|no|without) (\w+ )?{_FAULT}\b|\b{_FAULT}\W+(0|none|null|false)\b|<{_FAULT} ?/>")
_PAGE = re.compile(r"<(!doctype html|html|head|body|meta|script|form|title)\b", re.IGNORECASE)
_NOTHING = ("", "0", "false", "none", "null", "ok", "success", "no error")


@lru_cache(4096)
def _meanings(key: str) -> frozenset[str]:
    letters = re.sub("[^a-z]", "", key.lower())
    return frozenset(name for name, pattern in _KEYS.items() if pattern.fullmatch(letters))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | Decimal) and not isinstance(value, bool)


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return not value or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def _is_no(value: Any) -> bool:
    return value in (False, "0", "false", "False", "no")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object in the value, at any depth."""
    if isinstance(value, dict):
        yield value
        yield from _objects(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _pair(key: str, value: Any) -> tuple[str, str]:
    return key.lower(), exact_json.as_text(value).strip().lower()


class FailureDetector:
    """Reads the reply to one request. What that request itself said is an echo, and no failure."""

    def __init__(
        self,
        sent: Callable[[], Sequence[str | bytes]],
        rows: int = 1,
        *,
        needs_record: bool = False,
        absent_ok: bool = False,
    ) -> None:
        """`sent` gives the request's JSON texts. With `absent_ok`, "not found" is no failure."""
        self._sent = sent
        self._rows = rows
        self._needs_record = needs_record
        self._absent_ok = absent_ok

    def in_reply(self, reply: Reply) -> str | None:
        """What the reply does that keeps it from confirming the request."""
        if reply.status in _PARTIAL:
            return "has a status for partial results"
        text = reply.text.strip().removeprefix("\ufeff")
        if not text:
            return None
        if (body := reply.json()) is not None:
            return self.in_value(body)
        if text.startswith(("{", "[")):
            try:
                return self.in_value([exact_json.loads(line) for line in text.splitlines() if line.strip()])
            except (ValueError, RecursionError):
                if text.startswith(("{", "[{", '["')):
                    return "is broken JSON"
        # Some frameworks call any text HTML, a plain OK included.
        if _PAGE.search(text) or (text.startswith("<") and "html" in reply.headers.get("content-type", "")):
            return "is a web page"
        return self.in_value(text)

    def in_value(self, value: Any) -> str | None:
        if value is False or (isinstance(value, str) and self._is_trouble(value)):
            return "reports a failure"
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                pending += item
            elif isinstance(item, dict):
                if key := next((k for k in item if self._fails_at(item, k, item is value)), None):
                    return f"reports a failure under `{key}`"
                inner = [key for key in item if isinstance(item[key], dict | list)]
                if inner and self._is_record(item):
                    # What a record holds is data, such as the status of its last payment.
                    inner = [key for key in inner if _meanings(key) and not self._is_echo(item, key)]
                pending += (item[key] for key in inner)
        if isinstance(value, list) and any(item is False for item in value):
            return "reports a failure"
        return None

    def _fails_at(self, item: dict[str, Any], key: str, outermost: bool) -> bool:
        if not (meanings := _meanings(key)):
            return False
        value = item[key]
        plain = (
            ("flag" in meanings and _is_no(value) and not (_is_number(value) and item.get("duplicates")))
            or ("fault" in meanings and not _is_empty(value))
            or ("absent" in meanings and not self._absent_ok and not _is_empty(value))
            or ("status" in meanings and self._is_bad_status(value))
        )
        if plain:
            return not self._is_echo(item, key)
        # These words are as likely to name a field, so they count only outside a record.
        vague = (
            ("remark" in meanings and value is not False and self._is_bad_status(value))
            or ("kept" in meanings and outermost and self._falls_short(item, key))
            or ("touched" in meanings and self._needs_record and self._touched_none(item))
        )
        return vague and not self._is_record(item) and not self._is_echo(item, key)

    def _is_trouble(self, text: str) -> bool:
        words = _NO_TROUBLE.sub("", text[:4000].lower().replace("_", " "))
        return bool(_TROUBLE.search(words) or (not self._absent_ok and _ABSENT.search(words)))

    def _is_bad_status(self, value: Any) -> bool:
        if isinstance(value, str) and not (len(value) == 3 and value.isdecimal()):
            return self._is_trouble(value)
        if isinstance(value, str) or _is_number(value):
            return 400 <= Decimal(value) < 600 and not (self._absent_ok and Decimal(value) == 404)
        return value is False

    def _falls_short(self, item: dict[str, Any], key: str) -> bool:
        count, repeats = item[key], item.get("duplicates")
        # Many APIs write true as 1.
        if not _is_number(count) or (count == 1 and key.lower() == "success"):
            return False
        return bool(count + (repeats if _is_number(repeats) else 0) < self._rows)

    def _touched_none(self, item: dict[str, Any]) -> bool:
        return all(_is_no(value) for key, value in item.items() if "touched" in _meanings(key))

    @cached_property
    def _sent_objects(self) -> list[dict[str, Any]]:
        return [found for text in self._sent() for found in _objects(exact_json.loads(text))]

    @cached_property
    def _sent_pairs(self) -> set[tuple[str, str]]:
        return {_pair(key, value) for item in self._sent_objects for key, value in item.items()}

    def _is_record(self, item: dict[str, Any]) -> bool:
        """Whether it holds a field as that was sent, and so is a record and not a report."""
        return any(
            not _meanings(key) and not isinstance(value, dict | list) and _pair(key, value) in self._sent_pairs
            for key, value in item.items()
        )

    def _is_echo(self, item: dict[str, Any], key: str) -> bool:
        # A bare {"ok": false} is no echo, even if some row has such a field.
        sent = _pair(key, item[key]) in self._sent_pairs or any(
            isinstance(item[key], dict) and ours.get(key) == item[key] for ours in self._sent_objects
        )
        return sent and (self._is_record(item) or item in self._sent_objects)
