"""Reads what became of each row from a 2xx reply."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from dbt_retl import exact_json
from dbt_retl.destinations.api import Reply
from dbt_retl.destinations.builtin.http.endpoints import Endpoint
from dbt_retl.destinations.builtin.http.failures import FailureDetector
from dbt_retl.destinations.builtin.http.options import Results
from dbt_retl.destinations.changes import Change, Fatal, Outcome
from dbt_retl.destinations.comparing import canonical_text
from dbt_retl.destinations.kit.client import dig
from dbt_retl.destinations.kit.rows import shown
from dbt_retl.validation import listed

CONFIRMED, MISSING = Outcome((), "succeeded"), Outcome((), "skipped")
"""A verdict is an outcome that has yet to be given its change."""


def _unconfirmed(error: str) -> Outcome:
    return Outcome((), "rejected", error, in_doubt=True)


def holds(result: Any, wanted: Mapping[str, Any], status: int) -> bool:
    """Whether each path in `wanted` leads to its value, or to one of its values."""
    for path, values in wanted.items():
        found = status if path == "@status" else dig(result, path)
        if canonical_text(found) not in map(canonical_text, listed(values)):
            return False
    return True


def says_missing(reply: Reply, how: Results | None) -> bool:
    """Whether `results.missing` vouches for a 404. An error's body seldom has the wrapper that `path` names."""
    if not (how and how.missing):
        return False
    body = reply.json()
    return any(holds(result, how.missing, reply.status) for result in (dig(body, how.path), body))


def _verdict(result: Any, how: Results, status: int, detector: FailureDetector) -> Outcome:
    if not isinstance(result, dict) and set(how.success) != {"@status"}:
        return _unconfirmed(f"The result is {shown(result)}, not an object. Check `results.path`.")
    if how.missing and holds(result, how.missing, status):
        return MISSING
    if how.error and (error := dig(result, how.error)):
        return Outcome((), "rejected", shown(result if error is True else error))
    if not holds(result, how.success, status):
        return _unconfirmed(f"The result does not meet `results.success`: {shown(result)}")
    id = dig(result, how.id) if how.id else None
    if how.id and id is None and not how.success:
        return _unconfirmed(f"The result has no `{how.id}`: {shown(result)}")
    if not how.success and (failure := detector.in_value(result)):
        return _unconfirmed(f"The result {failure}, and there is no `results.success`: {shown(result)}")
    return Outcome((), "succeeded", destination_id=None if id is None else exact_json.as_text(id))


def _detector(endpoint: Endpoint, sent: Sequence[Change], rows: int) -> FailureDetector:
    # The default request asks only that a record be gone, or be changed if it is there.
    may_be_absent = "@change" in endpoint.in_body and not endpoint.results
    return FailureDetector(
        lambda: [endpoint.json(sent), *(change.match_json for change in sent)],
        rows,
        needs_record=endpoint.needs_record,
        absent_ok=may_be_absent and any(change.op == "delete" or change.must_exist for change in sent),
    )


def confirm_whole(reply: Reply, endpoint: Endpoint, sent: Sequence[Change]) -> None:
    """Raises `Fatal` unless a 2xx reply confirms the whole request. Nothing shows which row is to blame."""
    how, detector = endpoint.results, _detector(endpoint, sent, len(sent))
    if how and (how.success or how.error):
        verdict = _verdict(dig(reply.json(), how.path), how, reply.status, detector)
        if verdict.status != "succeeded":
            raise Fatal(f"The reply confirms nothing by {endpoint.results_at}. {verdict.error}")
    elif failure := detector.in_reply(reply):
        raise Fatal(
            f"The reply {failure}, so it confirms nothing. Check the address and credentials in retl.yml, or "
            f"say in {endpoint.results_at} how to read it. {reply.summary(500)}"
        )


def verdicts(reply: Reply, endpoint: Endpoint, sent: Sequence[Change], count: int = 0) -> list[Outcome]:
    """One for each row sent, in order. Raises `Fatal` for a reply that has no results, which is no row's fault.

    `count` is the number of rows in the request, where `sent` has only some of them.
    """
    how, batch, count = endpoint.results, endpoint.batch, count or len(sent)
    if not batch and says_missing(reply, how):
        return [MISSING]
    if not how or not how.per_row or not (batch or how.success or how.error or how.id):
        confirm_whole(reply, endpoint, sent)
        return [CONFIRMED] * count
    body = reply.json()
    results = dig(body, how.path)
    judge = partial(_verdict, how=how, status=reply.status, detector=_detector(endpoint, sent, 1))
    if not batch and (body is not None or set(how.success) == {"@status"}):
        if results is None and how.path:
            return [_unconfirmed(f"The reply has no result where `results.path` points. {reply.summary()}")]
        return [judge(results)]
    only_text = isinstance(results, list) and results and all(isinstance(result, str) for result in results)
    if not isinstance(results, list) or (only_text and set(how.success) != {"@status"}):
        raise Fatal(
            f"The reply has no results where {endpoint.results_at} expects them, so it confirms nothing. "
            f"Check `path` there, and the address and credentials in retl.yml. {reply.summary(500)}"
        )
    if how.key:
        return _by_key(results, how, sent, judge)
    if len(results) == count:
        return list(map(judge, results))
    cause = (
        f"The reply has {len(results)} results for {count} rows, so they cannot be told apart "
        "by position. Set `results.key`."
    )
    return [_unconfirmed(cause)] * count


def _by_key(results: list[Any], how: Results, sent: Sequence[Change], judge: Callable[[Any], Outcome]) -> list[Outcome]:
    answers = {n: [dig(result, path) for path in how.key.values()] for n, result in enumerate(results)}
    paired: dict[int, Outcome] = {}
    folds: list[Callable[[Any], str]] = [canonical_text, lambda value: canonical_text(value).strip().casefold()]
    # An API may echo a renamed record under either value, and may tidy what it echoes.
    for values_of, fold in product((Change.match, Change.fields), folds):
        rows_by_key: dict[tuple[str, ...], list[int]] = defaultdict(list)
        answers_by_key: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row, change in enumerate(sent):
            if row not in paired:
                values = {"change_id": change.change_id, **change.match(), **values_of(change)}
                rows_by_key[tuple(fold(values[name]) for name in how.key)].append(row)
        for n, key in answers.items():
            answers_by_key[tuple(map(fold, key))].append(n)
        for shared_key, rows in rows_by_key.items():
            numbers = answers_by_key[shared_key]
            if len(rows) == len(numbers):
                verdict = _common([judge(results[n]) for n in numbers])
                paired |= dict.fromkeys(rows, verdict)
                for n in numbers:
                    del answers[n]
    silent = _unconfirmed("The reply did not confirm this row.")
    return [paired.get(row, silent) for row in range(len(sent))]


def _common(found: list[Outcome]) -> Outcome:
    if len(found) == 1:
        return found[0]
    if len({(verdict.status, verdict.in_doubt) for verdict in found}) == 1:
        return found[0]._replace(destination_id=None)
    return _unconfirmed("Rows that share a `results.key` got different results. Use a unique key.")
