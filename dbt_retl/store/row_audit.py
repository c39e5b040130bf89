"""What `retl_records`, `retl_changelog` and the newest plan hold of one row.

The views join whole plans before they can filter, which takes seconds in a large sync. So their rules stand here again
for the few changes of one row, and a test holds the two together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dbt_retl.store.lookup import PlanKey, StoredRow, changes_where, in_parts
from dbt_retl.store.outcomes import BLOCK
from dbt_retl.store.rows import PARK_AFTER, UNSEEN_OPS, SyncState, SyncStatus
from dbt_retl.store.store import Store, marks
from dbt_retl.warehouses.base import Row

_UNSEEN = ("renamed", *UNSEEN_OPS)
_WRITES = ("insert", "update", "delete", "clear")
_RECORD = "primary_key match_value status in_doubt parked fields error destination_id run_id updated_at"


class _Attempt(NamedTuple):
    change: Row
    outcome: Row


class RowAudit:
    def __init__(self, store: Store, status: SyncStatus, row: StoredRow) -> None:
        self._store, self._status, self._row = store, status, row
        self._attempts = self._with_outcomes(row.changes)

    def pending(self, rewrites: bool, most: int) -> list[Row]:
        plan_id = self._status.plan and self._status.plan.plan_id
        done = {_place(change) for change, outcome in self._attempts if outcome["done"] and not rewrites}
        planned = [
            change for change in self._row.changes if change["plan_id"] == plan_id and change["op"] not in _UNSEEN
        ]
        changes = sorted((change for change in planned if _place(change) not in done), key=_place)[:most]
        self._read_fields(changes)
        return [_only(change, "plan_id primary_key match_value op error fields previous_fields") for change in changes]

    def attempts(self, most: int) -> list[Row]:
        """Newest first."""
        hidden = ("sending", "in_doubt", "already_delivered")
        shown = [
            each for each in self._attempts if each.outcome["status"] not in hidden and each.change["op"] not in _UNSEEN
        ]
        shown.sort(key=lambda each: (each.outcome["recorded_at"], _change_id(each.change)), reverse=True)
        shown = shown[:most]
        self._read_fields([each.change for each in shown])
        originals = self._originals(shown)
        return [_changelog_row(change, outcome, originals.get(_change_id(change))) for change, outcome in shown]

    def records(self, most: int) -> list[Row]:
        """More than one where rows share the key, or the row has left a record behind. Newest first."""
        if not (state := self._status.state):
            return []
        records = {record["record_key"]: record for record in self._row.merged}
        unmerged = list(self._unmerged(state, self._attempts + self._takeovers(state)))
        records |= {record["record_key"]: record for record in sorted(unmerged, key=lambda record: record["version"])}
        invalid = self._invalid()
        gone = {record["record_key"] for record in invalid}
        current = [
            _as_resent(record, state)
            for key, record in records.items()
            if record["primary_key"] == self._row.primary_key and key not in gone and not record.get("gone")
        ]
        newest = sorted(current + invalid, key=lambda record: record["updated_at"], reverse=True)[:most]
        self._read_fields([record["change"] for record in newest if "change" in record])
        for record in newest:
            record["parked"] = record["attempts"] >= PARK_AFTER
            if "change" in record:
                record["fields"] = record["change"].get(record["fields_in"])
        return [_only(record, _RECORD) for record in newest]

    def _takeovers(self, state: SyncState) -> list[_Attempt]:
        """The attempts of other rows on this row's records."""
        later = set(state.unmerged_plans.split()) - {state.state_id, state.first_plan_id}
        plans = [PlanKey(state.state_id, plan_id) for plan_id in sorted(later)]
        rows = self._row.changes + self._row.merged
        keys = sorted({key for row in rows for key in (row["record_key"], row.get("folded_key")) if key})
        if not (keys and self._row.primary_key):
            return []
        where = f"record_key in ({marks(keys)}) and primary_key <> ?"
        return self._with_outcomes(changes_where(self._store, plans, where, [*keys, self._row.primary_key]))

    def _unmerged(self, state: SyncState, attempts: Sequence[_Attempt]) -> Iterator[Row]:
        results: dict[tuple[str, int], list[Row]] = defaultdict(list)
        for change, outcome in attempts:
            if outcome["status"] != "sending":
                results[_place(change)].append(outcome)
        for change, outcome in attempts:
            if (
                outcome["state_id"] != state.state_id
                or outcome["version"] <= state.merged_through
                or not outcome["changes_state"]
            ):
                continue
            if outcome["done"]:
                yield _confirmed(change, outcome)
            elif (
                (change["op"] in _WRITES or (change["op"] == "renamed" and (outcome["in_doubt"] or change["in_doubt"])))
                and not any(_supersedes(later, outcome) for later in results[_place(change)])
                and not (outcome["status"] == "sending" and self._has_ended(outcome))
            ):
                yield _unconfirmed(change, outcome)

    def _has_ended(self, outcome: Row) -> bool:
        sql = f"select 1 from {self._store.table('run_events')} where state_id = ? and run_id = ? and event = 'ended'"
        return bool(self._store.warehouse.fetch(sql, (outcome["state_id"], outcome["run_id"]))[1])

    def _invalid(self) -> list[Row]:
        """They change no state, so they count only while no later run has passed without them."""
        attempts = [
            (change, outcome)
            for change, outcome in self._attempts
            if outcome["status"] == "invalid" and not outcome["changes_state"]
        ]
        sql = f"select run_id from {self._store.table('run_events')} where state_id = ? and claimed"
        state_id = self._status.state and self._status.state.state_id
        last = self._store.warehouse.fetch(f"{sql} order by started_at desc limit 1", [state_id])[1] if attempts else []
        return [
            _record(change, outcome, "invalid", "previous_fields")
            | {"record_key": change["record_key"], "error": outcome["error"] or change["error"]}
            for change, outcome in attempts
            if last and outcome["run_id"] == last[0][0]
        ]

    def _with_outcomes(self, changes: Sequence[Row]) -> list[_Attempt]:
        outcomes, states = defaultdict(list), _states(changes)
        for places in in_parts(sorted(set(map(_place, changes))) if self._status.state else []):
            covers = (
                f"(plan_id = ? and block = {seq - seq % BLOCK} and {seq} between first_seq and last_seq)"
                for _, seq in places
            )
            where = f"state_id in ({marks(states)}) and ({' or '.join(covers)})"
            sql = f"select * from {self._store.table('run_outcomes')} where {where}"
            for outcome in self._store.warehouse.lookup(sql, [*states, *(plan_id for plan_id, _ in places)]):
                for plan_id, seq in places:
                    if plan_id == outcome["plan_id"] and outcome["first_seq"] <= seq <= outcome["last_seq"]:
                        outcomes[plan_id, seq].append(outcome)
        return [_Attempt(change, outcome) for change in changes for outcome in outcomes[_place(change)]]

    def _read_fields(self, changes: Sequence[Row]) -> None:
        """Adds them to the changes. An old match value shares its place with its row's update."""
        wanted = {(*_place(change), change["record_key"]): change for change in changes if "fields" not in change}
        states = _states(changes)
        for part in in_parts(list(wanted)):
            for row in self._store.warehouse.lookup(
                f"select plan_id, seq, record_key, fields, previous_fields, saved_fields "
                f"from {self._store.table('plan_changes')} where state_id in ({marks(states)}) "
                f"and ({' or '.join(f'(plan_id = ? and seq = {seq})' for _, seq, _ in part)})",
                [*states, *(plan_id for plan_id, _, _ in part)],
            ):
                wanted.get((*_place(row), row["record_key"]), {}).update(row)

    def _originals(self, attempts: Sequence[_Attempt]) -> dict[str, str]:
        """By change, what was read before it: the last reading before it can have landed, or else the first."""
        ids = sorted({_change_id(each.change) for each in attempts})
        states = _states([each.outcome for each in attempts])
        sql = (
            f"select change_id, expected is null as is_sure, recorded_at, found from {self._store.table('observed')} "
            f"where state_id in ({marks(states)}) and change_id in ({marks(ids)}) and kind = 'before'"
        )
        readings = self._store.warehouse.query(f"{sql} order by recorded_at", [*states, *ids]) if ids else []
        first = {row["change_id"]: row["found"] for row in reversed(readings)}
        last_sure = {row["change_id"]: row["found"] for row in readings if row["is_sure"]}
        return first | last_sure


