"""retl.yml. Each part is rendered when it is needed, so that one target never needs another's variables."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from dbt_retl.destinations import destination_class
from dbt_retl.destinations.contract import Destination, Settings
from dbt_retl.errors import ConfigError, nearest
from dbt_retl.project.automation import CloudJobs
from dbt_retl.project.yaml_file import TextLoader, read_yaml, render
from dbt_retl.validation import Model, Strict, keyword, validate


class DestinationEntry(Strict):
    type: str
    targets: dict[str, dict[str, Any] | None]
    """The settings for each dbt target. The destination exists for these alone."""


class RetlFile(Strict):
    destinations: dict[str, DestinationEntry] = Field(default_factory=dict)
    profile: str | None = None
    """The dbt profile, where there is no dbt_project.yml."""
    retention_days: int = Field(30, ge=1)
    """How long runs, their plans and the changelog are kept."""
    dbt_cloud: dict[str, Any] | None = None
    alerts: dict[str, Any] | None = None
    serve: dict[str, Any] | None = None


@dataclass(frozen=True)
class DestinationTarget:
    """A destination as one target has it."""

    name: str
    target: str
    type_name: str
    cls: type[Destination[Any, Any]]
    settings: Settings


def config_path(project_dir: Path) -> Path:
    """The file that is there, or else the one to write."""
    paths = project_dir / "retl.yml", project_dir / "retl.yaml"
    return next(filter(Path.exists, paths), paths[0])


class Config:
    def __init__(self, project_dir: Path) -> None:
        self.path = config_path(project_dir)
        written, where = read_yaml(self.path, TextLoader) if self.path.exists() else {}, str(self.path)
        scalars = {key: render(value, where) for key, value in written.items() if isinstance(value, str)}
        self.file = validate(RetlFile, written | scalars, where)

    def section(self, name: str, model: type[Model]) -> Model | None:
        written = getattr(self.file, name)
        where = f"{self.path}, {name}"
        return None if written is None else validate(model, render(written, where, secret=True), where)

    @cached_property
    def cloud_targets(self) -> dict[str, str]:
        """The target of each listed dbt Cloud job, by its ID. It needs no token."""
        jobs = next((v for k, v in (self.file.dbt_cloud or {}).items() if keyword(k) == "jobs"), None)
        where = f"{self.path}, dbt_cloud"
        listed = validate(CloudJobs, {"jobs": render(jobs, where)}, where).jobs
        return {str(job.id): job.target for job in listed}

    def entry(self, name: str) -> tuple[str, DestinationEntry]:
        entries = self.file.destinations
        if not self.path.exists():
            raise ConfigError(f"there is no {self.path}. Run `dbt-retl init` to write one.")
        spelled = name if name in entries else next((key for key in entries if key.lower() == name.lower()), None)
        if spelled is None:
            raise ConfigError(f"{self.path} has no destination '{name}'. {nearest(name, entries)}")
        entry = entries[spelled]
        return spelled, entry.model_copy(update={"type": render(entry.type, str(self.path))})

    def destination_class(self, name: str) -> type[Destination[Any, Any]]:
        name, entry = self.entry(name)
        try:
            return destination_class(keyword(entry.type))
        except ConfigError as error:
            raise ConfigError(f"{self.path}, destination {name}: {error}") from None

    def destination_target(self, name: str, target: str) -> DestinationTarget:
        name, entry = self.entry(name)
        cls = self.destination_class(name)
        if target not in entry.targets:
            raise ConfigError(
                f"{self.path}: the destination '{name}' does not exist for the target '{target}', only for: "
                f"{', '.join(entry.targets)}. Build and run with one of those (-t), or add this one."
            )
        where = f"{self.path}, destination {name}, target {target}"
        settings = validate(cls.settings_model, render(entry.targets[target] or {}, where, secret=True), where)
        return DestinationTarget(name, target, keyword(entry.type), cls, settings)
