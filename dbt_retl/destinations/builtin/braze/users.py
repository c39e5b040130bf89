"""What attributes and events share: naming a profile, and `/users/track`. https://www.braze.com/docs/api/errors"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations import kit
from dbt_retl.destinations.kit import Key


class BrazeSettings(kit.Settings):
    base_url: kit.SecretUrl
    """The REST endpoint of your instance, such as `https://rest.iad-01.braze.com`."""
    api_key: kit.HeaderSecret
    """A REST API key of the workspace."""


class BrazeOptions(kit.Options):
    alias_label: str | None = None
    """The label of the aliases, where the sync matches on `user_alias`."""
    delete_profiles: bool = False
    """Allows the modes that delete. Braze deletes the whole profile, for good."""


def accepted(reply: kit.Reply) -> Any:
    """The body of a reply in which Braze took the request."""
    if not reply.ok or (body := reply.json())["message"] not in ("success", "queued"):
        raise kit.BatchRefused(reply.summary())
    return body


class Users(kit.Resource[BrazeSettings, BrazeOptions]):
    keys = (Key("external_id"), Key("user_alias", recommended=False), Key("email", unique=False, recommended=False))
    reserved: tuple[str, ...] = ()

    def problems(self) -> Iterator[str]:
        if (self.sync.match == ("user_alias",)) != bool(self.options.alias_label):
            yield "a match on user_alias and `options.alias_label` go together. Set both or neither."
        for name in self.sync.fields:
            if name not in self.sync.match and (name in self.reserved or name.startswith("$") or len(name) > 255):
                yield f"Braze does not take '{name}' as the name of a field. Rename or exclude it."

    @cached_property
    def by(self) -> str:
        return self.sync.match[0]

    def named(self, value: str) -> Any:
        return {"alias_name": value, "alias_label": self.options.alias_label} if self.by == "user_alias" else value

    def track(self, array: str, body: dict[str, Any]) -> tuple[kit.Reply, dict[int, str], bool]:
        """Gives the errors in `array` by their place, and whether any has no place. A 400 can list them too."""
        reply = self.http.post("users/track", json=body, accept=[400])
        errors = (reply.json() or {}).get("errors") or []
        placed: dict[int, str] = {}
        has_unplaced = False
        for error in errors if isinstance(errors, list) else [errors]:
            if not isinstance(error, dict) or (index := error.get("index", -1)) not in range(len(body[array])):
                has_unplaced = True
            elif error.get("input_array", array) == array:
                cause = exact_json.as_text(error.get("type", error))
                placed[index] = f"{placed[index]}; {cause}" if index in placed else cause
        return reply, placed, has_unplaced