def _only(row: Row, names: str) -> Row:
    return {name: row.get(name) for name in names.split()}


def _states(rows: Sequence[Row]) -> list[str]:
    return sorted({row["state_id"] for row in rows})


def _place(change: Row) -> tuple[str, int]:
    return change["plan_id"], int(change["seq"])


def _change_id(change: Row) -> str:
    return str(change["change_id"] or "{}-{}".format(*_place(change)))


def _destination_id(change: Row, outcome: Row) -> Any:
    listed = outcome["destination_ids"]
    return (listed and listed.split(",")[int(change["seq"] - outcome["first_seq"])]) or outcome["destination_id"]


def _changelog_row(change: Row, outcome: Row, original: str | None) -> Row:
    """`original` is what was read at the destination before the change, if anything was."""
    return {
        **_only(outcome, "recorded_at run_id plan_id status"),
        **_only(change, "primary_key match_value"),
        "change_id": _change_id(change),
        "op": {"drop": "delete", "invalid": None}.get(change["op"], change["op"]),
        "error": outcome["error"] or change["error"],
        "destination_id": _destination_id(change, outcome),
        "fields": change["saved_fields"] or change["fields"],
        "previous_fields": original or (outcome["unchanged"] and change["fields"]) or change["previous_fields"],
    }


