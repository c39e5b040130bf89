"""How a field's JSON becomes its column's value and back, and which values a column would change.

Postgres reads most JSON forms by itself. Only for the others are rows decoded here.
"""

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.postgres.catalog import Column, Table, literal
from dbt_retl.destinations.builtin.postgres.types import Type
from dbt_retl.destinations.changes import BatchRefused
from dbt_retl.destinations.comparing import as_moment, same_value
from dbt_retl.destinations.contract import Kind, SyncInfo

_JSON = ("json", "jsonb")
_TIMES = ("date", "timestamp", "instant")
_KEPT: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("text", "varchar", "citext"), (str,)),
    **dict.fromkeys(("int2", "int4", "int8", "numeric"), (int, Decimal)),
    "bool": (bool,),
}
"""By a column's type, the values that it gives back as they came."""
_ROUNDED = ("numeric", "timestamp", "timestamptz", "time", "timetz", "interval")
_ZONELESS = re.compile(r"\d{4,}-\d\d-\d\d|(\d{4,}-\d\d-\d\d[T ])?\d\d:\d\d(:\d\d(\.\d+)?)?")
_ZONELESS_BOUND = re.compile(r'(\d{4}-\d\d-\d\d)([T ][\d:.]+)?(?="?[,\])])')
_HAS_TIME_OF_DAY = r"\d[T ][0:.]*[1-9]"


class Field:
    """A column, and the kind of the values that are sent to it."""

    def __init__(self, column: Column, kind: Kind = "unknown") -> None:
        self.column = column
        self.name = column.name
        self.kind = kind
        type = self.type = column.type
        self.read_as, self._template = type.sql, "{}"
        self._is_json_text = type.name in _JSON and kind == "text"
        # Rows are staged as jsonb, which would sort the keys that a json column keeps in order.
        self._as_text = type.name == "json" and kind != "text"
        if self._is_json_text or self._as_text:
            self.read_as, self._template = "text", f"{{}}::{type.name}"
        elif type.name == "money" and kind != "text":
            # As text, its decimal point would depend on the database's locale.
            self.read_as, self._template = "numeric", "{}::money"
        elif type.name == "timestamptz" and kind in ("timestamp", "date"):
            self.read_as, self._template = "timestamp", "({} at time zone 'UTC')"
        self.rewritten = self._as_text or any(
            scalar.name in ("hstore", "timetz", "tstzrange", "tstzmultirange")
            or (scalar.name == "bytea" and kind != "text")
            or (scalar.name == "timestamptz" and kind not in ("instant", "timestamp", "date"))
            or "." in path
            for path, scalar in type.scalars()
        )

    @property
    def value(self) -> str:
        """SQL for the column's value, from the record `r` that `unpacked` makes."""
        return self._template.format(f"r.{self.column.sql}")

    def misfits(self) -> Iterator[tuple[str, str]]:
        """Conditions on a row's `doc` under which Postgres would silently change the value, each with the reason."""
        text = f"(doc ->> {literal(self.name)})"
        for path, scalar in self.type.scalars():
            if not path:
                values = None
            elif self.kind != "text":
                found = f"jsonb_path_query(doc -> {literal(self.name)}, {literal('$' + path)})"
                values = f"(select j #>> '{{}}' from {found} as j) as t(v)"
            elif "." not in path:
                values = f"unnest({text}::text[]) as v"
            else:
                continue
            for condition, reason in self._misfits(scalar, "v" if values else text, bool(values)):
                yield (
                    f"exists (select from {values} where {condition})" if values else condition,
                    f"{self.name}: {reason}",
                )

    def _misfits(self, type: Type, v: str, nested: bool) -> Iterator[tuple[str, str]]:
        name = type.name
        rounds = f"{type.declared} would round the value. Round it in the model, or give the column a finer type."
        if name in ("varchar", "bpchar") and type.modifier > 0:
            # Postgres itself refuses other text that is too long, but cuts off spaces.
            most = type.modifier - 4
            whole = v if name == "varchar" else f"rtrim({v}, ' ')"
            yield f"length({whole}) > {most}", f"value too long for its column, which holds {most} characters"
        if name in ("name", "char"):
            yield f"{v} <> {v}::{type.sql}::text", f"value too long for type {type.sql}"
        if name in _ROUNDED and type.modifier >= 0:
            yield f"{v}::{type.sql} <> {v}::{type.sql}::{type.declared}", rounds
        if name == "time":
            yield f"{v} ~ ':[0-9.]+ ?[-+Z]'", "time would drop the zone. Cast it to time in the model."
        if name == "money":
            money = f"{v}::money" if nested or self.kind == "text" else f"{v}::numeric::money"
            yield f"case when {v} ~ '^-?[0-9.]+$' then {v}::numeric <> {money}::numeric end", rounds
        if name in ("float4", "float8") and self.kind == "integer":
            yield f"{v}::numeric <> {v}::{name}::text::numeric", rounds
        if name in ("date", "daterange", "datemultirange") and self.kind != "date":
            yield f"{v} ~ {literal(_HAS_TIME_OF_DAY)}", "a date would drop the time. Cast it to date in the model."

    def to_postgres(self, value: Any) -> Any:
        if self._as_text and value is not None:
            return exact_json.dumps(value)
        try:
            return _each_scalar(value, self.type, self._scalar_to_postgres)
        except ValueError as error:
            raise BatchRefused(f"{self.name}: {error}") from None

    def _scalar_to_postgres(self, value: Any, type: Type) -> Any:
        if type.name == "hstore" and isinstance(value, dict):
            return ",".join(f"{_hstore_text(key)}=>{_hstore_text(item)}" for key, item in value.items())
        if not isinstance(value, str):
            return value
        # Base64 has no backslash, so what starts with one is in Postgres's own form already.
        if type.name == "bytea" and self.kind != "text" and not value.startswith("\\"):
            return "\\x" + base64.b64decode(value, validate=True).hex()
        if type.name in ("timestamptz", "timetz") and _ZONELESS.fullmatch(value):
            return value + ("+00" if ":" in value else "T00:00+00")
        if type.name in ("tstzrange", "tstzmultirange"):
            return _ZONELESS_BOUND.sub(lambda bound: f"{bound[1]}{bound[2] or 'T00:00'}+00", value)
        return value

    @property
    def selected(self) -> str:
        """SQL for the JSON text that `from_postgres` takes, from the row `t`."""
        cast = "::text" if self._is_json_text else ""
        return f"to_json(t.{self.column.sql}{'::numeric' if self.type.name == 'money' else cast})::text"

    def from_postgres(self, text: str | None) -> Any:
        """The value in the form in which it is sent."""
        return _each_scalar(exact_json.loads(text or "null"), self.type, self._scalar_from_postgres)

    def _scalar_from_postgres(self, value: Any, type: Type) -> Any:
        if type.name == "bpchar":
            return value.rstrip(" ")
        if type.name == "bytea" and self.kind != "text":
            return base64.b64encode(bytes.fromhex(value[2:])).decode()
        if type.name in ("timestamp", "timestamptz") and value[-1].isdigit():
            value = value.removesuffix("+00:00")
            if self.kind == "date":
                return value.removesuffix("T00:00:00")
            zoned = self.kind == "instant" or (type.name == "timestamptz" and self.kind != "timestamp")
            return f"{value}Z" if zoned else value
        return value

    def same(self, sent: Any, found: Any) -> bool | None:
        """Whether `found` is what writing `sent` leaves. None where only Postgres knows how it would spell that."""
        if identical(sent, found):
            return True
        if sent is None or (not self._is_json_text and _is_kept_as_it_is(sent, self.type)):
            return False
        with suppress(TypeError, ValueError):
            if self.type.kind in _TIMES and self.kind in _TIMES:
                return as_moment(sent) == as_moment(found)
            if self.type.name == "float8":
                return float(sent) == float(found)
        return None


