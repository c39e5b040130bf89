"""What a test saw, with secrets hidden, and what that says of the match."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from dbt_retl.destinations.api import Call, Reply
from dbt_retl.destinations.changes import Change, Outcome
from dbt_retl.destinations.contract import Record, Settings
from dbt_retl.redaction import redact

_LONGEST_BODY = 4000


@dataclass(frozen=True)
class Exchange:
    """A request that writes, and its reply. It has no headers, as any of them can be a credential."""

    method: str
    url: str
    request: str
    status: int
    reply: str

    @classmethod
    def of(cls, call: Call, reply: Reply, settings: Settings) -> "Exchange":
        url = _shown_url(call.url, settings)
        return cls(call.method, url, _shown_body(call.body or b""), reply.status, _shown_body(reply.body))


def _shown_url(url: str, settings: Settings) -> str:
    """Of an address in retl.yml only the host is shown, however harmless the rest looks."""
    parts = urlsplit(url)
    path, query = parts.path, parts.query
    for _, value in settings:
        if isinstance(value, SecretStr) and value.get_secret_value().startswith(("http://", "https://")):
            secret = urlsplit(value.get_secret_value())
            if (prefix := secret.path.rstrip("/")) and path.startswith(prefix):
                path = "/***" + path.removeprefix(prefix)
            query = "***" if query and secret.query else query
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" + redact(path + (f"?{query}" if query else ""))


def _shown_body(body: bytes) -> str:
    text = redact(body.decode(errors="replace")).strip()
    return text if len(text) <= _LONGEST_BODY else f"{text[:_LONGEST_BODY]}... ({len(text):,} characters)"


@dataclass
class RowTest:
    change: Change
    repeat: bool
    """The row had been delivered, and was sent again."""
    exchanges: list[Exchange] = field(default_factory=list)
    outcome: Outcome | None = None
    before: Sequence[Record] | None = None
    """The records that matched before the row was sent. None if the destination was not read."""
    after: Sequence[Record] | None = None
    notes: list[str] = field(default_factory=list)

    def effect(self, mode: str) -> str | None:
        """`created`, `updated`, `deleted`, `cleared`, `nothing` or `unknown`. None if the row failed."""
        status, op = self.outcome.status if self.outcome else None, self.change.op
        if status != "succeeded":
            return "nothing" if status == "skipped" else None
        if op in ("delete", "clear"):
            found_none = self.before is not None and not self.before
            return "nothing" if found_none else {"delete": "deleted", "clear": "cleared"}[op]
        if mode == "append_only":
            return "created"
        if self.before is None:
            return "created" if self._reply_says_created() else "unknown"
        earlier = [record.id for record in self.before]
        return "updated" if earlier and all(record.id in earlier for record in self.after or ()) else "created"

    def _reply_says_created(self) -> bool:
        # The status of a batch says nothing of its rows.
        last = self.exchanges[-1] if self.exchanges else None
        return last is not None and last.status == 201 and "[{" not in last.request

    def warnings(self, mode: str) -> list[str]:
        effect, found = self.effect(mode), list(self.notes)
        if effect == "created" and self.change.op == "update":
            found.append(
                "An update was expected, and a record was created. Either the earlier record was removed in the "
                "destination, or `match` does not find it, and then a run would make duplicates."
            )
        if effect in ("created", "updated") and self.after is not None and not self.after:
            found.append("The record was not found when read back. The destination may need a moment to show it.")
        if effect == "deleted" and self.after:
            found.append("The record was still there when read back. The destination may need a moment.")
        return found


def hidden(value: Any) -> Any:
    """The value with the secrets in its texts hidden."""
    if isinstance(value, dict):
        return {key: hidden(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(item) for item in value]
    return redact(value) if isinstance(value, str) else value
