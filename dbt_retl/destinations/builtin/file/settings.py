"""What retl.yml and a sync's `options` can say about files."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dbt_retl import redaction
from dbt_retl.destinations.contract import Options, Settings
from dbt_retl.destinations.kit import Keyword
from dbt_retl.validation import listed

Format = Literal["csv", "jsonl", "parquet"]

# It may be `user:password@` with a character that breaks that part of a URL. `user@host:22/` and a chain's :: are not.
_BROKEN_LOGIN = re.compile(r"://(?![^/]*@[^/:]*:\d+/)[^/:\[]*:(?!:\w+://).*[/?#\[\]].*@")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _path(text: str) -> str:
    # Such a password would be read as a port or a folder, and messages show those.
    if _BROKEN_LOGIN.search(text.removeprefix("file://")):
        raise ValueError(
            "a password in a URL cannot hold / ? # [ or ], and an @ in a folder's name looks like the end of one. "
            "Put the password, or the port, under `storage_options` instead."
        )
    return text


def _fingerprint(text: str) -> str:
    if not re.fullmatch(r"SHA256:[A-Za-z0-9+/]{43}=?", text.strip()):
        raise ValueError("must be a fingerprint that starts with SHA256:, as `ssh-keygen -lf KEY.pub` prints it.")
    return text.strip().rstrip("=")


def _delimiter(text: str) -> str:
    text = "\t" if text.lower() == "tab" else text
    if not re.fullmatch(r'[^\w"\r\n]', text):
        raise ValueError("must be `tab`, or one character such as ; or | that is no letter, digit or double quote.")
    return text


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown time zone '{name}'. Write a name such as Europe/Berlin.") from None


class FileSettings(Settings):
    path: Annotated[str, Field(min_length=1), AfterValidator(_path)]
    """A folder: local, relative to the working directory, or a URL such as `s3://bucket/exports`."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Passed to the store's library. Its values are treated as secrets."""
    host_key: Annotated[tuple[Annotated[str, AfterValidator(_fingerprint)], ...], BeforeValidator(listed)] = ()
    """The SFTP server's SHA256 fingerprint, or several. By default its key must be in ~/.ssh/known_hosts."""

    @model_validator(mode="after")
    def _secrets(self) -> Self:
        redaction.register(*_strings(self.storage_options))
        if "://" in self.path:
            url = urlsplit(self.path)
            redaction.register(url.password or "", url.query)
        return self


class FileOptions(Options):
    format: Keyword[Format] | None = None
    """By default the extension of `object` decides, and without one it is CSV."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """CSV: one character, or `tab`. By default a comma, and a tab for `.tsv`."""
    bom: bool = False
    """CSV: the file is for Excel, which needs a byte order mark to read UTF-8."""
    escape_formulas: bool = True
    """CSV: put a `'` before text that a spreadsheet would run."""
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"
    """The zone of `{date}` in `object`."""
