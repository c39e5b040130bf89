"""Finds every fault of a block, and keeps the valid rest of it for the checks that follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from dbt_retl.errors import ConfigError
from dbt_retl.project.block import Block
from dbt_retl.project.manifest import Sync
from dbt_retl.validation import validate

_STAND_INS: dict[str, Any] = {"destination": "", "primary_key": "", "fields": []}


@dataclass
class Draft:
    sync: Sync | None
    """With a valid block, or None if nothing of it can be used."""
    problems: list[str] = field(default_factory=list)
    unsure: set[str] = field(default_factory=set)
    """The keys that are faulty, missing or likely misspelled. The block holds a default in their place."""


def draft_of(sync: Sync) -> Draft:
    try:
        sync.block  # noqa: B018
        return Draft(sync)
    except ConfigError as error:
        whole = str(error).splitlines()
    if sync.fault or sync.node["config"].get("materialized") == "ephemeral":
        return Draft(None, whole)

    # Validation stops at an unknown key, so each key is tried alone.
    draft = Draft(None)
    tried = {key: _valid_part(draft, sync, key, value) for key, value in sync.written.items()}
    kept = {key: value for key, value in tried.items() if value is not None}
    if "mode" in draft.unsure and "fields" not in kept:
        # The mode that was meant may need none.
        draft.unsure.add("fields")
    kept = {key: stand_in for key, stand_in in _STAND_INS.items() if key in draft.unsure} | kept
    # What is missing, and then what only shows once nothing is: keys that do not go together.
    draft.problems += _faults(kept, sync.location)
    draft.unsure |= {key for key in ("destination", "primary_key") if key not in kept}
    draft.problems += _faults({"destination": "", "primary_key": ""} | kept, sync.location)
    if _faults(_STAND_INS | kept, sync.location):
        kept.pop("on_remove", None)
    if "fields" not in kept:
        draft.unsure.add("fields")
    if "primary_key" in draft.unsure and "match" not in kept:
        draft.unsure.add("match")

    mended = replace(sync, written=_STAND_INS | kept)
    try:
        mended.block  # noqa: B018
        draft.sync = mended
    except ConfigError as error:
        draft.problems += str(error).splitlines()
    draft.problems = list(dict.fromkeys(draft.problems or whole))
    return draft


def _valid_part(draft: Draft, sync: Sync, key: str, value: Any) -> Any:
    """What can be kept of the key's value, or None. Its faults go into the draft."""
    faults = _faults(_STAND_INS | {key: value}, sync.location)
    if not faults:
        return value
    if value is None and key in Block.model_fields:
        return None
    draft.unsure.update(get_close_matches(key, Block.model_fields, n=1))
    if key not in ("fields", "identifiers") or not isinstance(value, Mapping):
        draft.problems += faults
        return None
    each = {name: _faults(_STAND_INS | {key: {name: source}}, sync.location) for name, source in value.items()}
    draft.problems += [fault for faults in each.values() for fault in faults]
    return {name: source for name, source in value.items() if not each[name]}


def _faults(written: Mapping[str, Any], where: str) -> list[str]:
    try:
        validate(Block, written, where)
    except ConfigError as error:
        return str(error).splitlines()
    return []
