"""Finds one person in the stored tables, and removes them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dbt_retl import exact_json
from dbt_retl.errors import ConfigError
from dbt_retl.store.keys import digest, key_spellings, match_condition
from dbt_retl.store.outcomes import BLOCK
from dbt_retl.store.store import COVERS, Condition, Store, marks

_MOST_ROUNDS = 5
_MOST_ROWS = 10_000
_PAIR = "sync_name || ' ' || primary_key"
_KEY = "coalesce(nullif({0}primary_key, ''), {0}match_value)"
"""A row that is invalid for want of a key still holds its person."""
_VALUES = "match_value = null, fields = null, error = null, destination_id = null, receipt = null"


@dataclass
class Trace:
    """What one sync has stored of the person."""

    sync_name: str
    primary_keys: set[str] = field(default_factory=set)
    match_values: set[str] = field(default_factory=set)
    """As JSON objects."""
    changes: int = 0


def _every_row(store: Store) -> str:
    """The name, key, match value and fields in every change and merged record."""
    return f"""
        select p.sync_name, {_KEY.format("c.")} as primary_key, c.match_value, c.fields, 1 as changes
        from {store.table("plan_changes")} as c
        inner join {store.table("latest_plans")} as p on p.plan_id = c.plan_id
        union all
        select y.sync_name, m.primary_key, m.match_value, m.fields, 0 from {store.table("merged_records")} as m
        inner join {store.table("sync_states")} as y on y.state_id = m.state_id"""


def find_traces(store: Store, value: str, names: Collection[str] | None) -> list[Trace]:
    """A row leads to its other match values, and those to the same person in other syncs.

    A value that a row once had may be someone else's by now, so within a sync only the value itself leads to a row.
    Events keep the value that they were sent with, so there every one counts.
    """
    traces: dict[str, Trace] = {}
    keyed_by, events = _kinds_of_syncs(store)

    def is_new(name: str, key: str) -> bool:
        return name not in traces or (name in events and key not in traces[name].primary_keys)

    keys, (matches, patterns) = key_spellings(value), _has_value(store, [value], events)
    where, params = f"primary_key in ({marks(keys)}) or {matches}", [*keys, *patterns]
    for turn in range(_MOST_ROUNDS):
        sql = f"select distinct sync_name, primary_key from ({_every_row(store)}) as stored where {where}"
        rows = [(name, key) for name, key in store.warehouse.fetch(sql, params)[1] if key is not None]
        found = [(name, key) for name, key in rows if (names is None or name in names) and is_new(name, key)]
        if not found:
            break
        if len(found) > _MOST_ROWS:
            raise ConfigError(f"Over {_MOST_ROWS:,} rows have that value, so it names no one person.")
        _add_rows(store, traces, found)
        if turn == 0 and names is None and value.isdigit():
            _check_one_person(value, traces.values(), keyed_by)

        # The next round looks for the same keys in syncs of the same model, and for the match values everywhere.
        alike = [(other, key) for name, key in found for other in keyed_by if keyed_by[other] == keyed_by.get(name)]
        pairs = _pairs(found + alike)
        texts = _telling_values(trace for name, trace in traces.items() if name not in events)
        matches, patterns = _has_value(store, texts, events) if texts else ("false", [])
        where, params = f"{_PAIR} in ({marks(pairs)}) or {matches}", [*pairs, *patterns]
    return sorted(traces.values(), key=lambda trace: trace.sync_name)


def _pairs(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Each sync's name and primary key, as `_PAIR` has them."""
    return [f"{name} {key}" for name, key in rows]


def _add_rows(store: Store, traces: dict[str, Trace], rows: Sequence[tuple[str, str]]) -> None:
    """Adds each row's key to its sync's trace, with the match values that it has had."""
    for name, key in rows:
        traces.setdefault(name, Trace(name)).primary_keys.add(key)
    _, matches = store.warehouse.fetch(
        f"select sync_name, match_value, sum(changes) from ({_every_row(store)}) as stored "
        f"where {_PAIR} in ({marks(rows)}) group by sync_name, match_value",
        _pairs(rows),
    )
    for name, match, changes in matches:
        if match:
            traces[name].match_values.add(match)
        traces[name].changes += int(changes)


