"""Slack: a message for each new row, through a bot token or an incoming webhook."""

import html
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import SecretStr, model_validator

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import Fatal, HeaderSecret, Invalid, Reply, Row
from dbt_retl.errors import ConfigError, nearest

_PLACEHOLDER = re.compile(r"\{(\w(?:[\w .-]*\w)?)\}")
_LINK = re.compile(r"(https?://|mailto:)", re.IGNORECASE)
# https://docs.slack.dev/reference/methods/chat.postMessage#errors. Only these are a row's fault.
_MESSAGE_ERRORS = ("msg_too_long", "msg_blocks_too_long", "no_text")
_TRANSIENT = ("service_unavailable", "internal_error", "fatal_error", "request_timeout", "rollup_error")
_REMEDIES = {
    "not_authed|invalid_auth|token_revoked|token_expired|account_inactive": "Check `token` in retl.yml",
    "missing_scope|not_allowed_token_type": "Give the app the chat:write scope and install it again",
    "channel_not_found|not_in_channel|user_not_found": "Check the channel, and invite the app to it",
    "(channel_)?is_archived": "Unarchive the channel, or choose another",
    "restricted_action[a-z_]*|action_prohibited|no_permission|[a-z_]+_denied": "Ask a Slack admin to allow the post",
    "invalid_token|no_service(_id)?|no_active_hooks|no_team|team_disabled": "Make a new webhook and put it in retl.yml",
    "message_limit_exceeded": "The workspace has used up its messages. Ask a Slack admin",
}


def escape(text: str) -> str:
    """Text that Slack shows as it is: it can mention no one and disguise no link."""
    return html.escape(text, quote=False)


class SlackSettings(kit.Settings):
    token: HeaderSecret | None = None
    """A bot token with the chat:write scope. Each sync's `object` names its channel."""
    webhook_url: kit.SecretUrl | None = None
    """An incoming webhook, in place of `token`. It posts to its own channel."""
    base_url: kit.SecretUrl | None = None
    """Where `token` is used. By default https://slack.com/api."""

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if bool(self.token) == bool(self.webhook_url):
            raise ValueError("give either `token` or `webhook_url`.")
        if self.webhook_url and re.search("/(triggers|workflows)/", self.webhook_url.get_secret_value()):
            raise ValueError("`webhook_url` starts a workflow. Use an incoming webhook, or the type `http`.")
        return self


class SlackOptions(kit.Options):
    template: str = ""
    """The message. Each `{name}` is replaced by that mapped field, escaped."""
    markdown: bool = False
    """Whether `*`, `_`, `~` and backticks format the message. If so, they do in values too."""


class Messages(kit.Resource[SlackSettings, SlackOptions]):
    values = kit.Values(kind="text")

    def problems(self) -> Iterator[str]:
        if not self.options.template.strip():
            yield 'Slack needs a message. Add `options: {template: "New: {column}"}`.'
        for name in dict.fromkeys(_PLACEHOLDER.findall(self.options.template)):
            if name.lower() not in map(str.lower, self.sync.fields):
                yield f"the template's {{{name}}} is not in `fields`. {nearest(name, self.sync.fields)}"
        yield from self.channel_problems()

    def channel_problems(self) -> Iterator[str]:
        if self.settings.token and not self.object:
            yield "Slack needs a channel. Put its ID or name in `object`."
        if self.settings.webhook_url and self.object:
            yield "a webhook posts to its own channel, whatever `object` says. Remove it, or use a `token`."

    def prepare(self, row: Row) -> None:
        fields = {name.lower(): value for name, value in row.fields.items()} | row.fields
        row.item = _PLACEHOLDER.sub(lambda found: _filled(found, fields), self.options.template)
        # chat.postMessage cuts longer text without an error. For webhooks only the recommended length is documented.
        longest = 4_000 if self.settings.webhook_url else 40_000
        if not row.item.strip():
            raise Invalid("the message is empty. Add some fixed text to the template")
        if len(row.item) > longest:
            raise Invalid(f"the message has {len(row.item):,} characters, and the limit is {longest:,}. Shorten it")

    @kit.limit(rows=1)
    def append(self, rows: list[Row]) -> kit.Outcome:
        return rows[0].succeeded(self.post(rows[0].item))

    def post(self, text: str) -> Any:
        """Gives the message's `ts`, where Slack tells it."""
        # A preview would have Slack fetch whatever address a row holds.
        message = {"text": text, "mrkdwn": self.options.markdown, "unfurl_links": False, "unfurl_media": False}
        if hook := self.settings.webhook_url:
            if self.http.post(hook.get_secret_value(), json=message).text.strip() == "ok":
                return None
        else:
            body = self.http.post("chat.postMessage", json={**message, "channel": self.object}).json()
            if isinstance(body, dict) and body.get("ok") is True:
                return body.get("ts")
        raise kit.UnexpectedReply("it does not say ok")


