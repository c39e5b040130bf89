"""Reads the YAML that users write, and renders `env_var` in it as dbt does."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dbt_retl import redaction
from dbt_retl.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 100_000
_TYPED = re.compile(r"\|\s*(as_number|as_bool|as_native|int|float)\s*}}\s*$")
_WITHOUT_DEFAULT = re.compile(r"""env_var\(\s*(?:var\s*=\s*)?["']([^"']+)["']\s*\)""")
_PASTED_SPACE = re.compile(r" *(-|[\w-]+:)?\xa0")


class TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that a token `012345` or a country `NO` stays what was typed."""


TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_yaml(path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path}: the file is over the limit of 1 MB. Is it the right file?")
        source = path.read_bytes()
        _check_shape(yaml.compose(source, loader), path)
        content = yaml.load(source, loader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"{path}, line {line}: not valid YAML ({error.problem}). {_remedy(error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path}: cannot be read as YAML ({error}). Save it as UTF-8.") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path}: must be a mapping of keys to values. Compare it with the docs.")
    return content or {}


def _remedy(error: yaml.MarkedYAMLError) -> str:
    text = (error.problem_mark and error.problem_mark.buffer) or ""
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith("```"):
            return f"Remove the Markdown code fence in line {number}, and the one that closes it."
        if _PASTED_SPACE.match(line):
            return f"Line {number} has a non-breaking space, as text from a web page can. Type a plain space there."
    return "Indent with spaces, and put a value that starts with {{ in quotes."


def _check_shape(root: yaml.Node | None, path: Path) -> None:
    # Aliases are followed, as a few of them can stand for millions of values.
    for count, (node, depth) in enumerate(_walk(root, 0) if root else ()):
        if depth > MAX_DEPTH:
            raise ConfigError(f"{path}: nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if count > MAX_VALUES:
            raise ConfigError(f"{path}: holds more than {MAX_VALUES:,} values. Remove some aliases.")
        if isinstance(node, yaml.MappingNode) and path.name.startswith("retl."):
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    line = key.start_mark.line + 1
                    raise ConfigError(f"{path}, line {line}: '{key.value}' is given twice. Keep one.")
                seen.add(str(key.value))


def _walk(node: yaml.Node, depth: int) -> Iterator[tuple[yaml.Node, int]]:
    yield node, depth
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            yield from _walk(item[1] if isinstance(node, yaml.MappingNode) else item, depth + 1)


def unset_variables(value: Any) -> list[str]:
    """Those that `render` would stop at: they are not set, and have no default."""
    return [name for name in _WITHOUT_DEFAULT.findall(str(value)) if name not in os.environ]


def render(value: Any, where: str, *, secret: bool = False) -> Any:
    """Renders every string inside the value. With `secret`, no message will show a variable's value."""
    if isinstance(value, dict):
        return {key: render(item, where, secret=secret) for key, item in value.items()}
    if isinstance(value, list):
        return [render(item, where, secret=secret) for item in value]
    if isinstance(value, str) and ("{{" in value or "{%" in value):
        return _render_text(value, where, secret)
    return value


def _render_text(template: str, where: str, secret: bool) -> Any:
    from jinja2 import StrictUndefined, TemplateError
    from jinja2.sandbox import SandboxedEnvironment

    def env_var(var: str, default: Any = None) -> Any:
        if var not in os.environ:
            if default is None:
                raise ConfigError(f"{where}: the environment variable {var} is not set. Export it.")
            return default
        if secret or var.startswith("DBT_ENV_SECRET"):
            redaction.register(os.environ[var])
        return os.environ[var]

    jinja = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    jinja.filters.update(dict.fromkeys(("as_number", "as_bool", "as_native", "as_text"), lambda value: value))
    try:
        text = jinja.from_string(template).render(env_var=env_var)
        return yaml.safe_load(text) if _TYPED.search(template) else text
    except (TemplateError, TypeError, yaml.YAMLError) as error:
        raise ConfigError(
            f"{where}: a value in {{{{ }}}} cannot be rendered ({error}). Only env_var() is available."
        ) from None