def identical(one: Any, other: Any) -> bool:
    # In Python 1 equals True.
    return bool(one == other) and same_value("json", [one], [other])


def _is_kept_as_it_is(value: Any, type: Type) -> bool:
    if type.element and isinstance(value, list):
        return all(_is_kept_as_it_is(item, type if isinstance(item, list) else type.element) for item in value)
    return value is None or type.name in _JSON or value.__class__ in _KEPT.get(type.name, ())


def fields_of(table: Table, sync: SyncInfo, names: Sequence[str]) -> list[Field]:
    # A lookup's kind is that of the value which was looked up, not of the ID which replaced it.
    kinds = {name: kind for name, kind in sync.fields.items() if name not in sync.lookups}
    return [Field(column, kinds.get(column.name, "unknown")) for column in table.pick(names)]


def _hstore_text(value: str | int | Decimal | None) -> str:
    if value is None:
        return "NULL"
    return '"' + exact_json.as_text(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _each_scalar(value: Any, type: Type, convert: Callable[[Any, Type], Any]) -> Any:
    if type.element and isinstance(value, list):
        return [_each_scalar(item, type if isinstance(item, list) else type.element, convert) for item in value]
    if type.members and isinstance(value, dict):
        if stray := sorted(value.keys() - type.members.keys()):
            raise ValueError(f"the type {type.sql} has no member '{stray[0]}'. Leave it out in the model.")
        return {name: _each_scalar(item, type.members[name], convert) for name, item in value.items()}
    return value if value is None or type.nests else convert(value, type)


def for_postgres(docs: Sequence[bytes], fields: Sequence[Field]) -> Sequence[bytes]:
    """JSON objects, with each of these fields in a form that Postgres reads."""
    rewritten = [field for field in fields if field.rewritten]
    if not rewritten:
        return docs
    return [
        exact_json.dumps(row | {f.name: f.to_postgres(row[f.name]) for f in rewritten if f.name in row}).encode()
        for row in map(exact_json.loads, docs)
    ]


def unpacked(fields: Sequence[Field]) -> str:
    """SQL that takes the JSON object `s.doc` apart into the record `r`."""
    return f"jsonb_to_record(s.doc) as r({', '.join(f'{f.column.sql} {f.read_as}' for f in fields)})"
