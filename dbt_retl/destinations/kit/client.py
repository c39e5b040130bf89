"""Requests to one API, paging, and what happens when a reply is not as expected."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ContextDecorator
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, TypedDict, Unpack
from urllib.parse import quote, urlencode, urljoin, urlsplit

import httpx
from pydantic import SecretStr

from dbt_retl import exact_json
from dbt_retl.destinations.api import Call, Reply, judge_status
from dbt_retl.destinations.changes import BatchRefused, Fatal
from dbt_retl.destinations.contract import Context
from dbt_retl.destinations.kit.auth import plain
from dbt_retl.destinations.kit.limits import current_limit

log = logging.getLogger(__name__)

NO_ROWS_FAULT = (404, 405, 406, 410, 415)
_last_reply: ContextVar[Reply | None] = ContextVar("last_reply", default=None)


class UnexpectedReply(Fatal):
    """The reply is not of the shape that the API documents."""

    def __init__(self, problem: str) -> None:
        reply = _last_reply.get()
        shown = f" It was: {reply.summary(300)}" if reply else ""
        super().__init__(
            f"The destination's reply is not of the expected shape ({problem}), so it confirms nothing. "
            f"Check the address in retl.yml, and whether the API has changed.{shown}"
        )


class TooLarge(BatchRefused):
    """The request is over its endpoint's `bytes`, and was not sent."""


class reading_replies(ContextDecorator):
    """Lets an endpoint index into a reply without checking each step. A class, as some enter it for every row."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and isinstance(error, LookupError | TypeError | AttributeError | ValueError | ArithmeticError):
            log.debug("while reading a reply", exc_info=error)
            raise UnexpectedReply(f"no {error}" if isinstance(error, KeyError) else str(error)) from error


class RequestOptions(TypedDict, total=False):
    params: Mapping[str, Any]
    """The query. A list repeats its name."""
    json: Any
    data: Mapping[str, Any]
    """A form. With `files` it is multipart."""
    files: Mapping[str, Any]
    content: bytes | None
    headers: Mapping[str, str]
    accept: Collection[int]
    """The statuses that the caller reads itself, whatever their body."""
    expect: int
    """The only 2xx status that confirms, where the reply has no body that could."""
    reads: bool
    """It changes no record, and so is safe to repeat. A GET always is."""
    cost: int
    """How much of the rate limits it uses."""


class Client:
    """Each `{}` in a path is filled with the next argument, escaped."""

    def __init__(
        self,
        context: Context,
        base_url: SecretStr | str,
        *,
        auth: httpx.Auth | None = None,
        headers: Mapping[str, str] | None = None,
        judge: Callable[[Reply], None] = judge_status,
        sign: Callable[[bytes], Mapping[str, str]] | None = None,
    ) -> None:
        """`sign` makes more headers from a request's body, anew for each attempt."""
        self._context = context
        self._base = plain(base_url).rstrip("/")
        self._auth = auth
        self._headers = headers or {}
        self._judge = judge
        self._sign = sign

    def get(self, path: str, *parts: Any, **options: Unpack[RequestOptions]) -> Reply:
        return self.request("GET", path, *parts, **options)

    def post(self, path: str, *parts: Any, **options: Unpack[RequestOptions]) -> Reply:
        return self.request("POST", path, *parts, **options)

    def put(self, path: str, *parts: Any, **options: Unpack[RequestOptions]) -> Reply:
        return self.request("PUT", path, *parts, **options)

    def patch(self, path: str, *parts: Any, **options: Unpack[RequestOptions]) -> Reply:
        return self.request("PATCH", path, *parts, **options)

    def delete(self, path: str, *parts: Any, **options: Unpack[RequestOptions]) -> Reply:
        return self.request("DELETE", path, *parts, **options)

    def request(self, method: str, path: str, *parts: Any, **options: Unpack[RequestOptions]) -> Reply:
        """Gives a 2xx reply, or one in `accept`. A whole URL on another host gets no credentials."""
        url = self._url(path, parts, options.get("params"))
        same_host = self._is_same_host(url)
        body, content_type = _body(options)
        headers = {
            name.lower(): value
            for part in (content_type, self._headers if same_host else {}, options.get("headers", {}))
            for name, value in part.items()
        }
        reads, limit = options.get("reads", False) or method == "GET", current_limit.get()
        if limit.bytes and body and len(body) > limit.bytes and not reads:
            raise TooLarge(f"The request takes {len(body):,} bytes, and the limit is {limit.bytes:,}. Send less.")
        accept = options.get("accept", ())

        def judge(reply: Reply) -> None:
            _last_reply.set(reply)
            if reply.status not in accept:
                (self._judge if same_host else judge_status)(reply)

        auth, sign = (self._auth, self._sign) if same_host else (None, None)
        reply = self._context.request(
            Call(method, url, headers, body, auth, reads, options.get("cost", 1), judge, sign, rate=limit.rate)
        )
        if reply.status in accept:
            return reply
        if reply.status in NO_ROWS_FAULT:
            raise Fatal(f"{reply.summary()}. Check the address in retl.yml and the sync's `object`.")
        if not reply.ok:
            raise BatchRefused(reply.summary())
        if reply.status != options.get("expect", reply.status):
            raise UnexpectedReply(f"its status is not {options['expect']}")
        # A login or maintenance page can come with any status, also to an endpoint that reads no body.
        if "html" in reply.headers.get("content-type", "") and reply.body.lstrip().startswith(b"<"):
            raise UnexpectedReply("it is a web page")
        return reply

    def pages(
        self,
        path: str,
        *parts: Any,
        items: str | Callable[[Reply], list[Any]],
        next: str | None = None,
        cursor: str | None = None,
        more: str | None = None,
        offset: str | None = None,
        size: int | None = None,
        method: str = "GET",
        **options: Unpack[RequestOptions],
    ) -> Iterator[Any]:
        """The items of every page. `items`, `next` and `more` are dotted paths into the reply.

        `next` leads to a URL or, with `cursor`, to a token that goes in the parameter so named. `more` leads to
        whether there is another page. With `offset`, that parameter counts the items until a page is under `size`.
        `items` can also be a function that takes them out of a reply.
        """
        options["reads"] = True
        url, count = self._url(path, parts, None), 0
        seen: set[object] = set()
        while True:
            reply = self.request(method, url, **options)
            answer = reply.json() if next or more or isinstance(items, str) else None
            page = dig(answer, items) if isinstance(items, str) else items(reply)
            if not isinstance(page, list):
                raise UnexpectedReply(f"no list at '{items}'")
            yield from page
            count += len(page)
            following = dig(answer, next) if next else None
            if more and not dig(answer, more):
                return
            if offset and page and len(page) >= (size or 1):
                following, options = hash(repr(page)), _with(options, offset, count)
            elif not following:
                return
            elif cursor:
                options = _with(options, cursor, following)
            elif self._is_same_host(url := urljoin(url, following)):
                options.pop("params", None)
            else:
                raise UnexpectedReply("its next page is on another host")
            if following in seen:
                raise UnexpectedReply("its pages never end")
            seen.add(following)

    def _url(self, path: str, parts: tuple[Any, ...], params: Mapping[str, Any] | None) -> str:
        path = path.format(*map(_segment, parts)) if parts else path
        url = path if path.startswith(("https://", "http://")) else f"{self._base}/{path.lstrip('/')}"
        return f"{url}{'&' if '?' in url else '?'}{_encoded(params)}" if params else url

    def _is_same_host(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._base)[:2]