def _telling_values(traces: Iterable[Trace]) -> list[str]:
    """A bare number, or a part of a composite value, is too likely to be something else in another sync."""
    return [value for value in single_values(traces) if not value.isdigit()]


def single_values(traces: Iterable[Trace]) -> list[str]:
    """The match values that have only one part."""
    matches = (values_of([match]) for trace in traces for match in trace.match_values)
    return [parts[0] for parts in matches if len(parts) == 1]


def _check_one_person(number: str, traces: Iterable[Trace], keyed_by: Mapping[str, object]) -> None:
    """Each model counts from 1. Two syncs mean one person if they share a model and key, or a match value in words."""
    people: list[tuple[set[object], list[str]]] = []
    for trace in traces:
        signs: set[object] = {text.lower() for text in values_of(trace.match_values) if not text.isdigit()}
        signs.add(keyed_by.get(trace.sync_name, trace.sync_name))
        names = [trace.sync_name]
        for same in [person for person in people if person[0] & signs]:
            people.remove(same)
            signs, names = signs | same[0], names + same[1]
        people.append((signs, names))
    if len(people) > 1:
        groups = "; ".join(sorted(", ".join(sorted(names)) for _, names in people))
        raise ConfigError(
            f"{number} may be someone else in each of these, as their models differ: {groups}. "
            "Give a match value such as an email address, or name the syncs with -s."
        )


def _kinds_of_syncs(store: Store) -> tuple[dict[str, object], set[str]]:
    """Each sync's model and key, as two syncs that share both mean one person by one key. Also which send events."""
    keyed_by: dict[str, object] = {}
    events = set()
    for name, status in store.statuses().items():
        for known in (status.plan, status.state):
            if known and known.record_identity:
                keyed_by[name] = (known.relation, *known.record_identity["primary_key"])
                if known.record_identity["mode"] == "append_only":
                    events.add(name)
    return keyed_by, events


def _has_value(store: Store, values: Sequence[str], events: Collection[str]) -> Condition:
    """An event has a key of its own, and names its person in a field."""
    where, params = match_condition(store, values)
    if events and (texts := [value for value in values if not value.isdigit()]):
        in_fields, patterns = match_condition(store, texts, "fields")
        where += f" or (sync_name in ({marks([*events])}) and ({in_fields}))"
        params += [*events, *patterns]
    return where, params


def values_of(matches: Iterable[str]) -> list[str]:
    return [exact_json.as_text(value) for match in matches for value in exact_json.loads(match).values() if value]


