"""The changes of a plan that no run has confirmed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, starmap
from math import gcd
from typing import TypeVar

from dbt_retl.destinations.changes import Change
from dbt_retl.errors import WarehouseError
from dbt_retl.store.history import NO_PAST, Past, PlanHistory
from dbt_retl.store.rows import UNSEEN_OPS, Plan
from dbt_retl.store.store import COVERS, Store
from dbt_retl.warehouses.base import Row

PAGE_ROWS = 4000
PAGE_BYTES = 16_000_000
STREAM_PAGES = 60
T = TypeVar("T")


def _change_columns(store: Store, previous: bool, must_exist: bool) -> str:
    """The leading fields of `Change`, in its order."""
    columns = {
        "seq": "seq",
        "change_id": change_id_sql(store),
        "op": "op",
        "primary_key": "primary_key",
        "match_json": "match_value",
        "payload": store.warehouse.as_payload("coalesce(fields, '{}')"),
        "former_json": "old_keys",
        "previous_json": "previous_fields" if previous else "null",
        "in_doubt": "in_doubt",
        "must_exist": str(must_exist),
        "attempts": "attempts",
        # An invalid row has an error, and a row of an undo the values that were read before the run.
        "problem": "coalesce(error, saved_fields)",
        "record_id": "destination_id",
    }
    # Databricks' driver cannot read a result in which two columns have one name.
    return ", ".join(f"{sql} as change_{name}" for name, sql in columns.items())


def change_id_sql(store: Store) -> str:
    """Of the change `c`. Only a repeat stores its ID."""
    return f"coalesce(c.change_id, c.plan_id || '-' || cast(c.seq as {store.warehouse.text_type}))"


def pending_changes(
    store: Store, plan: Plan, history: PlanHistory | None, *, previous: bool, must_exist: bool, only: int | None = None
) -> Iterator[list[Change]]:
    """In pages, in plan order. `previous` brings the previous values, and `only` is the `seq` of a single change."""
    warehouse = store.warehouse
    sql = (
        f"select {_change_columns(store, previous, must_exist)} from {store.table('plan_changes')} as c "
        "where plan_id = ? and op <> 'renamed' and seq between ? and ? order by c.seq"
    )
    # The rows of an undo are parsed a page at a time.
    size = affordable(plan, PAGE_ROWS // 2 if plan.blocked_by == "runner" else PAGE_ROWS)
    # Not all in one stream: BigQuery sorts a result on one machine, and Snowflake's expires after some hours.
    span = size if warehouse.cheap_statements else size * STREAM_PAGES
    end = only or plan.changes or 0
    spans = [(first, min(first + span - 1, end)) for first in range(only or 1, end + 1, span)]
    spans = [each for each in spans if not (history and history.all_done(*each))]

    def read(first: int, last: int) -> Iterable[list[Change]]:
        params = (plan.plan_id, first, last)
        if warehouse.cheap_statements:
            return [list(starmap(Change, warehouse.fetch(sql, params)[1]))]
        return (list(starmap(Change, rows)) for rows in warehouse.stream(sql, params, size))

    for (first, last), pages in zip(spans, _one_ahead(read, spans), strict=True):
        seen = 0
        for page in pages:
            # A view whose rows differ from one reading to the next can leave a number out, or give one twice.
            if not warehouse.cheap_statements and any(each.seq != seq for seq, each in enumerate(page, first + seen)):
                break
            seen += len(page)
            yield (
                [_recalled(change, past) for change in page if not (past := history[change.seq]).done]
                if history
                else page
            )
        if seen != last - first + 1:
            raise WarehouseError(f"Plan {plan.plan_id} lacks some of its rows. Run `dbt run-operation retl_plan`.")


def _one_ahead(read: Callable[[int, int], T], spans: Sequence[tuple[int, int]]) -> Iterator[T]:
    """The warehouse works on the next page while this one is sent."""
    with ThreadPoolExecutor(1, "retl-read") as pool:
        reading: deque[Future[T]] = deque()
        for span in spans:
            reading.append(pool.submit(read, *span))
            if len(reading) > 1:
                yield reading.popleft().result()
        yield from (last.result() for last in reading)


def _recalled(change: Change, past: Past) -> Change:
    if past is NO_PAST:
        return change
    record_id = None if past.id_taken else change.record_id or past.borrowed_id
    return change._replace(
        in_doubt=change.in_doubt or past.sent, attempts=past.attempts, receipt=past.receipt, record_id=record_id
    )


def pending_sql(store: Store, rewrites: bool = False) -> str:
    """The pending changes of the plan that is its one parameter, with the invalid ones."""
    done = "" if rewrites else f"left join {store.table('run_outcomes')} as o on {COVERS} and o.done"
    return (
        f"select c.* from {store.table('plan_changes')} as c {done} where c.plan_id = ? and c.seq > 0 "
        f"and c.op not in {('renamed', *UNSEEN_OPS)!r} {'' if rewrites else 'and o.plan_id is null'}"
    )


def even_step(rows: int, most: int) -> int:
    """A step with a small factor would keep time with data that repeats, such as every other row."""
    return next(step for step in count(max(1, -(-rows // most))) if gcd(step, 210) == 1)


def sampled_changes(store: Store, plan: Plan, most: int, must_exist: bool) -> tuple[list[Change], int]:
    """Up to `most` changes to send, from evenly across the plan, and how many each of them stands for."""
    sendable = plan.inserts + plan.updates + plan.deletes
    step = even_step(sendable, affordable(plan, most))
    seqs = f"and seq in ({', '.join(map(str, range(step // 2 + 1, sendable + plan.invalid + 1, step)))})"
    _, rows = store.warehouse.fetch(
        f"select {_change_columns(store, True, must_exist)} from ({pending_sql(store)}) as c "
        f"where op in ('insert', 'update', 'delete', 'clear') {seqs if step > 1 else ''} order by c.seq",
        (plan.plan_id,),
    )
    return list(starmap(Change, rows)), step


def pending_samples(store: Store, plan: Plan, rows: int, rewrites: bool = False) -> list[Row]:
    """The first pending changes of each operation."""
    _, chosen = store.warehouse.fetch(
        "select seq from (select seq, row_number() over (partition by op order by seq) as place "
        f"from ({pending_sql(store, rewrites)}) as pending) as ranked where place <= ?",
        (plan.plan_id, affordable(plan, rows)),
    )
    return store.warehouse.query(
        f"select op, primary_key, match_value, fields, previous_fields, error from {store.table('plan_changes')} "
        f"where plan_id = ? and op <> 'renamed' and {among_seqs([seq for (seq,) in chosen])} order by seq",
        (plan.plan_id,),
    )


def among_seqs(seqs: Sequence[int]) -> str:
    return f"seq in ({', '.join(map(str, seqs)) or -1})"


def is_within(store: Store, plan_id: str, other_id: str, where: str, params: Sequence[str], exactly: bool) -> bool:
    """Whether the plan has pending changes that meet the condition, and the other has each of them pending too.

    `exactly` asks for the same values as well as the same records. Without it, the other's must meet the condition.
    """
    [(rows, matched)] = store.warehouse.fetch(
        f"select count(*), count(a.record_key) from (select * from ({pending_sql(store)}) as p where {where}) as b "
        f"left join (select * from ({pending_sql(store)}) as p where {'true' if exactly else where}) as a "
        "on a.record_key = b.record_key and a.op = b.op"
        + (" and coalesce(a.fields, '') = coalesce(b.fields, '')" if exactly else ""),
        (plan_id, *params, other_id, *(() if exactly else params)),
    )[1]
    return bool(0 < rows == matched)


def affordable(plan: Plan, rows: int) -> int:
    """How many of `rows` to read, given the plan's widest."""
    return max(1, min(rows, PAGE_BYTES // (plan.widest + 1)))
