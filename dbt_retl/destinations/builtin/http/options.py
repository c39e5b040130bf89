"""What a sync's `options` say of the requests to make."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.http.settings import HeaderName
from dbt_retl.destinations.builtin.http.templates import placeholders
from dbt_retl.destinations.changes import Fatal
from dbt_retl.destinations.contract import Options, SyncInfo
from dbt_retl.destinations.kit import Keyword
from dbt_retl.destinations.kit.headers import check_header
from dbt_retl.validation import Strict, listed

Method = Keyword[Literal["post", "put", "patch", "delete"]]
Format = Keyword[Literal["json", "form"]]


def _relative(path: str) -> str:
    if path.lower().startswith(("http://", "https://")):
        raise ValueError("`path` is added to `base_url`. Put the host in retl.yml.")
    return path


def _sendable(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if name.lower() in ("authorization", "host", "content-length"):
            raise ValueError(f"a request cannot set {name}. Credentials and the address belong in retl.yml.")
        check_header(value, f"the header {name}")
    return {name.lower(): value.strip() for name, value in headers.items()}


Path = Annotated[str, AfterValidator(_relative)]
Headers = Annotated[dict[HeaderName, str], AfterValidator(_sendable)]


def _as_mapping(key: object) -> object:
    return {key: key} if isinstance(key, str) else key


class Results(Strict):
    """How to read a reply. Paths have dots between keys or list positions: `errors.0.message`."""

    path: str = ""
    """Where the list of results is, or the one result of a single request. By default the whole reply."""
    key: Annotated[dict[str, str], BeforeValidator(_as_mapping, json_schema_input_type=str | dict[str, str])] = Field(
        default_factory=dict
    )
    """Match fields or `change_id`, each with its path in a result. Without it, results go by position."""
    success: dict[str, Any] = Field(default_factory=dict)
    """Paths in a result, each with the value or values that confirm the row. `@status` is the HTTP status."""
    missing: dict[str, Any] = Field(default_factory=dict)
    """Likewise for a result, or the body of a 404, that says there is no such record."""
    error: str | None = None
    """The path of an error. A result that has one rejects its row."""
    id: str | None = None
    """The path of the record's ID."""
    per_row: bool = True
    """`false` where the reply to a batch has one result for all its rows."""

    @model_validator(mode="after")
    def _tells_something(self) -> Self:
        if not (self.success or self.error or self.id or self.key or self.missing):
            raise ValueError("nothing here tells a good result from a bad one. Add `success`, `error` or `id`.")
        if not self.per_row and (self.key or self.id or self.missing):
            raise ValueError("with `per_row: false` no result is about one row. Remove `key`, `id` and `missing`.")
        return self


class Polling(Strict):
    """How to follow a job."""

    id: str
    """The path of the job's ID in the reply that starts it."""
    path: Path
    """Where a GET gives the job's status. It takes `{@job}`."""
    done: dict[str, Any] = Field(min_length=1)
    """Paths in the status, each with the value or values that say the job has ended, well or badly."""
    missing: dict[str, Any] = Field(default_factory=dict)
    """Likewise for a job that the API has forgotten. Its rows are sent again."""
    results_at: Path | None = None
    """Where a GET gives the results, if the last status does not hold them. It takes `{@job}`."""
    headers: Headers = Field(default_factory=dict)
    """Sent with both of these requests."""

    @model_validator(mode="after")
    def _names_the_job(self) -> Self:
        if any(placeholders(path) != {"@job"} for path in (self.path, self.results_at or self.path)):
            raise ValueError("`path` and `results_at` must hold {@job}, and no other placeholder.")
        return self


