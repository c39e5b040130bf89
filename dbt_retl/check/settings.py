"""Validates each target in retl.yml, as far as that goes without the environment variables that are not set."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dbt_retl.destinations.contract import Settings
from dbt_retl.errors import ConfigError
from dbt_retl.project.config import Config, DestinationTarget
from dbt_retl.project.yaml_file import render, unset_variables
from dbt_retl.validation import InvalidInput, keyword, validate

# Tried in turn for a setting whose variable is not set, so that the settings around it can be validated.
_STAND_INS = ("stand-in", "https://stand-in.invalid", "1")

KeyPath = tuple[str, ...]


@dataclass
class CheckedTarget:
    where: str
    destination_target: DestinationTarget | None = None
    """Where variables are unset it holds stand-ins, and must not be used to connect."""
    problems: list[str] = field(default_factory=list)
    unset: dict[KeyPath, list[str]] = field(default_factory=dict)
    """The variables that each setting lacks."""

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.unset.values() for name in names))


def check_target(config: Config, name: str, target: str) -> CheckedTarget:
    name, entry = config.entry(name)
    cls = config.destination_class(name)
    written = entry.targets[target] or {}
    found = CheckedTarget(f"{config.path}, destination {name}, target {target}", unset=dict(_unset(written, ())))
    known = {spec.alias or key for key, spec in cls.settings_model.model_fields.items()}
    # Validation stops at an unknown key, so a second pass leaves those out.
    for settings in (written, {key: value for key, value in written.items() if keyword(key) in known}):
        try:
            valid = _validate(cls.settings_model, settings, found)
            found.destination_target = (
                DestinationTarget(name, target, keyword(entry.type), cls, valid) if valid else None
            )
            break
        except ConfigError as error:
            found.problems += [line for line in str(error).splitlines() if line not in found.problems]
    if found.problems:
        found.destination_target = None
    return found


def _unset(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, list[str]]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unset(item, (*path, str(key)))
    elif names := unset_variables(value):
        yield path, names


def _filled(value: Any, path: KeyPath, stand_ins: dict[KeyPath, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, (*path, str(key)), stand_ins) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, (*path, str(place)), stand_ins) for place, item in enumerate(value)]
    return stand_ins.get(path, value)


def _validate(model: type[Settings], written: dict[str, Any], target: CheckedTarget) -> Settings | None:
    """None if nothing is known to be wrong, but a setting takes none of the stand-ins."""
    stand_ins: dict[KeyPath, str] = {}
    unfit, faults = list(target.unset), []
    for stand_in in _STAND_INS:
        stand_ins |= dict.fromkeys(unfit, stand_in)
        try:
            return validate(model, render(_filled(written, (), stand_ins), target.where, secret=True), target.where)
        except InvalidInput as error:
            refused = {_keywords(fault.path) for fault in error.faults}
            unfit = [path for path in target.unset if _keywords(path) in refused]
            faults = [fault for fault in error.faults if _keywords(fault.path) not in map(_keywords, unfit)]
        if not unfit:
            break
    if faults:
        raise InvalidInput(target.where, faults)
    return None


def _keywords(path: KeyPath) -> KeyPath:
    return tuple(map(keyword, path))
