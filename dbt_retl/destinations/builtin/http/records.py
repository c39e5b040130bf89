"""The requests of `options` as the endpoints of a resource, so that the kit routes each change."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.http import jobs
from dbt_retl.destinations.builtin.http.endpoints import Endpoint, Endpoints
from dbt_retl.destinations.builtin.http.finder import Finder
from dbt_retl.destinations.builtin.http.items import derived_id, split_by_match
from dbt_retl.destinations.builtin.http.proof import Proof, doubt
from dbt_retl.destinations.builtin.http.results import verdicts
from dbt_retl.destinations.builtin.http.rows import match_of, to_send
from dbt_retl.destinations.builtin.http.writer import Writer, outcomes
from dbt_retl.destinations.changes import Change, succeeded
from dbt_retl.destinations.kit import Fatal, Job, Key, Limit, Outcome, Record, Reply, Row, Written, finding
from dbt_retl.destinations.kit.limits import set_positions

_SEARCH_LAG = (0, 1, 4)
"""The seconds to wait before each look for a record that has just been created."""


class Records(Finder):
    def __init__(self, destination: Any, object: str, params: Mapping[str, str]) -> None:
        super().__init__(destination, object, params)
        self.endpoints: Endpoints = destination.endpoints
        self._writer: Writer = destination.writer
        if find := self.options.find:
            self.using("options.find", find, self.sync.match)
            self.write_only = find.write_only
            self._find_proof = Proof(
                self.context, "find", [destination.account(), object, find.model_dump(exclude_defaults=True)]
            )

    def endpoint_limit(self, name: str) -> Limit:
        endpoint = self.endpoints.by_role[name]
        # One row a call, so that each outcome is recorded before the next row goes.
        return Limit(rows=1 if endpoint and not endpoint.batch else None)

    def decode(self, change: Change) -> Row:
        return to_send(self, change)

    def has(self, method: str) -> bool:
        others = {"find": self.options.find, "get": self.options.get, "poll": self.endpoints.jobs}
        return bool(self.endpoints.by_role.get(method) or others.get(method))

    def key(self, name: str) -> Key:
        # An upsert finds the record by itself, so there the API keeps the match values apart.
        return Key(name, self.settings.folds_case, unique=self.has("upsert") and self.sync.mode != "append_only")

    def needs_lookup(self, row: Row) -> bool:
        return self.endpoints.for_change(row.change) is not self.endpoints.routes_itself and super().needs_lookup(row)

    def review(self, row: Row) -> None:
        # A record with the stored ID may have come from `get`, which proves nothing of `find`.
        if row.record and self.has("create") and not (self.has("get") and str(row.id) == row.change.record_id):
            self._find_proof.note("reached")

    def get(self, ids: list[str], fields: Sequence[str]) -> Iterator[Record]:
        assert self.options.get
        return Finder(self.destination, self.object, {}).using("options.get", self.options.get, ["@id"]).by_id(ids)

    def begin(self) -> None:
        if self.sync.mode != "full_refresh" or not (clear := self.endpoints.clear):
            return
        key = self.sync.run_id or uuid.uuid4().hex
        reply = self.destination.api.write(clear.method, clear.path, clear.encode(()), clear.headers, key)
        if reply.ok and clear.job:
            reply = self.wait_for(jobs.started(reply, clear))
        if not reply.ok or any(verdict.status != "succeeded" for verdict in verdicts(reply, clear, ())):
            raise Fatal(f"The dataset was not cleared: {reply.summary()}. Check options.clear.")

    def upsert(self, rows: list[Row]) -> Written:
        return self._create("upsert", rows)

    def create(self, rows: list[Row]) -> Written:
        return self._create("create", rows)

    def update(self, rows: list[Row]) -> Written:
        return self._send("update", rows)

    def delete(self, rows: list[Row]) -> Written:
        return self._send("delete", rows)

    def append(self, rows: list[Row]) -> Written:
        return self._send("append", rows)

    refresh = append

    def poll(self, job: Job) -> Reply | None:
        return jobs.poll(self.destination.api, self.endpoints, job)

    def results(self, job: Job, status: Reply, rows: list[Row]) -> Iterator[Outcome]:
        endpoint = jobs.endpoint_of(self.endpoints, job)
        changes = [self._addressed(endpoint, row) for row in rows]
        try:
            if endpoint.results and endpoint.results.key:
                sent = split_by_match(changes)
                found = verdicts(status, endpoint, sent)
            else:
                sent, in_order = changes, verdicts(status, endpoint, changes, rows[0].request_rows)
                found = [in_order[row.position] for row in rows]
        except Fatal:
            # Its status is final, so the next run must send the rows again, and not ask once more.
            self.destination.jobs.forget(job)
            raise
        return _with_ids(rows, outcomes(changes, sent, found))

    def _send(self, role: str, rows: list[Row]) -> Iterator[Outcome | Job]:
        endpoint = self.endpoints.by_role[role]
        assert endpoint
        changes = [self._addressed(endpoint, row) for row in rows]
        if endpoint.job:
            return iter([jobs.started(self._writer.batch(endpoint, split_by_match(changes)), endpoint)])
        return _with_ids(rows, self._writer.send(endpoint, changes))

    def _addressed(self, endpoint: Endpoint, row: Row) -> Change:
        """The change with the match value under which the API may know its record, and with that record."""
        change, names = row.change, self.sync.match
        if endpoint.name not in ("update", "delete") or change.former_json:
            return change
        value = row.key if row.old_key is None else row.old_key
        match = {n: row.record.fields.get(n) for n in names} if row.record else match_of(names, value)
        match_json, change_id = exact_json.dumps(match), change.change_id
        # A change that may take several requests needs an idempotency key for each.
        if match != change.match() or (change.op != "delete" and not change.must_exist):
            change_id = derived_id(change_id, match_json)
        return change._replace(match_json=match_json, change_id=change_id, found=[row.record] if row.record else None)

    def _create(self, role: str, rows: list[Row]) -> Iterator[Outcome | Job]:
        """A record is created only once the request that found none is known to work."""
        new = []
        for row in rows:
            if self._writer.unproven(row.change, "update"):
                outcome = self._try_out(self._writer.proofs["update"], role, row)
            elif role == "create" and self.has("find"):
                outcome = self._try_out(self._find_proof, role, row)
            else:
                outcome = None
            if outcome:
                yield outcome
            else:
                new.append(row)
        if new:
            set_positions(new)
            yield from self._send(role, new)

    def _try_out(self, proof: Proof, role: str, row: Row) -> Outcome | None:
        """Creates one record and seeks it, as an empty API has no other on which to prove the request.

        Returns None if the request is proven.
        """
        with proof.lock:
            if proof.has("reached"):
                return None
            # A row that was found or delivered before has a record, so creating it would likely make a second.
            has_record = proof.name == "update" and (row.change.op != "insert" or self.has("find"))
            if has_record or proof.has("missed"):
                return row.waiting(doubt(proof.name))
            (created,) = self._send(role, [row])
            if isinstance(created, Job):
                set_positions([row])
                (created,) = self.results(created, self.wait_for(created), [row])
            if created.status != "succeeded":
                return created
            reaches = self._finds if proof.name == "find" else self._updates
            if reaches(row):
                proof.note("reached")
                return created
            proof.note("missed")
            # It stays pending, so that the next run tries the request again on a record that is there.
            return row.waiting(f"The record was created, and then not found. {doubt(proof.name)}", in_doubt=True)

    def _finds(self, row: Row) -> bool:
        for seconds in _SEARCH_LAG:
            self.context.sleep(seconds)
            if finding.find(self, self.destination.key, [row.key], ())[0]:
                return True
        return False

    def _updates(self, row: Row) -> bool:
        assert self.endpoints.update
        again = row.change._replace(change_id=derived_id(row.change_id, "proof"))
        (outcome,) = self._writer.send(self.endpoints.update, [again])
        return outcome.status == "succeeded"


def _with_ids(rows: list[Row], settled: Iterable[Outcome]) -> Iterator[Outcome]:
    """Where the reply gives no ID, that of the record which was found."""
    found = {row.change.seq: row for row in rows if row.record}
    for outcome in settled:
        if not found or outcome.status != "succeeded" or outcome.not_found or outcome.destination_id:
            yield outcome
        else:
            yield from (found[c.seq].succeeded() if c.seq in found else succeeded(c) for c in outcome.changes)