class Request(Strict):
    """One kind of request. `PATCH contacts/{id}` is short for its method and path."""

    method: Method | None = None
    """By default POST, but DELETE for `clear` and for a single `delete`."""
    path: Path | None = None
    """Added to `base_url`; by default the sync's `object`. In a single request it takes `{field}`."""
    body: Any = None
    """The JSON for one row. It takes `{field}`, and `{@fields}`, `{@match}` and the like."""
    format: Format = "json"
    """`form` sends the body URL-encoded."""
    headers: Headers = Field(default_factory=dict)
    """For this request alone. In a single request their values take `{field}`. Secrets belong in retl.yml."""
    batch: bool | dict[str, Any] = False
    """`true` sends rows as a JSON array. A mapping is the whole body, with `{@rows}` for that array."""
    results: Results | None = None
    """Where the reply says what became of each row. Without it, a 2xx that reports no failure confirms all."""
    job: Polling | None = None
    """For an API that only queues the rows. `results` then reads what the job ends with."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        method, _, path = value.strip().partition(" ")
        return {"method": method, "path": path.strip() or None}

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        if isinstance(self.batch, dict) and (
            placeholders(self.batch) != {"@rows"} or '"{@rows}"' not in exact_json.dumps(self.batch)
        ):
            raise ValueError('`batch` must hold "{@rows}" as a whole value, and no other placeholder.')
        if self.format == "form" and self.batch is True:
            raise ValueError('a form needs a name for its rows. Write `batch: {data: "{@rows}"}`.')
        if self.job and not self.results:
            raise ValueError("a `job` that has ended may have failed. Add `results` to tell.")
        return self


class Listing(Strict):
    """Where a reply has its records."""

    path: str = ""
    """Where the list of records is, or the one record. By default the whole reply."""
    id: str = "id"
    """The path of a record's ID."""
    fields: str | dict[str, str] = ""
    """The path of a record's fields, or the path of each field that is not at its top under its own name."""
    missing: dict[str, Any] = Field(default_factory=dict)
    """Paths in the reply, each with the value or values that say there is no record. `@status` is the HTTP status."""
    next: str | None = None
    """The path of the next page's URL or, with `cursor`, of its token."""
    cursor: str | None = None
    """The parameter that takes that token."""


class Find(Strict):
    """A request that reads records. `people?email={email}` is short for its path."""

    method: Keyword[Literal["get", "post"]] = "get"
    """POST is for a search that takes a body."""
    path: Path = ""
    """Added to `base_url`. One that starts with `?` is added to the object."""
    body: Any = None
    """The JSON of a search. It takes the same placeholders as `path`."""
    format: Format = "json"
    """`form` sends the body URL-encoded."""
    headers: Headers = Field(default_factory=dict)
    """For this request alone."""
    list: Keyword[Literal["comma", "json", "repeat"]] | None = None
    """Asks for a whole batch at once, and says how the path takes the values. A body gets an array."""
    results: Listing = Field(default_factory=Listing)
    """Where the reply has its records."""
    write_only: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """The sync's fields that a record does not show."""

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        if self.body is not None and (self.method == "get" or not isinstance(self.body, dict)):
            raise ValueError("a `body` must be a mapping, and needs `method: POST`.")
        if self.list == "repeat" and placeholders(self.path.partition("?")[0]):
            raise ValueError("`list: repeat` repeats a parameter. Put the placeholder in the query.")
        if self.results.next and self.results.missing:
            raise ValueError("pages say that there is no record by being empty. Remove `results.missing`.")
        return self


def _as_find(value: object) -> object:
    return {"path": value.strip().removeprefix("GET ").strip()} if isinstance(value, str) else value


FindOrPath = Annotated[Find, BeforeValidator(_as_find, json_schema_input_type=str | Find)]


class HttpOptions(Options):
    upsert: Request | None = None
    """Creates the record or updates it, whichever is needed."""
    update: Request | None = None
    """Changes a record that exists, and never creates one."""
    create: Request | None = None
    """Makes a record, after `update` found none."""
    delete: Request | None = None
    """Removes a record."""
    clear: Request | None = None
    """Empties the dataset before a `full_refresh`."""
    find: FindOrPath | None = None
    """Reads the records that have a match value. It gives `{@id}` to `update` and `delete`."""
    get: FindOrPath | None = None
    """Reads records by `{@id}`, so that one is still found after someone has edited its match value."""
    lookups: dict[str, FindOrPath] = Field(default_factory=dict)
    """For each field with a `lookup`, the request that finds the related record."""
    results: Results | None = None
    """How to read the reply to the default request."""
    keep_old_on_rename: bool = False
    """Where no request can change a match value, write a new record and leave the old one."""

    def find_for(self, sync: SyncInfo, object: str, by: str) -> tuple[str, Find]:
        """The request that finds the object's records by this field, and its place for messages."""
        names = [name for name, lookup in sync.lookups.items() if lookup == (object, by)]
        for name in names:
            if name in self.lookups:
                return f"options.lookups.{name}", self.lookups[name]
        if self.find and (object, (by,)) == (sync.object, sync.match):
            return "options.find", self.find
        raise Fatal(f"no request finds {object} by {by}. Add options.lookups.{names[0] if names else by}.")
