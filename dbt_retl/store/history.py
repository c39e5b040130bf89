"""What is known of a plan's changes beyond their rows: from earlier runs, and from other syncs."""

from array import array
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from dbt_retl.store.rows import Plan, SyncState
from dbt_retl.store.sharing import Sibling, comparable, held_records_sql
from dbt_retl.store.store import Store, marks

_PAGE_ROWS = 10_000
Part = tuple[str, Sequence[Any]]


class Past(NamedTuple):
    done: bool = False
    sent: bool = False
    """An earlier run of this plan may have written it."""
    attempts: int = 0
    tried_at: datetime | None = None
    receipt: str | None = None
    duplicate_key: bool = False
    """Another row's match value differs only in case. The hook finds these itself, once it knows that they count."""
    already_delivered: bool = False
    """It was planned only because a run was open, and what that run did has made it needless."""
    never_sent: bool = False
    """The plan had to assume that an open run wrote its record, and that run never got to it."""
    held_elsewhere: bool = False
    """Another sync holds its record, or is about to write it."""
    id_taken: bool = False
    """The record with its stored ID is another row's now."""
    borrowed_id: str | None = None
    """The ID that another sync has for the record."""


NO_PAST, _DONE = Past(), Past(done=True)


class PlanHistory:
    """The `Past` of each change, in four bytes a change, and in none while no change has one.

    It is read in one statement, after the plan is claimed, and also tells whether a dbt command has replaced the plan.
    """

    def __init__(
        self, store: Store, plan: Plan, state: SyncState, siblings: Sequence[Sibling], *, resumes: bool, rewrites: bool
    ) -> None:
        self.is_replaced = False
        self._size = (plan.changes or 0) + 1
        self._places = array("I")
        self._pasts = {NO_PAST: 0, _DONE: 1}
        self._by_place = list(self._pasts)
        parts = [
            *_earlier_runs(store, plan, state, resumes, rewrites),
            *_other_records(store, plan, state, siblings, rewrites),
        ]
        union = " union all ".join(sql for sql, _ in parts)
        sql = f"select * from ({union}) as parts order by step, version, turn, tried_at"
        for page in store.warehouse.stream(sql, [value for _, params in parts for value in params], _PAGE_ROWS):
            for row in page:
                self._apply(*row[3:])

    def __bool__(self) -> bool:
        return bool(self._places)

    def __getitem__(self, seq: int) -> Past:
        return self._by_place[self._places[seq]] if self._places else NO_PAST

    def all_done(self, first: int, last: int) -> bool:
        return self._places[first : last + 1].count(1) == last - first + 1

    def _apply(
        self, kind: str, first: int, last: int, sent: bool, attempts: int, tried_at: datetime | None, text: str | None
    ) -> None:
        """`kind` is `replaced`, `done`, `tried`, or the name of one member of `Past`."""
        if kind == "replaced":
            self.is_replaced = True
            return
        self._places = self._places or array("I", [0]) * self._size
        if kind == "done":
            self._places[first : last + 1] = array("I", [1]) * (last - first + 1)
            return
        member: dict[str, Any] = {kind: text if kind == "borrowed_id" else True}
        for seq in range(first, last + 1):
            tried = kind == "tried"
            past = (
                Past(sent=sent, attempts=attempts, tried_at=tried_at, receipt=text)
                if tried
                else self[seq]._replace(**member)
            )
            if past not in self._pasts:
                self._pasts[past] = len(self._by_place)
                self._by_place.append(past)
            self._places[seq] = self._pasts[past]


