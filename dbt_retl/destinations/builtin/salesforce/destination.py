"""What Salesforce declares to the engine, and the watch on the org's daily quota."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

from dbt_retl.destinations.api import TokenAuth
from dbt_retl.destinations.builtin.salesforce.login import Login
from dbt_retl.destinations.builtin.salesforce.records import GONE, MOST_RECORDS, Records
from dbt_retl.destinations.builtin.salesforce.settings import SalesforceOptions, SalesforceSettings
from dbt_retl.destinations.changes import Change
from dbt_retl.destinations.kit import Fatal, Limits, Outcome, Record, Reply, ResourceDestination, Throttled

_USAGE = re.compile(r"(?<![\w-])api-usage=(\d+)/(\d+)")


class Salesforce(ResourceDestination[SalesforceSettings, SalesforceOptions]):
    resources = {"{name}": Records}
    # The smallest orgs allow 5 long requests at once. A request may run for 10 minutes, and giving up
    # sooner would search for a record that is still being created.
    # https://developer.salesforce.com/docs/atlas.en-us.salesforce_app_limits_cheatsheet.meta/salesforce_app_limits_cheatsheet/salesforce_app_limits_platform_api.htm
    limits = Limits(rows=MOST_RECORDS, concurrency=4, timeout=610)
    needs_previous = True
    _usage = (0, 0)

    @cached_property
    def login(self) -> Login:
        login = self.context.shared("salesforce login", lambda: Login(self.settings))
        login.token.get(self.context)
        return login

    def base_url(self) -> str:
        return self.login.instance_url + self.settings.root

    def auth(self) -> TokenAuth:
        return TokenAuth(self.login.token, self.context)

    def headers(self) -> dict[str, str]:
        # Unless told not to, Salesforce runs assignment rules even on an update, and so changes owners.
        headers = {"sforce-auto-assign": "TRUE" if self.options.assignment_rules else "FALSE"}
        return headers | ({"sforce-duplicate-rule-header": "allowSave=true"} if self.options.allow_duplicates else {})

    def account(self) -> str:
        return self.login.org_id

    def problems(self) -> Iterator[str]:
        if not re.fullmatch(r"[A-Za-z]\w*", self.sync.object, re.ASCII):
            yield "Set `object` to the API name of a Salesforce object, such as Contact or Plan__c."
        if self.sync.mode == "append_only" and "Id" in self.sync.match:
            yield "append_only makes new records, which have no Id yet. Match on an external ID field."

    def objects(self) -> list[str]:
        listed = self.http.get("sobjects").json()["sobjects"]
        return [one["name"] for one in listed if one.get("createable") or one.get("updateable")]

    def duplicates(self) -> list[str] | None:
        records = cast(Records, self.resource)
        if not self.key or self.sync.mode == "append_only" or not (by := records.fields.get(self.key.name)):
            return None
        return [] if by.unique else records.repeated(by) if by.groupable else None

    def read(self, changes: Sequence[Change], fields: Sequence[str]) -> Sequence[Sequence[Record]]:
        if self.sync.match == ("Id",):
            # A row with a new ID means another record, also when it is deleted.
            changes = [change._replace(former_json=None, record_id=None) for change in changes]
        return super().read(changes, fields)

    def send(self, changes: Sequence[Change]) -> Iterator[Outcome]:
        unclear = []
        for outcome in super().send(changes):
            code, change = (outcome.error or "").partition(":")[0], outcome.changes[0]
            # The first codes stand for a missing record and for a missing parent alike. The other may mean
            # that the match value has passed from the stored ID to another record. A search tells which.
            if self.sync.mode != "append_only" and (code in GONE or (code == "DUPLICATE_VALUE" and change.record_id)):
                unclear.append(change._replace(in_doubt=True, found=None))
            else:
                yield outcome
        if unclear:
            yield from super().send(unclear)

    def check_quota(self) -> None:
        """Comes before new work. A job that has started is still followed to its end."""
        (used, allowed), reserve = self._usage, self.settings.quota_reserve
        if allowed and used * 100 >= allowed * (100 - reserve):
            raise Fatal(
                f"The Salesforce org has used {used:,} of its {allowed:,} daily API requests, and {reserve}% "
                "are kept for its other users. What was not sent stays pending: run again later, "
                "or lower quota_reserve in retl.yml."
            )

    def judge(self, reply: Reply) -> None:
        if usage := _USAGE.search(reply.headers.get("sforce-limit-info", "")):
            self._usage = (int(usage[1]), int(usage[2]))
        if reply.status == 403 and "REQUEST_LIMIT_EXCEEDED" in reply.text:
            if "Concurrent" in reply.text:
                raise Throttled(reply.summary())
            raise Fatal(
                f"The Salesforce org has no API requests left for today ({reply.summary()}). "
                "What was not sent stays pending: run again later."
            )
        if reply.status in (410, 420):
            raise Fatal(f"{reply.summary()}. Check base_url and api_version in retl.yml.")
        super().judge(reply)