def _supersedes(later: Row, outcome: Row) -> bool:
    answers = outcome["status"] == "sending" and (later["done"] or later["run_id"] == outcome["run_id"])
    return bool(later["version"] > outcome["version"] or answers)


def _record(change: Row, outcome: Row, status: str, fields_in: str | None) -> Row:
    """`fields_in` is the column of the change that has the record's fields."""
    return {
        **_only(change, "primary_key match_value"),
        **_only(outcome, "run_id version"),
        "record_key": change["folded_key" if outcome["case_insensitive"] else "record_key"],
        "status": status,
        "in_doubt": status == "in_doubt",
        "attempts": 0,
        "updated_at": outcome["recorded_at"],
        "change": change,
        "fields_in": fields_in,
    }


def _confirmed(change: Row, outcome: Row) -> Row:
    released = change["op"] == "release"
    status = "in_doubt" if outcome["in_doubt"] or (released and change["in_doubt"]) else "succeeded"
    return _record(change, outcome, status, "previous_fields" if released else "fields") | {
        "present": True,
        "gone": change["is_removal"] and not released,
        "destination_id": _destination_id(change, outcome) or change["destination_id"],
    }


def _unconfirmed(change: Row, outcome: Row) -> Row:
    renamed, sending = change["op"] == "renamed", outcome["status"] == "sending"
    existed = change["present"] and (renamed or not outcome["absent"])
    status = "in_doubt" if sending or renamed else outcome["status"]
    return _record(change, outcome, status, "previous_fields" if existed else None) | {
        "present": outcome["in_doubt"] or existed,
        "in_doubt": bool(outcome["in_doubt"] or (change["in_doubt"] and existed)),
        "attempts": 0 if renamed else (change if sending else outcome)["attempts"],
        "error": outcome["error"],
        "destination_id": change["destination_id"] if existed else None,
        "match_value": (existed and change["previous_match"]) or change["match_value"],
    }


def _as_resent(record: Row, state: SyncState) -> Row:
    """`reset --resend` puts every record up to its version in doubt."""
    if record["version"] > state.resend_through:
        return record
    return record | {"attempts": 0} | ({"status": "in_doubt", "in_doubt": True} if record["present"] else {})
