"""Mailchimp: the members of one audience, their tags and their events."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from dbt_retl.destinations.builtin.mailchimp.base import MailchimpOptions, MailchimpSettings
from dbt_retl.destinations.builtin.mailchimp.events import Events
from dbt_retl.destinations.builtin.mailchimp.members import Members
from dbt_retl.destinations.builtin.mailchimp.tags import Tags
from dbt_retl.destinations.kit import Auth, Fatal, Limits, Reply, ResourceDestination, Throttled, basic, plain


class Mailchimp(ResourceDestination[MailchimpSettings, MailchimpOptions]):
    resources = {"members": Members, "tags/{name}": Tags, "events": Events}
    default_object = "members"
    # The user's 10 connections are shared with their other integrations.
    limits = Limits(rows=1000, concurrency=4, timeout=125)

    def base_url(self) -> str:
        if self.settings.base_url:
            return f"{self.address()}/3.0"
        if found := re.fullmatch(r".+-([a-z]+\d+)", plain(self.settings.api_key)):
            return f"https://{found[1]}.api.mailchimp.com/3.0"
        raise Fatal("`api_key` in retl.yml does not end in a data center, such as -us6. Copy the whole key.")

    def auth(self) -> Auth:
        return basic("dbt-retl", self.settings.api_key)

    @cached_property
    def audience(self) -> dict[str, Any]:
        """Asked before any member, as a wrong ID would make each of them look absent."""
        reply = self.http.get("lists/{}", self.settings.audience_id, accept=[404])
        if not reply.ok:
            raise Fatal(f"Mailchimp has no audience '{self.settings.audience_id}'. Check `audience_id` in retl.yml.")
        return dict(reply.json())

    def account(self) -> str:
        return str(self.audience["id"])

    def objects(self) -> list[str]:
        path, params = f"lists/{self.account()}/segments", {"type": "static", "count": 1000}
        tags = self.http.pages(path, params=params, items="segments", offset="offset", size=1000)
        return ["members", "events", *(f"tags/{tag['name']}" for tag in tags)]

    def described_warnings(self) -> Iterator[str]:
        subscribes = self.options.status_if_new == "subscribed" or "status" in self.sync.fields
        if subscribes and isinstance(self.resource, Members) and self.audience.get("double_optin"):
            yield "the audience uses double opt-in, which the status `subscribed` skips. Use `pending` to ask first."

    def judge(self, reply: Reply) -> None:
        if reply.status == 403 and reply.json() is None:
            # Under load this stands for a 429.
            raise Throttled(reply.summary())
        super().judge(reply)
