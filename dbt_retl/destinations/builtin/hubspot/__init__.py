"""HubSpot: CRM records, their associations, and list membership."""

from contextlib import suppress
from functools import cached_property
from typing import Self

from pydantic import model_validator

from dbt_retl.destinations import kit
from dbt_retl.destinations.builtin.hubspot.api import BATCH, VERSION, Json, MissingScope, definition, judge
from dbt_retl.destinations.builtin.hubspot.lists import Members
from dbt_retl.destinations.builtin.hubspot.objects import STANDARD
from dbt_retl.destinations.builtin.hubspot.records import Records
from dbt_retl.destinations.kit import Limits, Options, ResourceDestination, Secret, SecretUrl, Settings


class HubSpotSettings(Settings):
    token: kit.HeaderSecret | None = None
    """A service key, or the token of a private app."""
    client_id: str | None = None
    """For OAuth, in place of `token`: the app's client ID."""
    client_secret: Secret | None = None
    """For OAuth: the app's client secret."""
    refresh_token: Secret | None = None
    """For OAuth: the refresh token from the app's installation in the account."""
    base_url: SecretUrl | None = None
    """By default https://api.hubapi.com."""

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        grant = (self.client_id, self.client_secret, self.refresh_token)
        if any(grant) if self.token else not all(grant):
            raise ValueError("give either `token`, or all of `client_id`, `client_secret` and `refresh_token`.")
        return self


class HubSpotOptions(Options):
    read_first: bool = False
    """Read each batch, then update by record ID or create, in place of one upsert."""


class HubSpot(ResourceDestination[HubSpotSettings, HubSpotOptions]):
    resources = {"{object}/lists/{name}": Members, "{object}": Records}
    needs_previous = True
    # Just under the 100 requests in 10 seconds of the smallest subscription:
    # https://developers.hubspot.com/docs/developer-tooling/platform/usage-guidelines
    limits = Limits(rows=BATCH, rate="95/10s", timeout=60)
    url = "https://api.hubapi.com"
    judge = staticmethod(judge)

    def auth(self) -> kit.Auth:
        if self.settings.token:
            return kit.bearer(self.settings.token)
        form = {name: getattr(self.settings, name) for name in ("client_id", "client_secret", "refresh_token")}
        return self.sign_in(kit.oauth(f"{self.address()}/oauth/2026-03/token", {"grant_type": "refresh_token", **form}))

    def account(self) -> str:
        return str(definition(self.http, f"account-info/{VERSION}/details", "Check `base_url`.")["portalId"])

    def folds_case(self) -> bool:
        # Emails fold. For other unique values HubSpot does not say, and to assume that they do not
        # could have two rows overwrite one record, or one row's delete take the other's.
        return True

    def objects(self) -> list[str]:
        with suppress(MissingScope):
            return [*STANDARD, *(schema["name"] for schema in self.custom_objects)]
        return list(STANDARD)

    @cached_property
    def custom_objects(self) -> list[Json]:
        return list(definition(self.http, f"crm-object-schemas/{VERSION}/schemas")["results"])