def erase(store: Store, trace: Trace, state_id: str, *, keep_for_delete: bool, events: bool) -> bool:
    """The state must be merged. Returns whether the sync has a record of the person at its destination.

    The changes stay as empty rows, since outcomes count them by position. They go last, as they lead to all else.
    """
    table, execute, keys = store.table, store.warehouse.execute, sorted(trace.primary_keys)
    theirs = f"primary_key in ({marks(keys)})"
    plans = f"plan_id in (select plan_id from {table('latest_plans')} where sync_name = ?)"
    records, record_params = f"{table('merged_records')} where state_id = ? and {theirs}", (state_id, *keys)
    is_there = "present and not (op = 'delete' and status = 'succeeded')"
    _, held = store.warehouse.fetch(f"select record_key, {is_there} from {records}", record_params)
    _erase_outcomes(store, f"c.{plans} and {_KEY.format('c.')} in ({marks(keys)})", (trace.sync_name, *keys))
    # A sync that adopts a state leaves its own behind.
    states = f"(state_id = ? or state_id in (select state_id from {table('latest_plans')} where sync_name = ?))"
    owners = (state_id, trace.sync_name)
    execute(f"delete from {table('observed')} where {states} and {theirs}", (*owners, *keys))
    execute(
        f"delete from {table('merged_records')} where {states} and state_id <> ? and {theirs}",
        (*owners, state_id, *keys),
    )
    _erase_from_errors(store, values_of(trace.match_values), states, owners)

    update = f"update {table('merged_records')} set"
    if events:
        for key, _ in held:
            forgotten = f"record_key = ?, primary_key = null, op = 'forgotten', {_VALUES}"
            execute(
                f"{update} {forgotten} where state_id = ? and record_key = ? and present", (digest(key), state_id, key)
            )
    if keep_for_delete:
        emptied = "fields = null, error = null, attempt_digest = null, status = 'in_doubt', in_doubt = true"
        execute(f"{update} {emptied} where state_id = ? and {theirs}", record_params)
    execute(f"delete from {records}{' and not present' if keep_for_delete else ''}", record_params)

    # A row that took over one of the person's records has their values as its previous ones.
    matches = sorted(trace.match_values) or [""]
    taken_over = f"{plans} and key_contested and coalesce(previous_match, match_value) in ({marks(matches)})"
    execute(
        f"update {table('plan_changes')} set previous_fields = null where {taken_over}", (trace.sync_name, *matches)
    )
    emptied = f"{_VALUES}, record_key = null, primary_key = null, old_keys = null, previous_match = null"
    execute(
        f"update {table('plan_changes')} set op = case when op = 'renamed' then op else 'forgotten' end, {emptied}, "
        f"previous_fields = null, saved_fields = null where {plans} and {_KEY.format('')} in ({marks(keys)})",
        (trace.sync_name, *keys),
    )
    return any(there for _, there in held)


def _erase_from_errors(store: Store, values: Iterable[str], where: str, params: Sequence[str]) -> None:
    """Another row's error can name the person, and a destination may echo an address in lower case."""
    texts = {text for value in values if not value.isdigit() for text in (value, value.lower())}
    for text in sorted(texts, key=len, reverse=True):
        for name in ("run_events", "run_outcomes", "merged_records"):
            store.warehouse.execute(
                f"update {store.table(name)} set error = replace(error, ?, '***') "
                f"where {where} and {store.warehouse.contains('error')}",
                (text, *params, text),
            )


def count_mentions(store: Store, values: Sequence[str]) -> dict[str, int]:
    """By sync, the rows that have one of the values in a field."""
    texts = [value for value in values if not value.isdigit()]
    if not texts:
        return {}
    where, params = match_condition(store, texts, "fields")
    sql = f"select sync_name, count(distinct primary_key) from ({_every_row(store)}) as stored where {where}"
    return {name: int(rows) for name, rows in store.warehouse.fetch(f"{sql} group by sync_name", params)[1]}


def _erase_outcomes(store: Store, where: str, params: Sequence[str]) -> None:
    outcomes = store.table("run_outcomes")
    _, rows = store.warehouse.fetch(
        "select distinct o.plan_id, o.run_id, o.first_seq, o.last_seq, c.seq, o.destination_ids "
        f"from {outcomes} as o inner join {store.table('plan_changes')} as c on {COVERS} where {where} "
        "and coalesce(o.error, o.destination_id, o.destination_ids) is not null",
        params,
    )
    lists: dict[tuple[str, str, int, int], list[str]] = {}
    for *outcome, seq, ids in rows:
        if listed := lists.setdefault(tuple(outcome), ids.split(",") if ids else []):
            listed[seq - outcome[2]] = ""
    for (plan_id, run_id, first, last), listed in lists.items():
        # What several rows share is no one person's.
        own = "error = null, destination_id = null, " if first == last else ""
        store.warehouse.execute(
            f"update {outcomes} set {own}destination_ids = nullif(?, '') "
            f"where plan_id = ? and block = ? and run_id = ? and first_seq = ? and status <> 'sending'",
            (",".join(listed), plan_id, first - first % BLOCK, run_id, first),
        )
