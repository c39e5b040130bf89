"""Reads records through a `find`, `get` or lookup request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self
from urllib.parse import parse_qs

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.http.api import GONE, OURS_TO_READ
from dbt_retl.destinations.builtin.http.failures import FailureDetector
from dbt_retl.destinations.builtin.http.options import Find, HttpOptions
from dbt_retl.destinations.builtin.http.results import holds
from dbt_retl.destinations.builtin.http.rows import key_of, match_of
from dbt_retl.destinations.builtin.http.settings import HttpSettings
from dbt_retl.destinations.builtin.http.templates import FORM, fill_headers, fill_path, form, placeholders, render
from dbt_retl.destinations.comparing import same_value
from dbt_retl.destinations.kit import Fatal, Invalid, Key, Limit, Record, Reply, Resource
from dbt_retl.destinations.kit.client import dig

_IN_A_URL = Limit(bytes=7000)
_MORE = re.compile(r"next(_?(page|cursor|url|link|token|page_?token))?|has_?(more|next\w*)|truncated", re.IGNORECASE)
_ABOUT_PAGES = ("", "links", "meta", "paging", "pagination")


class Finder(Resource[HttpSettings, HttpOptions]):
    def using(self, place: str, request: Find, names: Sequence[str]) -> Self:
        """`names` are the request's placeholders. If there are several, each value is a mapping of them."""
        self._place = place
        self._request = request
        self._names = names
        self._path = self.object + request.path if request.path[:1] in ("", "?") else request.path
        return self

    def key(self, name: str) -> Key:
        return Key(name, case_insensitive=self.settings.folds_case)

    def identity(self, key: Key, value: Any) -> str:
        if not isinstance(value, dict):
            return super().identity(key, value)
        return exact_json.dumps([self.identity(self.key(name), value[name]) for name in sorted(value)])

    def check(self, value: Any) -> None:
        """Raises `Invalid` if no request can ask for it."""
        if any(part in (None, "") for part in match_of(self._names, value).values()):
            raise Invalid(f"It has no {' or no '.join(self._names)} by which to find its record. Give it one.")
        self._address(self._asked([value]))

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[tuple[Any, Record]]:
        own = self.key(key)
        for asked in self._requests(values):
            identities = {self.identity(own, value) for value in asked}
            for record in self._records(asked):
                shown = self._key_of(record)
                if self.identity(own, shown) in identities:
                    yield shown, record
                else:
                    yield from ((value, record) for value in asked if self._has_other_spelling(value, record))

    def by_id(self, ids: list[str]) -> Iterator[Record]:
        return (record for asked in self._requests(ids) for record in self._records(asked))

    def _requests(self, values: list[Any]) -> Iterable[list[Any]]:
        values = list(filter(self._can_ask, values))
        if not self._request.list:
            return ([value] for value in values)
        return (_IN_A_URL if placeholders(self._path) else Limit()).chunks(values)

    def _can_ask(self, value: Any) -> bool:
        try:
            self.check(value)
        except Invalid:
            return False
        return True

    def _asked(self, values: list[Any]) -> dict[str, Any]:
        return {self._names[0]: values} if self._request.list else match_of(self._names, values[0])

    def _address(self, asked: dict[str, Any]) -> tuple[str, dict[str, str]]:
        return fill_path(self._path, asked, self._request.list), fill_headers(self._request.headers, asked)

    def _has_other_spelling(self, value: Any, record: Record) -> bool:
        """Whether the record has the value in another spelling, as with a lower-cased email."""
        kinds, match = self.sync.fields, match_of(self._names, value)
        return all(same_value(kinds.get(n, "unknown"), v, record.fields[n]) for n, v in match.items())

    def _key_of(self, record: Record) -> Any:
        for name in self._names:
            if name not in record.fields:
                raise self._bad_reply(f"The record {record.id} does not show its {name}", "results.fields")
        return key_of({name: record.fields[name] for name in self._names})

    def _records(self, values: list[Any]) -> Iterator[Record]:
        how = self._request.results
        for item in self._items(self._asked(values)):
            if not isinstance(item, dict) or (id := dig(item, how.id)) is None:
                raise self._bad_reply(f"A record in the reply has no `{how.id}`", "results")
            fields = dig(item, how.fields) if isinstance(how.fields, str) else item
            if not isinstance(fields, dict):
                raise self._bad_reply(f"The record {id} has no fields under `{how.fields}`", "results.fields")
            elsewhere = {} if isinstance(how.fields, str) else {n: dig(item, at) for n, at in how.fields.items()}
            yield Record(id, fields | elsewhere)

    def _items(self, asked: dict[str, Any]) -> Iterable[Any]:
        request, how = self._request, self._request.results
        path, headers = self._address(asked)
        options: dict[str, Any] = {"method": request.method.upper(), "headers": headers, "accept": OURS_TO_READ}
        if request.body is not None and (text := render(request.body, lambda name: exact_json.dumps(asked[name]))):
            if request.format == "form":
                options |= {"data": parse_qs(form(text), keep_blank_values=True), "headers": FORM | headers}
            else:
                options["json"] = exact_json.loads(text)
        url = self.destination.api.url(path)
        return self.http.pages(url, items=self._page, next=how.next, cursor=how.cursor, **options)

    def _page(self, reply: Reply) -> list[Any]:
        how, body = self._request.results, reply.json()
        if how.missing and holds(body, how.missing, reply.status):
            return []
        if reply.status in GONE and "@id" in self._names:
            return []
        if reply.status in GONE:
            raise Fatal(
                f"{reply.summary(500)}. Check {self._place}. If that is how the API reports a missing record, "
                "say so in its `results.missing`."
            )
        found = dig(body, how.path)
        if not reply.ok or not isinstance(found, list | dict):
            raise self._bad_reply(f"The reply has no records where they are expected. {reply.summary(500)}")
        if isinstance(found, dict):
            return [found]
        if not found and (failure := FailureDetector(lambda: [], rows=0, absent_ok=True).in_reply(reply)):
            raise self._bad_reply(f"The reply {failure}. {reply.summary(500)}")
        if found and not how.next and _has_more(reply, body):
            raise Fatal(
                f"The reply to {self._place} has a further page, so a record could be missed. Set its "
                "`results.next`, ask for larger pages in its path, or lower options.batch_size."
            )
        return found

    def _bad_reply(self, cause: str, key: str = "") -> Fatal:
        place = f"{self._place}.{key}" if key else self._place
        return Fatal(f"{cause}. Check {place}.")


def _has_more(reply: Reply, body: Any) -> bool:
    places = [place for path in _ABOUT_PAGES if isinstance(place := dig(body, path), dict)]
    in_body = any(value and _MORE.fullmatch(name) for place in places for name, value in place.items())
    return in_body or "next" in reply.links or "next-page" in reply.headers
