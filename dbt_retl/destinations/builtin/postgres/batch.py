"""Applies one batch of changes inside a transaction."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from psycopg2.extensions import cursor as Cursor

from dbt_retl.destinations.builtin.postgres import statements
from dbt_retl.destinations.builtin.postgres.catalog import Table
from dbt_retl.destinations.builtin.postgres.search import Address, Search
from dbt_retl.destinations.builtin.postgres.statements import Refused
from dbt_retl.destinations.builtin.postgres.values import fields_of
from dbt_retl.destinations.changes import Change, Outcome, not_found, rejected, skipped, succeeded
from dbt_retl.destinations.contract import SyncInfo

Found = dict[int, list[Address]]
"""By position in the batch, the records under a change's match value and its former ones."""


class Batch:
    def __init__(self, cursor: Cursor, table: Table, sync: SyncInfo, changes: Sequence[Change]) -> None:
        self._cursor = cursor
        self._table = table
        self._sync = sync
        self._changes = changes
        self._fields = fields_of(table, sync, list(dict.fromkeys([*sync.match, *sync.fields])))
        key = table.id_column()
        # An ID serves to find a row again, which the match value does as well if it holds the ID.
        needed = key and key.name not in sync.match and sync.mode not in ("append_only", "full_refresh")
        self._id = f"to_json(t.{key.sql}) #>> '{{}}'" if key and needed else None
        self._ids: dict[int, str] = {}
        self._failed: dict[int, Outcome] = {}
        self._absent: set[int] = set()
        self._moved = False
        """Some row was found by its ID, so it has another match value by now."""
        self.found_none = True

    def apply(self, presume_new: bool = False) -> list[Outcome]:
        """The outcomes hold once the transaction commits. `presume_new` skips the search for records."""
        if self._changes[0].op == "delete":
            self._delete()
        elif self._sync.mode in ("append_only", "full_refresh"):
            self._append()
        elif presume_new:
            self._insert({n: change.fields_utf8 for n, change in enumerate(self._changes)})
        else:
            self._upsert()
        if not (self._failed or self._absent or self._id):
            return [succeeded(*self._changes)]
        outcomes = list(self._failed.values())
        if self._absent:
            outcomes.append(not_found(*(self._changes[n] for n in sorted(self._absent))))
        done = [n for n in range(len(self._changes)) if n not in self._failed and n not in self._absent]
        if self._id:
            return outcomes + [Outcome((self._changes[n],), "succeeded", None, self._ids[n]) for n in done]
        return [*outcomes, succeeded(*(self._changes[n] for n in done))] if done else outcomes

    def _reject(self, reasons: Refused) -> None:
        self._failed |= {n: rejected(self._changes[n], reason) for n, reason in reasons.items()}

    def _note(self, refused: Refused, ids: dict[int, str]) -> None:
        self._reject(refused)
        self._ids |= ids

    def _find(self, lock: str) -> Found:
        search = Search(self._table, self._fields[: len(self._sync.match)], self._sync.fields)
        hits = search.run(self._cursor, self._changes, [self._id or "null::text"], lock)
        self.found_none = not hits
        found: Found = defaultdict(list)
        matches = Counter(hit[:2] for hit in hits)
        for n, key, address, (id,) in hits:
            self._moved = self._moved or key is None
            if matches[n, key] > 1:
                self._reject({n: f"{matches[n, key]} rows match {key}. Keep one."})
            elif address not in found[n]:
                found[n].append(address)
            self._ids[n] = id
        return {n: known for n, known in found.items() if n not in self._failed}

    def _delete(self) -> None:
        found = self._find("for update of t")
        self._absent = set(range(len(self._changes))) - found.keys() - self._failed.keys()
        if addresses := {address for known in found.values() for address in known}:
            statements.delete(self._cursor, self._table, addresses)

    def _append(self) -> None:
        # Only a unique match can tell a row that landed from an earlier one like it.
        doubted = self._sync.mode == "append_only" and any(change.in_doubt for change in self._changes)
        unique = self._sync.match_is_key or self._table.unique_on(self._sync.match)
        found = self._find("") if doubted and unique else {}
        self._insert({n: c.fields_utf8 for n, c in enumerate(self._changes) if not (n in found and c.in_doubt)})

    def _upsert(self) -> None:
        found = self._find("for no key update of t")
        updates, inserts = [], {}
        for n, change in enumerate(self._changes):
            if n in found and len(found[n]) > 1:
                self._reject({n: f"It cannot be renamed to {change.match_json}: both values have a row."})
            elif n in found:
                updates.append((n, found[n][0], change.fields_utf8))
            elif n in self._failed:
                continue
            elif change.must_exist:
                self._failed[n] = skipped(change)
            else:
                inserts[n] = change.fields_utf8
        # Match columns are set only where they can differ, as a role may have no grant to.
        renames = self._moved or any(change.former_json for change in self._changes)
        fields = [
            f
            for f in self._fields
            if f.name not in self._sync.match or renames or (f.column.folds and f.type.name != "uuid")
        ]
        if updates and fields:
            self._note(*statements.update(self._cursor, self._table, fields, updates, self._id))
        self._insert(inserts)

    def _insert(self, rows: dict[int, bytes]) -> None:
        if rows:
            self._note(*statements.insert(self._cursor, self._table, self._fields, rows, self._id))