def _earlier_runs(store: Store, plan: Plan, state: SyncState, resumes: bool, rewrites: bool) -> Iterator[Part]:
    """Each part gives ranges and their kind. Later steps overrule earlier ones."""
    yield (
        f"""select
            case when done then 3 else 1 end as step, version, case when status = 'sending' then 0 else 1 end as turn,
            case when done then 'done' when status = 'sending' then 'sent' else 'tried' end as kind,
            first_seq, last_seq, in_doubt, attempts, tried_at, receipt
        from {store.table("run_outcomes")}
        where plan_id = ? and {resumes} and (done or changes_state) and not ({rewrites} and op <> 'drop')
            and (status <> 'sending' or run_id not in (
                select run_id from {store.table("run_events")} where state_id = ? and event = 'ended'))""",
        (plan.plan_id, state.state_id),
    )
    if plan.blocked_by != "runner":
        yield (
            f"""select 0, 0, 0, 'replaced', 0, 0, false, 0, null, null from (
                select plan_id, blocked from {store.table("plan_events")} where sync_name = ?
                order by planned_at desc, recorded_at desc limit 1
            ) as newest where plan_id <> ? or blocked is not null""",
            (plan.sync_name, plan.plan_id),
        )
    if not plan.is_first:
        yield (
            "select 0, 0, 0, 'tried', seq, seq, false, attempts, tried_at, receipt "
            f"from {store.table('plan_changes')} where plan_id = ? and (attempts > 0 or receipt is not null)",
            (plan.plan_id,),
        )


def _other_records(
    store: Store, plan: Plan, state: SyncState, siblings: Sequence[Sibling], rewrites: bool
) -> Iterator[Part]:
    changes, records = store.table("plan_changes"), f"(select * from {store.table('records')} where state_id = ?)"
    kind, mine = (plan.record_identity or {}).get("mode"), (state.state_id, plan.plan_id)

    def select(member: str, text: str = "null") -> str:
        return f"select 2, 0, 0, {member}, c.seq, c.seq, false, 0, null, {text}"

    if state.case_insensitive and not plan.case_insensitive:
        yield (
            f"""{select("'duplicate_key'")} from (
                select seq, op, count(*) over (partition by {store.warehouse.folded("record_key")}) as copies
                from {changes} where plan_id = ? and seq > 0
            ) as c where copies > 1 and op <> 'invalid'""",
            (plan.plan_id,),
        )
    if plan.saw_open_run and not rewrites:
        same = "true" if kind == "append_only" else "s.fields = c.fields"
        yield (
            f"""{select("case when s.present or c.fields is null then 'already_delivered' else 'never_sent' end")}
            from {changes} as c left join {records} as s on s.record_key = c.record_key
            where c.plan_id = ? and c.in_doubt and c.op not in ('renamed', 'invalid')
                and (not coalesce(s.present, false)
                or (c.fields is not null and s.status = 'succeeded' and s.primary_key = c.primary_key and {same}))""",
            mine,
        )
    # Two rows come to share an ID when one of them takes over the other's record.
    if not plan.is_first and (plan.updates or plan.deletes):
        yield (
            f"""{select("'id_taken'")} from {changes} as c
            inner join {records} as s on s.destination_id = c.destination_id
            where c.plan_id = ? and c.op <> 'renamed' and s.present and s.record_key <> c.record_key
                and (s.primary_key <> c.primary_key or c.op in ('delete', 'clear'))""",
            mine,
        )
    if not (siblings and plan.deletes) or rewrites:
        return
    ours, theirs = (comparable(f"{side}.match_value", state.case_insensitive) for side in "cs")
    removals = "c.plan_id = ? and c.op in ('delete', 'clear')"
    if kind == "archive":
        # An erasure is asked for outright, so it does not wait for the others to let go.
        ids = [sibling.state_id for sibling in siblings]
        yield (
            f"""{select("'borrowed_id'", "s.destination_id")} from {changes} as c
            inner join {store.table("records")} as s on {theirs} = {ours}
            where s.state_id in ({marks(ids)}) and s.destination_id is not null and {removals}""",
            (*ids, plan.plan_id),
        )
        return
    held, params = held_records_sql(store, siblings)
    for same in (f"{theirs} = {ours}", "s.destination_id = c.destination_id"):
        sql = (
            f"""{select("'held_elsewhere'")} from {changes} as c inner join ({held}) as s on {same} where {removals}"""
        )
        yield sql, (*params, plan.plan_id)
