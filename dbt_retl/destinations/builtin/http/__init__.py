"""Any HTTP API: one made for the default request, or an existing one that `options` describe."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import httpx

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.http import checks, rows
from dbt_retl.destinations.builtin.http.api import Api
from dbt_retl.destinations.builtin.http.endpoints import Endpoints
from dbt_retl.destinations.builtin.http.failures import FailureDetector
from dbt_retl.destinations.builtin.http.finder import Finder
from dbt_retl.destinations.builtin.http.options import HttpOptions
from dbt_retl.destinations.builtin.http.records import Records
from dbt_retl.destinations.builtin.http.settings import HttpSettings
from dbt_retl.destinations.builtin.http.writer import Writer
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.contract import Context, SyncInfo
from dbt_retl.destinations.kit import Fatal, Key, Limits, Outcome, Record, ResourceDestination, finding, plain


class Http(ResourceDestination[HttpSettings, HttpOptions]):
    resources = {"": Records, "{path}": Records}
    limits = Limits(rows=100, max_rows=100_000)
    composite_match = True
    resource: Records

    def __init__(self, settings: HttpSettings, options: HttpOptions, sync: SyncInfo, context: Context) -> None:
        super().__init__(settings, options, sync, context)
        self.endpoints = Endpoints(options, sync)
        self.api = Api(self.http, settings)
        self.writer = Writer(self.api, context, self.account(), self.endpoints)

    def base_url(self) -> str:
        return self.settings.base_url.get_secret_value()

    def headers(self) -> Mapping[str, str]:
        return {name: plain(value) for name, value in self.settings.headers.items()}

    def auth(self) -> httpx.Auth | None:
        if (auth := self.settings.auth) is None:
            return None
        return self.sign_in(auth.grant()) if auth.type == "oauth" else auth.fixed()

    def signer(self) -> Callable[[bytes], Mapping[str, str]] | None:
        return self.settings.signing.headers if self.settings.signing else None

    def account(self) -> str:
        return self.base_url().rstrip("/")

    def problems(self) -> Iterator[str]:
        return checks.problems(self.endpoints, self.options, self.sync)

    def warnings(self) -> Iterable[str]:
        return checks.warnings(self.endpoints)

    def limits_for(self, changes: int) -> Limits:
        find = self.options.find
        shares_requests = any(endpoint.batch for endpoint in self.endpoints.all) or (find and find.list)
        # Only batches run side by side, so single requests each get their own.
        return self.limits if shares_requests else replace(self.limits, rows=1, max_rows=1)

    @cached_property
    def key(self) -> Key | None:
        return self.resource.key(", ".join(self.sync.match)) if self.sync.match else None

    def can_look_up(self) -> bool:
        return bool(self.options.find or self.sync.lookups)

    def find(self, object: str, by: str, values: Sequence[Any], fields: Sequence[str]) -> Sequence[Sequence[Record]]:
        place, request = self.options.find_for(self.sync, object, by)
        finder = Finder(self, object, {}).using(place, request, (by,))
        return finding.find(finder, finder.key(by), values, fields)

    def read(self, changes: Sequence[Change], fields: Sequence[str]) -> Sequence[Sequence[Record]]:
        if not (self.key and self.options.find):
            raise Fatal("Records cannot be read. Add options.find, and `match`.")
        sought = [rows.to_read(self.resource, change) for change in changes]
        found = finding.look_up(self.resource, self.key, sought)
        return [next((records for _, records in found[row]), ()) for row in sought]

    def send(self, changes: Sequence[Change]) -> Iterable[Outcome]:
        if endpoint := self.endpoints.direct(changes):
            # Several times as fast as the kit's routing, as no row is decoded.
            return map(self.writer.final_outcome, self.writer.send(endpoint, changes))
        given = {change.seq: change for change in changes}
        return (
            self.writer.final_outcome(outcome._replace(changes=[given[change.seq] for change in outcome.changes]))
            for outcome in super().send(changes)
        )

    def post_event(self, path: str, event: Mapping[str, Any], event_id: str) -> None:
        """Posts one JSON object outside any sync, such as an alert. Raises unless the reply confirms it."""
        body = exact_json.dumps(event).encode()
        reply = self.api.write("POST", path, body, {}, event_id)
        if not reply.ok:
            raise Fatal(f"{reply.summary(500)}. Check the address in retl.yml, and the path.")
        if failure := FailureDetector(lambda: [body]).in_reply(reply):
            raise Fatal(
                f"The reply {failure}. Check the address and credentials in retl.yml, and the path. "
                f"{reply.summary(500)}"
            )
