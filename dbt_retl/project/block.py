"""The `retl` block of a model, validated."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from dbt_retl.destinations.contract import Mode, Normalization
from dbt_retl.errors import nearest
from dbt_retl.project.automation import PostRun, Trigger
from dbt_retl.project.modes import MODES
from dbt_retl.validation import Strict, choice, keyword, listed

Variable = Literal["run_id", "synced_at", "sync_name", "dbt_invocation_id"]
SchemaChanges = Literal["ignore", "new_columns", "all"]
Sha256 = Annotated[Literal["sha256"], BeforeValidator(choice("sha256"))]
_ALL = "*"
"""Stands in `fields` for `all`."""
_ORIGINS = ("column", "value", "variable", "object")


def _limit(text: str) -> str:
    if not re.fullmatch(r"[0-9]+|[0-9]+(\.[0-9]+)? *%", text.strip()):
        raise ValueError(f"is '{text}'. Write a count such as 500 or a percentage such as 5%.")
    return text.strip()


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value


def _flag_or_rule(value: Any) -> Any:
    rules = get_args(Normalization)
    if keyword(value) in rules:
        # `lower` is what `true` does, so the two must compare as equal.
        return True if keyword(value) == "lower" else keyword(value)
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"is '{value}'. Write true, false or a rule. {nearest(keyword(value), rules)}") from None


def _named_sources(value: Any) -> Any:
    """A list of columns, or a field with no source named, means the column of the field's name."""
    if not isinstance(value, Mapping):
        return {str(column): {"column": column} for column in listed(value)}
    sources = {}
    for name, source in value.items():
        keys = {keyword(key) for key in source} if isinstance(source, Mapping) else None
        if source is None or (keys is not None and not keys.intersection(_ORIGINS)):
            source = {"column": name, **(source or {})}
        sources[name] = source
    return sources


Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Normalize = Annotated[bool | Normalization, BeforeValidator(_flag_or_rule)]
Limit = Annotated[str, AfterValidator(_limit)]


class Lookup(Strict):
    object: str
    """The related object."""
    field: str
    """Its field that equals the column's value."""


