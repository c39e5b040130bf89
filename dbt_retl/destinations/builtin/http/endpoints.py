"""A sync's requests with their defaults filled in, and which of them a change goes to."""

from collections.abc import Sequence

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.http.items import envelope
from dbt_retl.destinations.builtin.http.options import HttpOptions, Request
from dbt_retl.destinations.builtin.http.templates import FORM, RowJson, form, placeholders, render
from dbt_retl.destinations.changes import Change, Fatal
from dbt_retl.destinations.contract import SyncInfo


class Endpoint:
    def __init__(self, name: str, request: Request, sync: SyncInfo) -> None:
        self.name = name
        self.batch = request.batch is not False
        self.results = request.results
        self.job = request.job
        self.path = sync.object if request.path is None else request.path
        removes = name == "clear" or (name == "delete" and not self.batch)
        self.method = (request.method or ("delete" if removes else "post")).upper()
        self.body = request.body
        if self.body is None and name != "clear" and (self.batch or self.method != "DELETE"):
            self.body = "{@match}" if name == "delete" else "{@fields}"
        self._form = request.format == "form" and self.body is not None
        self.headers = (FORM if self._form else {}) | request.headers
        self.in_path = placeholders(self.path)
        self.in_address = self.in_path | placeholders(self.headers)
        self.in_body = placeholders(self.body)
        self.by_id = "@id" in self.in_address | self.in_body
        # Only in an update: a PUT to the old address would make the record anew when a rename is repeated.
        addresses_old_record = name == "update" and (self.by_id or set(sync.match) <= self.in_path)
        names_old_value = addresses_old_record or bool(self.in_body & {"@match", "@change"})
        names_new_value = bool(self.in_body & {"@fields", "@change"}) or set(sync.match) <= self.in_body
        self.renames = names_old_value and names_new_value
        self.needs_record = not self.batch and name in ("update", "delete")
        """It goes to one record, so a 404 may mean that there is none."""
        self.results_at = "options.results" if name == "default" else f"options.{name}.results"
        self._wrapper = request.batch if isinstance(request.batch, dict) else "{@rows}"

    def encode(self, changes: Sequence[Change]) -> bytes | None:
        """Raises `Invalid`."""
        if self.body is None:
            return None
        if self.batch and self._wrapper == "{@rows}" and not self._form and self.name != "clear":
            return self._array(changes)
        return (form(self.json(changes, rows_as_text=True)) if self._form else self.json(changes)).encode()

    def json(self, changes: Sequence[Change], rows_as_text: bool = False) -> str:
        if self.name == "clear":
            return render(self.body, lambda _: None) or "null"
        if not self.batch:
            return self._rows(changes)[0].decode()
        rows = self._array(changes).decode()
        return render(self._wrapper, lambda _: exact_json.dumps(rows) if rows_as_text else rows) or "null"

    def _array(self, changes: Sequence[Change]) -> bytes:
        return b"[%b]" % b",".join(self._rows(changes))

    def _rows(self, changes: Sequence[Change]) -> list[bytes]:
        if self.body == "{@change}":
            return list(map(envelope, changes))
        if self.body == "{@fields}":
            return [change.fields_utf8 for change in changes]
        return [(render(self.body, RowJson(change)) or "null").encode() for change in changes]


class Endpoints:
    def __init__(self, options: HttpOptions, sync: SyncInfo) -> None:
        names = ("upsert", "update", "create", "delete", "clear")
        given = {name: Endpoint(name, request, sync) for name in names if (request := getattr(options, name))}
        self.upsert, self.update, self.create, self.delete, self.clear = map(given.get, names)
        self.custom = bool(self.upsert or self.update or self.create)
        self.writes = sync.clears or sync.mode not in ("delete_only", "archive")
        if not self.custom and (self.writes or not self.delete):
            default = Request(body="{@change}", batch=True, results=options.results)
            self.upsert = given["default"] = Endpoint("default", default, sync)
            self.delete = self.delete or self.upsert
        self.all = list(given.values())
        self.jobs = {name: endpoint for name, endpoint in given.items() if endpoint.job}
        self.appends = sync.mode in ("append_only", "full_refresh")
        self.by_role = {
            "upsert": self.upsert,
            "update": self.update,
            "create": self.create,
            "delete": self.delete,
            "append": self.create or self.upsert,
            "refresh": self.create or self.upsert,
        }
        """By the name of the kit's endpoint."""
        self.routes_itself = self.upsert if self.upsert and self.upsert.renames and not self.update else None
        """The request, such as the default one, that tells the API all it needs to find the record."""
        self._finds = options.find is not None

    def tells_missing(self, endpoint: Endpoint) -> bool:
        """Whether a row that has no record comes to light, by the reply or by `find`."""
        looked_up = self._finds and endpoint is not self.routes_itself
        return looked_up or endpoint.needs_record or bool(endpoint.results and endpoint.results.missing)

    def direct(self, changes: Sequence[Change]) -> Endpoint | None:
        """The one request that settles all these changes, if there is nothing to find, try in turn or wait for."""
        first, endpoint = changes[0], self.for_change(changes[0])
        if endpoint.job:
            return None
        if endpoint is self.routes_itself:
            return endpoint
        may_create_after = endpoint is self.update and not first.must_exist
        has_renames = any(change.former_json for change in changes)
        is_mixed = len({change.must_exist for change in changes}) > 1
        return None if self._finds or may_create_after or has_renames or is_mixed else endpoint

    def for_change(self, change: Change) -> Endpoint:
        """The request that it goes to first."""
        update = self.update
        if change.op == "delete":
            endpoint = self.delete
        elif self.appends:
            endpoint = self.by_role["append"]
        elif update and (change.must_exist or (change.former_json and self.tells_missing(update))):
            endpoint = update
        else:
            endpoint = self.upsert or update
        if endpoint is None:
            raise Fatal(f"No request in `options` fits the operation '{change.op}'. Run `dbt-retl check`.")
        return endpoint