def _filled(found: re.Match[str], fields: Mapping[str, Any]) -> str:
    value = fields.get(found[1], fields.get(found[1].lower()))
    text = "" if value is None else escape(exact_json.as_text(value))
    opened = re.search(r"<([^<>|]*)\Z", found.string[: found.start()])
    if not opened or ">" not in found.string[found.end() :]:
        return text
    # Such a value could turn the template's link into a mention.
    if not opened[1].strip() and not _LINK.match(text):
        raise Invalid(f"{found[1]} is a link in the template, so it must start with https://")
    # A bar would end the address and begin a label.
    return text.replace("|", "%7C")


class Slack(kit.ResourceDestination[SlackSettings, SlackOptions]):
    resources = {"{channel}": Messages, "": Messages}
    composite_match = True
    sends = ("all",)
    # https://docs.slack.dev/apis/web-api/rate-limits
    limits = kit.Limits(rows=1, rate="1/s", concurrency=1)

    def base_url(self) -> SecretStr | str:
        return self.settings.webhook_url or self.settings.base_url or "https://slack.com/api"

    def auth(self) -> kit.Auth | None:
        return kit.bearer(self.settings.token) if self.settings.token else None

    def headers(self) -> Mapping[str, str]:
        return {"content-type": "application/json; charset=utf-8"}

    def judge(self, reply: Reply) -> None:
        # The code says more than the status, which is 200 for most of the Web API's failures.
        body = reply.json()
        code = str(body.get("error", "")) if isinstance(body, dict) else reply.text.strip()[:100]
        if code in ("ratelimited", "rate_limited"):
            raise kit.Throttled(reply.summary(), retry_after=reply.retry_after())
        if code in _TRANSIENT:
            raise kit.Unavailable(reply.summary(), retry_after=reply.retry_after())
        if code in _MESSAGE_ERRORS:
            raise kit.BatchRefused(reply.summary())
        if remedy := next((_REMEDIES[codes] for codes in _REMEDIES if re.fullmatch(codes, code)), None):
            raise Fatal(f"Slack answered {code}. {remedy}.")
        kit.judge_status(reply)
        if not reply.ok or (isinstance(body, dict) and body.get("ok") is False):
            raise Fatal(f"{reply.summary(500)}. Check the address in retl.yml, and that the app may post there.")

    def account(self) -> str:
        if self.settings.webhook_url:
            return self.settings.webhook_url.get_secret_value().rstrip("/").rpartition("/")[0]
        return str(self.http.post("auth.test", json={}, reads=True).json()["team_id"])

    def post_event(self, place: str, event: Mapping[str, Any], event_id: str) -> None:
        """Posts an event's `text` outside any sync. Raises unless Slack confirms it. Slack has no use for the ID."""
        messages = Messages(self, place, {})
        if problems := list(messages.channel_problems()):
            raise ConfigError(" ".join(problems))
        messages.post(escape(event["text"]))
