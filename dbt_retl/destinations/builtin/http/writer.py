"""Sends changes to one request, and turns the verdicts on them into outcomes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from dbt_retl.destinations.api import Reply
from dbt_retl.destinations.builtin.http.api import GONE, Api
from dbt_retl.destinations.builtin.http.endpoints import Endpoint, Endpoints
from dbt_retl.destinations.builtin.http.items import split_by_match
from dbt_retl.destinations.builtin.http.proof import Proof, doubt
from dbt_retl.destinations.builtin.http.results import MISSING, confirm_whole, says_missing, verdicts
from dbt_retl.destinations.builtin.http.templates import fill_headers, fill_path, values_of
from dbt_retl.destinations.changes import Change, Outcome, not_found, skipped, succeeded, waiting
from dbt_retl.destinations.contract import Context
from dbt_retl.destinations.kit import BatchRefused, Fatal, Invalid
from dbt_retl.destinations.kit.client import NO_ROWS_FAULT


class Writer:
    def __init__(self, api: Api, context: Context, base_url: str, endpoints: Endpoints) -> None:
        self._api = api
        self.proofs = {
            endpoint.name: Proof(context, endpoint.name, [base_url, endpoint.method, endpoint.path, endpoint.body])
            for endpoint in endpoints.all
            if endpoint.needs_record
        }
        self._bare_404s: set[int] = set()
        """The changes that got a 404 for which nothing vouched."""

    def send(self, endpoint: Endpoint, changes: Sequence[Change]) -> Iterable[Outcome]:
        """A write whose record is missing is `skipped`."""
        sent = split_by_match(changes)
        if not endpoint.batch:
            # Lazy, so that each outcome is recorded before the next change goes.
            return outcomes(changes, sent, (self._single(endpoint, part) for part in sent))
        reply = self.batch(endpoint, sent)
        if endpoint.results:
            return outcomes(changes, sent, verdicts(reply, endpoint, sent))
        confirm_whole(reply, endpoint, sent)
        return [succeeded(*changes)]

    def batch(self, endpoint: Endpoint, sent: Sequence[Change]) -> Reply:
        key = hashlib.sha256(",".join([change.change_id for change in sent]).encode()).hexdigest()
        reply = self._api.write(endpoint.method, endpoint.path, endpoint.encode(sent), endpoint.headers, key)
        return _accepted(reply, endpoint)

    def _single(self, endpoint: Endpoint, change: Change) -> Outcome:
        values = values_of(change) if endpoint.in_address else {}
        try:
            path, headers = fill_path(endpoint.path, values), fill_headers(endpoint.headers, values)
            body = endpoint.encode([change])
        except Invalid as error:
            return Outcome((), "invalid", str(error))
        reply = self._api.write(endpoint.method, path, body, headers, change.change_id)
        if reply.status in GONE and says_missing(reply, endpoint.results):
            return MISSING
        if reply.status in GONE and endpoint.needs_record:
            if not self.proofs[endpoint.name].has("reached"):
                self._bare_404s.add(change.seq)
            return MISSING
        if reply.status in GONE and endpoint.in_path:
            return Outcome((), "waiting", f"{reply.summary()}. The path names something that is not there.")
        (verdict,) = verdicts(_accepted(reply, endpoint), endpoint, [change])
        if verdict.status == "succeeded" and endpoint.needs_record:
            self.proofs[endpoint.name].note("reached")
        return verdict

    def unproven(self, change: Change, request: str) -> bool:
        return change.seq in self._bare_404s and not self.proofs[request].has("reached")

    def final_outcome(self, outcome: Outcome) -> Outcome:
        """A change's last outcome, once "no such record" has been doubted where it must be."""
        change = outcome.changes[0]
        if outcome.not_found and len(outcome.changes) == 1 and self.unproven(change, "delete"):
            return waiting(change, doubt("delete"))
        if outcome.status == "skipped" and not change.must_exist:
            return waiting(change, "The API found no such record.")
        if outcome.status == "skipped" and self.unproven(change, "update"):
            # A skipped row is looked for again in every run, but a skipped clear counts as done.
            return (waiting if change.clears else skipped)(change, doubt("update"))
        return outcome


def _accepted(reply: Reply, endpoint: Endpoint) -> Reply:
    if reply.status in NO_ROWS_FAULT:
        place = "the sync's `object`" if endpoint.name == "default" else f"options.{endpoint.name}"
        raise Fatal(f"{reply.summary()}. Check `base_url` in retl.yml and {place}.")
    if not reply.ok:
        raise BatchRefused(reply.summary())
    return reply


def outcomes(changes: Sequence[Change], sent: Sequence[Change], found: Iterable[Outcome]) -> Iterator[Outcome]:
    """`sent` has the parts of each change in turn, and `found` a verdict for each part."""
    counts, left = Counter(part.seq for part in sent), iter(found)
    return (_outcome(change, list(islice(left, counts[change.seq]))) for change in changes)


def _outcome(change: Change, found: Sequence[Outcome]) -> Outcome:
    confirmed = [verdict for verdict in found if verdict.status == "succeeded"]
    for verdict in found:
        if verdict.status == "rejected":
            return verdict._replace(changes=(change,), in_doubt=verdict.in_doubt or len(found) > 1)
        if verdict.status == "waiting" or (verdict.status == "invalid" and not confirmed):
            return verdict._replace(changes=(change,), in_doubt=bool(confirmed))
    if confirmed:
        return succeeded(change, destination_id=confirmed[0].destination_id)
    return not_found(change) if change.op == "delete" else skipped(change)
