"""Whether a sync's requests can serve its mode. No network."""

from collections.abc import Iterator, Sequence
from typing import Any

from dbt_retl.destinations.builtin.http.endpoints import Endpoint, Endpoints
from dbt_retl.destinations.builtin.http.options import Find, HttpOptions
from dbt_retl.destinations.builtin.http.templates import placeholders
from dbt_retl.destinations.changes import Fatal
from dbt_retl.destinations.contract import SyncInfo
from dbt_retl.errors import nearest


def warnings(endpoints: Endpoints) -> Iterator[str]:
    # The default request is left out: its contract is that a bad row gets a 400.
    for endpoint in endpoints.all:
        if endpoint.batch and not endpoint.results and endpoint.name != "default":
            yield (
                f"options.{endpoint.name} sends batches and has no `results`. If the API fails single rows "
                f"inside a 2xx reply, they may count as delivered. Add {endpoint.results_at}."
            )


def problems(endpoints: Endpoints, options: HttpOptions, sync: SyncInfo) -> Iterator[str]:
    for endpoint in endpoints.all:
        yield from _of_request(endpoint, sync)
        if endpoint.by_id and not options.find:
            yield f"options.{endpoint.name} holds {{@id}}, so the record must be found first. Add options.find."
    if options.results and endpoints.custom:
        yield "options.results is for the default request. Move it into the request that it describes."
    yield from _of_mode(endpoints, sync)
    yield from _of_reading(endpoints, options, sync)
    yield from _of_lookups(options, sync)


def _braced(names: Sequence[str]) -> str:
    return " and ".join(f"{{{name}}}" for name in names)


def _of_request(endpoint: Endpoint, sync: SyncInfo) -> Iterator[str]:
    name, results = endpoint.name, endpoint.results
    where = "the default request" if name == "default" else f"options.{name}"
    used = endpoint.in_address | endpoint.in_body
    if name == "clear":
        if used or endpoint.batch:
            yield f"{where} is about no row. Remove its placeholders and `batch`."
        return
    if endpoint.batch and endpoint.in_address:
        yield f"{where} sends a batch, so its path and headers cannot hold a row's value. Send single rows."
    if endpoint.batch and results and "@status" in results.missing:
        yield f"{where} sends a batch, so its status cannot say which record is missing. Name a path in a result."
    if endpoint.job and not endpoint.batch:
        yield f"{where} has a `job`, which is for many rows at once. Add `batch`."
    match = set(sync.match)
    # An address takes single values, and a body whole objects too.
    values, objects = match | {"@change_id", "@op"}, {"@match", "@change"}
    if name != "delete":
        values.update(sync.fields)
        objects.add("@fields")
    if name in ("update", "delete"):
        values.add("@id")
    for part, known in ((endpoint.in_address, values), (endpoint.in_body, values | objects)):
        for unknown in sorted(part - known):
            yield f"{where}: {{{unknown}}} has no value in this request. {nearest(unknown, known)}"
    if name in ("update", "delete") and not (match <= used or used & {"@fields", "@match", "@change", "@id"}):
        yield f"{where} does not say which record. Put {_braced(sync.match)} in its path or body."
    for key in results.key if results else ():
        if key not in (keys := [*match, "change_id"]):
            yield f"{where}: results.key '{key}' is not a match field. {nearest(key, keys)}"


def _of_mode(endpoints: Endpoints, sync: SyncInfo) -> Iterator[str]:
    mode, upsert, update = sync.mode, endpoints.upsert, endpoints.update
    if mode == "full_refresh" and not endpoints.clear:
        yield "mode full_refresh needs a request that empties the dataset. Add options.clear."
    if mode in ("mirror", "delete_only", "archive") and not (endpoints.delete or sync.clears):
        yield f"mode {mode} deletes records. Add options.delete."
    if endpoints.appends and not endpoints.by_role["append"]:
        yield f"mode {mode} creates records. Add options.create."
    if mode in ("upsert", "mirror") and not upsert:
        if not (update and endpoints.create):
            yield f"mode {mode} creates and updates. Add options.upsert, or both update and create."
        elif not endpoints.tells_missing(update):
            yield "options.update sends batches, so add `results.missing` or options.find to tell which rows to create."
    never_creates = update or (upsert if upsert and "@change" in upsert.in_body else None)
    if (mode == "update_only" or sync.clears) and not never_creates:
        yield "this sync has updates that must never create a record. Add options.update."
    elif mode == "update_only" and never_creates and not endpoints.tells_missing(never_creates):
        # A clear needs no such reply: where there is no record, there is nothing left to clear.
        yield (
            "mode update_only needs a reply that can say there is no such record, or a record that appears "
            f"later would never get its row. Have the API say so, and set {never_creates.results_at}.missing, "
            "as in `missing: {status: not_found}`."
        )


def _of_find(where: str, request: Find, names: Sequence[str]) -> Iterator[str]:
    if not names:
        yield f"{where} finds records by the match value. Set `match`."
    elif placeholders([request.path, request.body, request.headers]) != set(names):
        yield f"{where} must hold {_braced(names)} in its path or body, and no other placeholder."
    elif request.list and len(names) > 1:
        yield f"{where} cannot take a list, as the match has several fields. Remove `list`."


def _of_reading(endpoints: Endpoints, options: HttpOptions, sync: SyncInfo) -> Iterator[str]:
    if options.get:
        yield from _of_find("options.get", options.get, ["@id"])
        if not options.find or (endpoints.writes and not (endpoints.update and endpoints.update.renames)):
            yield "options.get serves only beside options.find and an update that can rename. Add them, or remove it."
    if not (find := options.find):
        return
    yield from _of_find("options.find", find, sync.match)
    writers = [each for each in endpoints.all if each.name not in ("delete", "clear")]
    if not (endpoints.writes and writers):
        return
    # Read under a name that it is not written under, a field would always seem empty.
    paths = find.results.fields if isinstance(find.results.fields, dict) else {}
    explained = {*sync.match, *find.write_only, *paths}
    for name in sync.fields:
        if name not in explained and not any(_under_own_name(name, each.body) for each in writers):
            yield (
                f"no request sends '{name}' under that name. Give its path in a record under "
                "options.find.results.fields, or list it in options.find.write_only."
            )


def _under_own_name(name: str, body: Any) -> bool:
    if isinstance(body, dict):
        return body.get(name) == f"{{{name}}}" or _under_own_name(name, list(body.values()))
    if isinstance(body, list):
        return any(_under_own_name(name, item) for item in body)
    return body in ("{@fields}", "{@change}")


def _of_lookups(options: HttpOptions, sync: SyncInfo) -> Iterator[str]:
    for name in sorted(options.lookups.keys() - sync.lookups.keys()):
        yield f"options.lookups: the field '{name}' has no `lookup`. {nearest(name, sync.lookups)}"
    for object, by in sync.lookups.values():
        try:
            where, request = options.find_for(sync, object, by)
        except Fatal as error:
            yield str(error)
        else:
            if request is not options.find:
                yield from _of_find(where, request, [by])
