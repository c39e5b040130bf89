"""Finds the dbt profile and target, by dbt's own rules."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dbt_retl import redaction
from dbt_retl.errors import ConfigError, nearest
from dbt_retl.project.yaml_file import read_yaml, render

_SECRET_KEYS = ("pass", "token", "secret", "private_key")
_DATABASE_KEYS = ("database", "dbname", "project", "catalog")


@dataclass(frozen=True)
class Profile:
    path: Path
    target: str
    project_dir: Path
    _outputs: dict[str, Any] = field(repr=False)

    @property
    def where(self) -> str:
        return f"{self.path}, target {self.target}"

    def credentials(self) -> dict[str, Any]:
        """Rendered on demand, so that commands which need no warehouse need none of its variables."""
        output: dict[str, Any] = render(self._outputs[self.target], self.where)
        redaction.register(*(str(v) for k, v in output.items() if any(s in str(k) for s in _SECRET_KEYS)))
        return output

    @property
    def warehouse_type(self) -> str:
        return str(self.credentials().get("type")).lower()

    def database_of(self, target: str) -> str | None:
        """That of another target, whose secrets need not be at hand."""
        output = self._outputs.get(target) or {}
        written = next((output[key] for key in _DATABASE_KEYS if key in output), None)
        return None if written is None else str(render(written, f"{self.path}, target {target}"))


def load_profile(name: str, project_dir: Path, profiles_dir: Path | None, target: str | None) -> Profile:
    folders = [profiles_dir] if profiles_dir else [Path.cwd(), project_dir, Path.home() / ".dbt"]
    path = next((f / "profiles.yml" for f in folders if (f / "profiles.yml").is_file()), None)
    if path is None:
        places = " or ".join(dict.fromkeys(map(str, folders)))
        raise ConfigError(f"No profiles.yml in {places}. Pass --profiles-dir, or set DBT_PROFILES_DIR.")
    profiles = read_yaml(path)
    profile = profiles.get(name)
    if not isinstance(profile, dict):
        raise ConfigError(f"{path}: no profile '{name}'. {nearest(name, map(str, profiles))}")
    outputs = profile.get("outputs")
    if not isinstance(outputs, dict):
        raise ConfigError(f"{path}: the profile '{name}' has no `outputs`. Add its targets there.")
    target = target or str(render(profile.get("target", "default"), str(path)))
    if not isinstance(outputs.get(target), dict):
        raise ConfigError(
            f"{path}: the profile '{name}' has no target '{target}'. {nearest(target, map(str, outputs))}"
        )
    return Profile(path, target, project_dir, outputs)
