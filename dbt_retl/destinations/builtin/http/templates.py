"""Fills `{name}` placeholders in bodies, paths and headers. A value stays a value in each."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode, urlsplit, urlunsplit

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.http.items import envelope
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.kit import Invalid
from dbt_retl.destinations.kit.headers import fits_header
from dbt_retl.validation import listed

# Braces with a space just inside, as in GraphQL, are plain text.
_PLACEHOLDER = re.compile(r"\{([^{}\s](?:[^{}]*[^{}\s])?)\}")
# https://www.rfc-editor.org/rfc/rfc9110#section-4.1
_LONGEST_PATH = 8000

FORM = {"content-type": "application/x-www-form-urlencoded"}
_WHOLE: Mapping[str, Callable[[Change], str]] = {
    "@fields": lambda change: change.fields_json,
    "@match": lambda change: change.match_json,
    "@change_id": lambda change: f'"{change.change_id}"',
    "@id": lambda change: exact_json.dumps(_id(change)),
    "@op": lambda change: f'"{change.op}"',
    "@change": lambda change: envelope(change).decode(),
}


def _id(change: Change) -> Any:
    return change.found[0].id if change.found else None


def placeholders(template: Any) -> set[str]:
    if isinstance(template, dict):
        template = list(template.values())
    if isinstance(template, list):
        return {name for item in template for name in placeholders(item)}
    return set(_PLACEHOLDER.findall(template)) if isinstance(template, str) else set()


class RowJson:
    """A change's values as JSON text. It is decoded only if a single field is asked for."""

    def __init__(self, change: Change) -> None:
        self._change = change

    @cached_property
    def _values(self) -> dict[str, Any]:
        return self._change.match() | self._change.fields()

    def __call__(self, name: str) -> str | None:
        if name in _WHOLE:
            return _WHOLE[name](self._change)
        return exact_json.dumps(self._values[name]) if name in self._values else None


def render(template: Any, json_of: Callable[[str], str | None]) -> str | None:
    """JSON text. A key whose field the row does not carry is left out, so that the API leaves it alone."""
    if isinstance(template, dict):
        pairs = ((key, render(item, json_of)) for key, item in template.items())
        return "{" + ",".join(f"{exact_json.dumps(str(key))}:{text}" for key, text in pairs if text) + "}"
    if isinstance(template, list):
        return "[" + ",".join(render(item, json_of) or "null" for item in template) + "]"
    if not isinstance(template, str):
        return exact_json.dumps(template)
    if whole := _PLACEHOLDER.fullmatch(template):
        return json_of(whole[1])
    texts = {name: json_of(name) for name in _PLACEHOLDER.findall(template)}
    values = {name: exact_json.loads(text) for name, text in texts.items() if text}
    if len(values) < len(texts):
        return None
    return exact_json.dumps(_PLACEHOLDER.sub(lambda found: _word(values[found[1]]), template))


def form(json: str) -> str:
    """A JSON object as a form. A mapping's keys go in brackets, a list repeats its name, and null is empty."""

    def pairs(name: str, value: Any) -> list[tuple[str, str]]:
        if isinstance(value, dict) and value:
            return [pair for key, item in value.items() for pair in pairs(f"{name}[{key}]", item)]
        return [(name, _word(item)) for item in listed(value) or [None]]

    if not isinstance(fields := exact_json.loads(json), dict):
        raise Invalid("A form needs names and values, and this row's body is no mapping. Check `body`.")
    return urlencode([pair for name, value in fields.items() for pair in pairs(name, value)])


def _word(value: Any) -> str:
    return "" if value is None else exact_json.as_text(value)


def values_of(change: Change) -> dict[str, Any]:
    """For a path or a header. Match fields take the value under which the API knows the record."""
    # `send: changed` leaves out what is the same as before.
    values: dict[str, Any] = exact_json.loads(change.previous_json or "{}") | change.fields() | change.match()
    return values | {"@change_id": change.change_id, "@op": change.op, "@id": _id(change)}


def fill_path(template: str, values: Mapping[str, Any], list_style: str | None = None) -> str:
    """With a `list_style`, each value is a list. Raises `Invalid`."""

    def escaped(found: re.Match[str]) -> str:
        name, value = found[1], values.get(found[1])
        if list_style == "json":
            # Some servers split at commas before they read the JSON.
            return ",".join(quote(exact_json.dumps(item).replace(",", "\\u002c"), safe="") for item in value or ())
        words = [_segment(name, item) for item in ((value or ()) if list_style else [value])]
        if list_style == "repeat":
            parameter = re.split("[?&]", template[: found.start()])[-1]
            return f"&{parameter}".join(words)
        if list_style and any("%2C" in word for word in words):
            raise Invalid(f"{name} has a comma, so it cannot go in a list with commas. Use another `list` style.")
        return ",".join(words)

    path = _PLACEHOLDER.sub(escaped, template) if values else template
    if len(path) > _LONGEST_PATH and not (list_style and any(len(each) > 1 for each in values.values())):
        raise Invalid(f"The URL would be over {_LONGEST_PATH} characters. Send long values in the body.")
    return path


def _segment(name: str, value: Any) -> str:
    text = _word(value)
    # Servers resolve dot segments even when escaped, and an empty one names the whole collection.
    if text.strip() in ("", ".", ".."):
        raise Invalid(f"{name} is {repr(text) if text else 'empty'}, which cannot be part of a URL.")
    return quote(text, safe="")


def fits_path(template: str, values: Mapping[str, Any]) -> bool:
    try:
        fill_path(template, values)
    except Invalid:
        return False
    return True


def fill_headers(templates: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    """Raises `Invalid`."""

    def word(found: re.Match[str]) -> str:
        text = _word(values.get(found[1]))
        if not (text and fits_header(text) and text == text.strip()):
            raise Invalid(f"{found[1]} cannot go in a header, which takes only printable ASCII and no empty value.")
        return text

    return {name: _PLACEHOLDER.sub(word, template) for name, template in templates.items()}


def join_url(base_url: str, path: str) -> str:
    """One slash between the two, and the queries of both."""
    base = urlsplit(base_url)
    path, _, query = path.replace("#", "%23").partition("?")
    joined = f"{base.path.rstrip('/')}/{path.lstrip('/')}" if path else base.path
    return urlunsplit((base.scheme, base.netloc, joined, "&".join(filter(None, (base.query, query))), ""))
