"""Writing an object's records, through sObject Collections or Bulk API 2.0."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from dbt_retl.destinations.builtin.salesforce import bulk_csv
from dbt_retl.destinations.builtin.salesforce.soql import Readable
from dbt_retl.destinations.kit import BatchRefused, Fatal, Invalid, Job, JobExpired, Limits, Outcome, Row, by_position
from dbt_retl.destinations.kit.limits import limit
from dbt_retl.exact_json import as_text

# https://developer.salesforce.com/docs/atlas.en-us.api_rest.meta/api_rest/resources_composite_sobjects_collections.htm
MOST_RECORDS = 200
# Salesforce takes 100 MB a job. Far less keeps memory low, and the results under the limit for a reply.
# It runs the parts of a job in parallel itself, so more jobs at once would only contend for locks.
# https://developer.salesforce.com/docs/atlas.en-us.salesforce_app_limits_cheatsheet.meta/salesforce_app_limits_cheatsheet/salesforce_app_limits_platform_bulkapi.htm
_BULK_LIMITS = Limits(rows=50_000, bytes=16_000_000, concurrency=1)
# Where release 0.1.0 noted a job that may still be running.
_OLD_NOTE = "salesforce_bulk_job"

# https://developer.salesforce.com/docs/atlas.en-us.api.meta/api/sforce_api_calls_concepts_core_data_objects.htm
GONE = ("ENTITY_IS_DELETED", "INVALID_CROSS_REFERENCE_KEY")
_BUSY = ("UNABLE_TO_LOCK_ROW", "TOO_MANY_APEX_REQUESTS", "ALL_OR_NONE_OPERATION_ROLLED_BACK")
_LATER = (*GONE, "ENTITY_IS_LOCKED", "RECORD_IN_USE_BY_WORKFLOW")
_AUTOMATION = ("CANNOT_INSERT_UPDATE_ACTIVATE_ENTITY", "CANNOT_EXECUTE_FLOW_TRIGGER")
_LIMITS = ("LimitException", "Limit Exceeded", "time limit")


class Records(Readable):
    _bulk_refused = False
    _started: str | None = None
    """The job that is being followed from its start. Any other was cut off."""

    @cached_property
    def _by(self) -> str:
        """The field that tells records apart. Appended ones have none, unless Salesforce keeps it unique."""
        key = self.destination.key
        return key.name if key and (key.unique or self.sync.mode != "append_only") else ""

    @cached_property
    def _upserts(self) -> bool:
        # An upsert sends the same fields to new and old records, so each must suit both.
        mapped = [self.values_for(name) for name in self.sync.fields]
        return self.fields[self._by].upsertable and all(field.createable and field.updateable for field in mapped)

    @cached_property
    def _opt_outs(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.opt_out]

    @cached_property
    def also_read(self) -> list[str]:  # type: ignore[override]
        mapped = self.sync.fields if self.object == self.sync.object else ()
        return [name for name in mapped if not self.values_for(name).updateable]

    def _worth_a_job(self, rows: int) -> bool:
        # These options are request headers, which jobs are not known to heed.
        needs_headers = self.options.assignment_rules or self.options.allow_duplicates
        # A job's results have no order, and only a key tells them apart or shows what a crash left behind.
        if rows <= self.options.bulk_above or needs_headers or self._bulk_refused:
            return False
        return self.sync.mode != "append_only" or bool(self._by)

    def limits_for(self, changes: int) -> Limits:
        batch = min(changes, self.options.batch_size or changes)
        return _BULK_LIMITS if self._worth_a_job(batch) else self.destination.limits

    def begin(self) -> None:
        # Batches in parallel would each ask for the same schema.
        for object, _ in self.sync.lookups.values():
            self.destination.resource_for(object).describe()
        memo = self.context.memo
        if memo:
            # A job was cut off. The values tell which of the rows in doubt it saved.
            self.also_read = list(self.sync.fields)
        if job := memo.get(_OLD_NOTE):
            with suppress(JobExpired):
                self.wait_for(Job(job))
            del memo[_OLD_NOTE]

    def prepare(self, row: Row) -> None:
        for name in self._opt_outs:
            row.drop_if_repeated(name, False)
        if self._by:
            try:
                row.key = row.fields[self._by] = self.fields[self._by].as_key(row.key)
            except Invalid as error:
                raise Invalid(f"{self._by}: {error}") from None
        # A delete goes by the ID alone, so another object's ID would delete that object's record.
        if self._by == "Id" and not self._is_own_id(row.key):
            raise Invalid(f"Id: '{row.key}' is not the ID of a {self.object}. Correct it in the model.")
        row.former = () if self._by == "Id" else row.former

    def _is_own_id(self, id: str | None) -> bool:
        return id is not None and id.startswith(self.described.get("keyPrefix") or "")

    def can_upsert(self, row: Row) -> bool:
        # A stored ID spares a search, and still leads to a record whose match value someone has edited.
        return self._upserts and not (row.change.in_doubt or self._is_own_id(row.change.record_id))

    def needs_lookup(self, row: Row) -> bool:
        change = row.change
        if change.in_doubt or change.found is not None or self.converts:
            return True
        if self._by == "Id":
            return any(name != "Id" and not self.fields[name].updateable for name in row.fields)
        return not self._upserts or change.op == "delete" or change.must_exist or bool(row.former)

    def review(self, row: Row) -> Outcome | None:
        if row.record and row.change.in_doubt and row.change.op != "delete" and not row.change.former_json:
            held = row.record.fields
            if all(name in held and self.same_value(name, value, held[name]) for name, value in row.fields.items()):
                return row.succeeded()
        return None

    def upsert(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        return self._write("upsert", rows)

    def create(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        return self._write("insert", rows)

    def update(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        return self._write("update", rows)

    def delete(self, rows: list[Row]) -> Iterator[Outcome | Job]:
        if not self.described.get("deletable", True):
            raise Fatal(
                f"The Salesforce user may not delete {self.object} records. "
                "Grant that, or use a mode that does not delete."
            )
        return self._write("delete", rows)

    append = create

    def _write(self, operation: str, rows: list[Row]) -> Iterator[Outcome | Job]:
        targets = self._targets(operation, rows)
        counts, may_repeat = Counter(targets), operation == "delete" or self.sync.mode == "append_only"
        many, rest = list[Row](), list[Row]()
        for row, target in zip(rows, targets, strict=True):
            if counts[target] > 1 and not may_repeat:
                yield row.invalid(f"To Salesforce, another row also has {self._by} = {as_text(row.key)}. Keep one.")
            elif refusal := self._fill(operation, row):
                yield refusal
            else:
                (many if counts[target] == 1 and bulk_csv.fits(row.item, row.key) else rest).append(row)
        if not self._worth_a_job(len(many)):
            many, rest = [], many + rest
        yield from self._save(rest, operation)
        if many:
            yield from self._start(operation, many)

    def _column(self, operation: str) -> str:
        """The one by which a job's results name their rows."""
        keyless = operation == "delete" or (operation == "update" and not self.fields[self._by].updateable)
        return "Id" if keyless else self._by

    def _targets(self, operation: str, rows: list[Row]) -> list[str | None]:
        """What each row has in that column."""
        if self._by and self._column(operation) == self._by:
            identity = self.fields[self._by].identity
            return [identity(row.key) for row in rows]
        return [row.id for row in rows]

    def _fill(self, operation: str, row: Row) -> Outcome | None:
        """Puts the record to send in `row.item`, or says why there is none."""
        held = row.record.fields if row.record else {}
        if self.converts and held.get("IsConverted"):
            if row.change.must_exist or (operation == "delete" and self.sync.mode != "archive"):
                return row.missing()
            return row.rejected(f"The Lead {row.id} is converted, so it is left alone. Sync its Contact instead.")
        if operation == "upsert":
            row.item = row.fields
            return None
        id = row.id or (row.key if self._by == "Id" else row.change.record_id)
        row.item = {"Id": id} if operation in ("update", "delete") else {}
        for name, value in row.fields.items() if operation != "delete" else ():
            if self.fields[name].updateable if operation == "update" else self.fields[name].createable:
                row.item[name] = value
            elif operation != "update" and value is not None:
                return row.rejected(
                    f"No {self.object} matches, and a new one cannot be given {name}. "
                    "Make the record in Salesforce, or use mode update_only."
                )
            elif operation == "update" and name != "Id" and not self.same_value(name, value, held.get(name)):
                return row.rejected(
                    f"{name} differs in {id}, and Salesforce does not let it change. "
                    "Give the field `set_if_empty: true`, or correct the model."
                )
        return None

    @limit(rows=MOST_RECORDS)
    def _save(self, rows: list[Row], operation: str) -> Iterator[Outcome]:
        self.destination.check_quota()
        if operation == "delete":
            ids = ",".join(row.item["Id"] for row in rows)
            reply = self.http.delete("composite/sobjects", params={"allOrNone": "false", "ids": ids})
        else:
            records = [{"attributes": {"type": self.object}, **row.item} for row in rows]
            path = "composite/sobjects" + (f"/{self.object}/{self._by}" if operation == "upsert" else "")
            method = "POST" if operation == "insert" else "PATCH"
            reply = self.http.request(method, path, json={"allOrNone": False, "records": records})
        return _outcomes(
            (row, answer.get("id") or row.item.get("Id"), None if answer["success"] is True else _error(answer))
            for row, answer in by_position(rows, reply.json())
        )

    def _start(self, operation: str, rows: list[Row]) -> Iterator[Outcome | Job]:
        self.destination.check_quota()
        spec = {"object": self.object, "operation": operation, "contentType": "CSV", "lineEnding": "LF"}
        spec |= {"externalIdFieldName": self._by} if operation == "upsert" else {}
        reply = self.http.post("jobs/ingest", json=spec, accept=[400, 404])
        if not reply.ok:
            # The org or the object has no Bulk API.
            self._bulk_refused = True
            yield from self._save(rows, operation)
            return
        yield (job := Job(reply.json()["id"], pause=max(1, len(rows) / 1000)))
        # Parts of a job run in parallel, and those that share a parent record contend for its lock.
        parents = [name for name in rows[0].item if self.fields[name].type == "reference" and name != "OwnerId"]
        records = [row.item for row in rows]
        if parents:
            records.sort(key=lambda record: [record.get(name) or "" for name in parents])
        csv = {"content-type": "text/csv"}
        self.http.put("jobs/ingest/{}/batches", job.id, content=bulk_csv.dump(records), headers=csv)
        self.http.patch("jobs/ingest/{}", job.id, json={"state": "UploadComplete"})
        self._started = job.id

    def poll(self, job: Job) -> Any:
        reply = self.http.get("jobs/ingest/{}", job.id, accept=[400, 404])
        # Salesforce forgets a job after a week, and another org never knew it.
        if not reply.ok:
            raise JobExpired
        # An open job has written nothing. One that runs is waited for, as an abort undoes nothing.
        if (info := reply.json())["state"] == "Open":
            self.http.patch("jobs/ingest/{}", job.id, json={"state": "Aborted"}, accept=[400])
        return info if info["state"] in ("JobComplete", "Failed", "Aborted") else None

    def results(self, job: Job, status: Any, rows: list[Row]) -> Iterator[Outcome]:
        cut_off, self._started = job.id != self._started, None
        column = self.fields[self._column(status["operation"])]
        left = dict(zip(self._targets(status["operation"], rows), rows, strict=True))

        def named_in(file: str) -> Iterator[tuple[Row, dict[str, str]]]:
            # A job that failed before its first row may have no files. Its rows then stay in doubt.
            if left and (reply := self.http.get("jobs/ingest/{}/{}/", job.id, file, accept=[400, 404])).ok:
                for line in bulk_csv.load(reply.body):
                    if row := left.pop(column.identity(line.get(column.name)), None):
                        yield row, line

        tried: list[tuple[Row, str | None, str | None]]
        tried = [(row, line["sf__Id"], None) for row, line in named_in("successfulResults")]
        if cut_off:
            # The rest are sent again.
            yield from _outcomes(tried)
            return
        for row, line in named_in("failedResults"):
            code, _, message = line["sf__Error"].removesuffix("--").partition(":")
            tried.append((row, None, f"{code}: {message.rstrip(': ')}"))
        ending = f"Bulk job {job.id} ended as {status['state']} ({status.get('errorMessage') or 'no reason given'})"
        yield from (row.waiting(f"{ending} before it tried this row.") for row, _ in named_in("unprocessedrecords"))
        yield from (row.waiting(f"{ending} with no result for this row.", in_doubt=True) for row in left.values())
        yield from _outcomes(tried, of_job=True)
        if status["state"] == "Aborted" or (status["state"] == "Failed" and not tried):
            raise Fatal(
                f"{ending}. See Setup, Bulk Data Load Jobs in Salesforce and run again, "
                "or raise `options.bulk_above` to do without jobs."
            )


