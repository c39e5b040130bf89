"""The limits of one endpoint, and cutting work to fit them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, cast
from urllib.parse import quote

from dbt_retl import exact_json
from dbt_retl.destinations.contract import SendContext, per_second
from dbt_retl.destinations.kit.rows import Row

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Limit:
    rows: int | None = None
    bytes: int | None = None
    rate: tuple[str, str] | None = None

    def chunks(self, items: Sequence[T]) -> Iterator[list[T]]:
        """By count, and by an estimate of size."""
        most = self.rows or len(items) or 1
        if self.bytes is None:
            yield from (list(items[start : start + most]) for start in range(0, len(items), most))
            return
        chunk: list[T] = []
        total = 0
        for item in items:
            size = _size(item)
            if chunk and (len(chunk) == most or total + size > self.bytes):
                yield chunk
                chunk, total = [], 0
            chunk.append(item)
            total += size
        if chunk:
            yield chunk

    def run(self, call: Callable[[], Any], items: Sequence[Any]) -> Iterator[Any]:
        """The results of one call, as they come. The client holds its requests to this limit, and not the caller's."""
        set_positions(items)
        scope = LimitScope(self, items)
        with scope:
            results = as_results(call())
        if not isinstance(results, Iterator):
            yield from results
            return
        while True:
            with scope:
                result = next(results, _END)
            if result is _END:
                return
            yield result


class LimitScope:
    """Within it, requests are held to the limit, and a write that is accepted counts for these items."""

    def __init__(self, limit: Limit, items: Sequence[Any]) -> None:
        self._limit, self._items = limit, items
        self._log = current_log.get() if items and isinstance(items[0], Row) else None

    def __enter__(self) -> None:
        self._token = current_limit.set(self._limit)
        self._outer = self._log.switch_to(self._items) if self._log else ()

    def __exit__(self, *_: object) -> None:
        current_limit.reset(self._token)
        if self._log:
            self._log.switch_to(self._outer)


class WriteLog:
    """Which rows of an endpoint's call may have landed: those that a method held when a write was accepted."""

    def __init__(self, context: SendContext) -> None:
        self.seqs: set[int] = set()
        self._context = context
        self._writes = context.writes()
        self._held: Sequence[Row] = ()

    def switch_to(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Gives the rows that were held until now."""
        held, writes = self._held, self._context.writes()
        if writes > self._writes:
            self.seqs.update(row.change.seq for row in held)
        self._held, self._writes = rows, writes
        return held


_END = object()
NO_LIMIT = Limit()
current_limit = ContextVar("current_limit", default=NO_LIMIT)
current_log: ContextVar[WriteLog | None] = ContextVar("current_log", default=None)


def _size(item: Any) -> int:
    if isinstance(item, Row):
        return len(item.change.fields_utf8) + len(item.change.match_json)
    # A value to look up goes in a URL, with quotes and a comma around it.
    return len(quote(exact_json.as_text(item), safe="")) + 9


def set_positions(items: Sequence[Any]) -> None:
    """Tells rows their place in the request that is about to be made."""
    for position, row in enumerate(items):
        if isinstance(row, Row):
            row.position, row.request_rows = position, len(items)


def limit(
    *, rows: int | None = None, bytes: int | None = None, rate: str | None = None, group: str | None = None
) -> Callable[[Method], Method]:
    """Calls the method with its first argument cut to fit, and paces its requests.

    The rate is shared by all syncs to the destination, and by all methods that name the same `group`.
    """
    if rate:
        per_second(rate)

    def decorate(method: Method) -> Method:
        own = Limit(rows, bytes, (group or method.__qualname__, rate) if rate else None)

        @wraps(method)
        def limited(self: Any, items: Sequence[Any], *args: Any, **kwargs: Any) -> Iterable[Any]:
            for chunk in own.chunks(items):
                yield from own.run(partial(method, self, chunk, *args, **kwargs), chunk)

        vars(limited)["limit"] = own
        return cast(Method, limited)

    return decorate


def limit_of(method: Any) -> Limit:
    found: Limit = getattr(method, "limit", NO_LIMIT)
    return found


def as_results(returned: Any) -> Iterable[Any]:
    """An endpoint may give one result or several. An outcome is a tuple, and still one result."""
    if returned is None:
        return ()
    return returned if isinstance(returned, list | Iterator) else (returned,)