def _segment(value: Any) -> str:
    text = exact_json.as_text(value)
    if not text:
        raise BatchRefused("An empty value cannot be a part of an address. Give it one in the model.")
    # Dots alone would be read as a step up the path.
    return quote(text, safe="") if text.strip(".") else "%2E" * len(text)


def _encoded(fields: Mapping[str, Any]) -> str:
    lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in fields.items()}
    pairs = [(name, exact_json.as_text(each)) for name in lists for each in lists[name] if each is not None]
    return urlencode(pairs, quote_via=quote)


def _body(options: RequestOptions) -> tuple[bytes | None, dict[str, str]]:
    if "files" in options:
        form = httpx.Request("POST", "", data=options.get("data"), files=options["files"])
        return form.read(), {"content-type": form.headers["content-type"]}
    if "data" in options:
        return _encoded(options["data"]).encode(), {"content-type": "application/x-www-form-urlencoded"}
    body = exact_json.encode(options["json"]) if "json" in options else options.get("content")
    return body, {} if body is None else {"content-type": "application/json"}


def dig(value: Any, path: str) -> Any:
    """What a dotted path leads to, or None. A step can be a place in a list, and a whole key can have dots."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for step in path.split(".") if path else ():
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict):
            value = value.get(step)
        else:
            return None
    return value


def _with(options: RequestOptions, name: str, value: Any) -> RequestOptions:
    """Sets a parameter where the others are: in a JSON body by its dotted path, in a form, or in the query."""
    if "json" in options:
        body = inner = deepcopy(options["json"])
        *parents, last = name.split(".")
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = value
        return {**options, "json": body}
    if "data" in options:
        return {**options, "data": {**options["data"], name: value}}
    return {**options, "params": {**options.get("params", {}), name: value}}