def _outcomes(results: Iterable[tuple[Row, str | None, str | None]], of_job: bool = False) -> Iterator[Outcome]:
    """Each result has the record's ID, or an error in the form `CODE: message`."""
    failure: Fatal | BatchRefused | None = None
    for row, id, error in results:
        if error is None:
            yield row.succeeded(id)
        elif (code := error.partition(":")[0]) == "STORAGE_LIMIT_EXCEEDED":
            failure = Fatal(f"The Salesforce org is full ({error}). Free some storage, then run again.")
            yield row.again(error)
        elif code in _AUTOMATION and any(sign in error for sign in _LIMITS):
            # Limits on triggers and flows are for a whole request, so fewer records may pass.
            failure = failure or BatchRefused(error)
            if of_job:
                yield row.again(error)
        elif code in _BUSY or (code in _AUTOMATION and "UNABLE_TO_LOCK_ROW" in error):
            yield row.again(error)
        else:
            yield row.waiting(error) if code in _LATER else row.rejected(error)
    if failure:
        raise failure


def _error(answer: dict[str, Any]) -> str:
    errors = [
        f"{one['statusCode']}: {one['message']}" + (f" ({', '.join(one['fields'])})" if one.get("fields") else "")
        for one in answer["errors"]
    ]
    return "; ".join(errors) or "Salesforce gave no reason."
