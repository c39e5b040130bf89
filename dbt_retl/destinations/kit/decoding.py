"""Turns changes into rows, and finds those that the destination would refuse or mangle."""

from collections.abc import Callable, Mapping
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.comparing import SHA256
from dbt_retl.destinations.kit.problems import choices, groups
from dbt_retl.destinations.kit.resource import Key, Resource
from dbt_retl.destinations.kit.rows import Row
from dbt_retl.destinations.kit.values import Invalid, Values, check_size, unchanged_by


class Decoder:
    def __init__(
        self,
        resource: Resource[Any, Any],
        key: Key | None,
        values_for: Callable[[str], Values],
        hashed: Mapping[str, object],
    ) -> None:
        self._resource = resource
        self._key = key
        kinds = resource.sync.fields
        self._converters = {name: (values_for(name).convert, kinds[name]) for name in kinds}
        self._unchanged = [(name, *unchanged_by(values_for(name), kinds[name])) for name in kinds]
        self._match = set(resource.sync.match)
        self._hashed = [name for name in hashed if name in kinds]
        self._any_of = groups(resource.any_of)
        self._withheld = {n: values for n in kinds.keys() - self._match if (values := values_for(n).withheld)}
        self._key_has_form = bool(key and key.name in kinds and values_for(key.name).form)

    def row(self, change: Change) -> Row:
        """Raises `Invalid`."""
        try:
            fields = exact_json.decode(change.payload)
        except ValueError as error:
            raise Invalid(
                f"Its JSON cannot be sent ({error}). Look in the model for a character that was cut in half."
            ) from None
        if not fields.keys() >= self._match:
            fields.update(change.match())
        self._check_present(change, fields)
        self._convert(fields)
        if self._resource.max_row_bytes:
            check_size("The row", fields, self._resource.max_row_bytes)
        row = Row(self._resource, change, fields)
        if self._key:
            row.key = fields[self._key.name]
            if row.key is None and self._key_has_form:
                raise Invalid(f"{self._key.name}: it is empty, so it names no record. Give it a value.")
            row.former = self._former_keys(change, row.key) if change.former_json else ()
        self._resource.prepare(row)
        return row

    def _convert(self, fields: dict[str, Any]) -> None:
        for name, types, longest_text in self._unchanged:
            value = fields.get(name)
            if type(value) is str:
                if 0 < len(value) <= longest_text and not value.isspace():
                    continue
            elif type(value) in types or name not in fields:
                continue
            convert, kind = self._converters[name]
            try:
                fields[name] = convert(value, kind)
            except Invalid as error:
                raise Invalid(f"{name}: {error}") from None
        for name, withheld in self._withheld.items():
            if name in fields and fields[name] in withheld:
                del fields[name]

    def _former_keys(self, change: Change, current: Any) -> list[Any]:
        key, identity = self._key, self._resource.identity
        if key is None:
            return []
        # A row that may not create its new record must not lose its old one.
        stays = key.on_change == "new_record" or (key.on_change == "replace" and change.must_exist)
        if stays and change.op != "delete":
            return []
        convert, kind = self._converters[key.name]
        values = []
        for match in change.former():
            try:
                values.append(convert(match[key.name], kind))
            except Invalid:
                # No record can have it.
                continue
        return [value for value in values if value is not None and identity(key, value) != identity(key, current)]

    def _check_present(self, change: Change, fields: Mapping[str, Any]) -> None:
        for name in self._hashed:
            value = fields.get(name)
            if value not in (None, "") and not SHA256.fullmatch(str(value)):
                raise Invalid(
                    f"{name}: it is not a SHA-256 hash, and must not be sent in the clear. Set `hash` for it."
                )
        if change.op == "delete" or change.clears:
            return
        for name in self._resource.required:
            # A field that is absent has not changed.
            if name in fields and fields[name] in (None, ""):
                raise Invalid(f"{name}: it is required, and the row has no value. Give it one, or leave the row out.")
        if self._any_of and not any(all(fields.get(n) not in (None, "") for n in group) for group in self._any_of):
            raise Invalid(f"The row has no identifier. Give it one of: {choices(self._resource.any_of)}.")