class Source(Strict):
    """Where a field's value comes from."""

    column: str | None = None
    value: Any = None
    """A constant."""
    variable: Annotated[Variable, BeforeValidator(choice(*get_args(Variable)))] | None = None
    """A fact of the run. It never makes a row count as changed."""
    object: "Sources | None" = None
    """A nested object, mapped like `fields`."""
    hash: Sha256 | None = None
    normalize: Normalize = False
    """`true` trims and lower-cases the value first. The name of a rule does more, as ad platforms ask."""
    skip_nulls: bool = False
    """Leave the field alone when the column is null."""
    set_if_empty: bool = False
    """Never overwrite a value that the destination has."""
    lookup: Lookup | None = None
    """Send the ID of the related record."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"column": value}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        origins = [origin for origin in _ORIGINS if origin in self.model_fields_set]
        if len(origins) > 1:
            raise ValueError(f"has both `{'` and `'.join(origins)}`. Keep one.")
        if self.hash and not self.column:
            raise ValueError("has `hash`, which only a `column` takes. Move it there.")
        if any(inner.variable or inner.set_if_empty or inner.lookup for inner in (self.object or {}).values()):
            raise ValueError("`variable`, `set_if_empty` and `lookup` work on top-level fields only.")
        return self

    def columns(self) -> Iterator[str]:
        if self.column:
            yield self.column
        for inner in (self.object or {}).values():
            yield from inner.columns()


Sources = Annotated[dict[str, Source], BeforeValidator(_named_sources)]


class Match(Strict):
    column: str
    field: str
    hash: Sha256 | None = None
    normalize: Normalize = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return {"column": value, "field": value}
        given = {keyword(key): item for key, item in value.items() if item is not None}
        return {"column": given.get("field"), "field": given.get("column"), **given}


class Block(Strict):
    """A sync: one model, sent to one object of one destination."""

    name: str | None = None
    """Names the sync and its state. By default the model's name."""
    destination: str
    """A name in retl.yml."""
    object: str = ""
    """The object, table, path, list or channel."""
    mode: Annotated[Mode, BeforeValidator(choice(*get_args(Mode)))] = "upsert"
    primary_key: Annotated[Names, Field(min_length=1)]
    """The column or columns that identify a model row."""
    match: Annotated[tuple[Match, ...], BeforeValidator(listed)] = ()
    """Finds the destination's record. By default the primary key, under its own name."""
    fields: Sources | None = None
    """Destination field to source, a list of columns, or `all`."""
    exclude: Names = ()
    """Columns that `fields: all` leaves out."""
    hash: Names = ()
    """Columns that are only ever sent as SHA-256."""
    where: Annotated[str, BeforeValidator(_text)] | None = None
    """A SQL condition on the model. A row that stops meeting it has left."""
    renamed_from: str | None = None
    """The sync's former name, whose state it adopts."""
    accept: Annotated[str, BeforeValidator(_text)] | None = None
    """Any text. A new one accepts one change of `primary_key`, `match`, `object` or kind of mode."""
    require_tests: bool = True
    identifiers: Sources = Field(default_factory=dict)
    """More identifiers, as field: column."""
    on_remove: Annotated[Literal["clear"], BeforeValidator(choice("clear"))] | None = None
    """Blank the mapped fields of a row that left the model."""
    send: Annotated[Literal["all", "changed"], BeforeValidator(choice("all", "changed"))] | None = None
    cursor: str | None = None
    """A column that rises whenever a row changes."""
    schema_changes: Annotated[SchemaChanges, BeforeValidator(choice(*get_args(SchemaChanges)))] = "ignore"
    max_deletes: Limit | None = None
    """More deletes than this count or percentage wait for approval."""
    max_blanks: Limit | None = None
    """The same for the records in which one field loses its value."""
    max_renames: Limit | None = None
    """The same for changed match values."""
    max_updates: Limit | None = None
    """The same for any update. By default there is no limit."""
    max_failed: Limit = "0"
    """Failed rows, as a count or percentage, that still give exit code 0."""
    read_first: bool = True
    """Read a record before first writing to it or deleting it, and save what was there."""
    after: Names = ()
    """Syncs that must run first."""
    enabled: bool = True
    trigger: Trigger = Field(default_factory=Trigger)
    post_run: Annotated[tuple[PostRun, ...], BeforeValidator(listed)] = ()
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the destination's type."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        block = {keyword(key): item for key, item in value.items()}
        if isinstance(block.get("fields"), str) and keyword(block["fields"]) == "all":
            block["fields"] = {_ALL: _ALL}
        return block

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        mode = MODES[self.mode]
        if self.fields is None and (self.on_remove or mode.writes):
            raise ValueError("`fields` is required. Add it.")
        if self.on_remove and (mode.events or mode.erases or mode.rewrites):
            raise ValueError(f"`on_remove` has no meaning in the mode {self.mode}. Remove it.")
        return self

    @property
    def sends_all(self) -> bool:
        return _ALL in (self.fields or {})

    @property
    def matches(self) -> tuple[Match, ...]:
        parts = self.match or tuple(Match(column=column, field=column) for column in self.primary_key)
        return tuple(sorted(parts, key=lambda part: part.field))

    @property
    def sources(self) -> dict[str, Source]:
        """The fields and identifiers that are written out. Those of `fields: all` are not."""
        return {**({} if self.sends_all else self.fields or {}), **self.identifiers}

    def hashes(self, origin: Source | Match) -> bool:
        """Whether its column is sent as SHA-256, by its own `hash` or by the block's."""
        return bool(origin.hash) or (origin.column or "").lower() in map(str.lower, self.hash)

    def failures_allowed(self, rows: int) -> float:
        if self.max_failed.endswith("%"):
            return rows * float(self.max_failed[:-1]) / 100
        return int(self.max_failed)
