"""Writes and deletes the records of one object type."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from dbt_retl.destinations.builtin.hubspot.api import Json, Refused, batch, context, errors, reason
from dbt_retl.destinations.builtin.hubspot.associations import RELATED_IDS, Link
from dbt_retl.destinations.builtin.hubspot.objects import LINK, Matches, Objects, keys_of, record_of
from dbt_retl.destinations.builtin.hubspot.values import EMAIL, RECORD_ID
from dbt_retl.destinations.kit import BatchRefused, FieldInfo, Key, Outcome, Record, Row, Values

STAGE = "lifecyclestage"
# https://developers.hubspot.com/changelog/crm-api-write-validation-enforcement
_REQUIRED = "MISSING_REQUIRED_PROPERTY"
# Some accounts refuse to upsert by email at all, and only `create` is documented to name the rows that break a rule.
_NO_UPSERTS = ("non-unique", _REQUIRED, "MISSING_CONDITIONAL_REQUIRED_PROPERTY")


class Records(Objects):
    @cached_property
    def _links(self) -> list[Link]:
        links = [Link(self, name) for name in self.sync.fields if name.startswith(LINK)]
        # Labels come off first, as a link stays while it carries one.
        return sorted(links, key=lambda link: link.label is None)

    def problems(self) -> Iterator[str]:
        if self.object.startswith("/lists/") or self.object.endswith("/lists/"):
            yield "write a list as contacts/lists/<list name>."

    def describe(self) -> list[FieldInfo]:
        return super().describe() + [FieldInfo(link.field) for link in self._links]

    def values_for(self, field: str) -> Values:
        return RELATED_IDS if field.startswith(LINK) else super().values_for(field)

    def key(self, name: str) -> Key:
        # A record's ID cannot change, so a row with a new one means another record.
        return Key(name, case_insensitive=name == EMAIL, on_change="new_record" if name == RECORD_ID else "rename")

    def begin(self) -> None:
        super().begin()
        self._labels = {link.label for link in self._links}
        self._mapped = {name for name in self.sync.fields if name != self.by.name and not name.startswith(LINK)}
        self._always_read = self.by.name == RECORD_ID or self.options.read_first
        self._upserts = not self._always_read
        self._rerouted: set[int] = set()

    def find(self, values: list[str], key: str, fields: Sequence[str]) -> Matches:
        found = self.matches(values, key, [name for name in fields if not name.startswith(LINK)])
        for link in [link for name in fields if name.startswith(LINK) for link in self._links if link.field == name]:
            held = link.read(record.id for _, record in found)
            ids = {id: ";".join(sorted(link.related(held, id))) for id in list(held)}
            found = [(value, Record(r.id, {**r.fields, link.field: ids.get(r.id) or None})) for value, r in found]
        return found

    def prepare(self, row: Row) -> None:
        row.item = {name: value for name, value in row.fields.items() if name in self._mapped}
        # A null that the model has always had is no reason to clear a stage that HubSpot moved.
        if row.item.get(STAGE) == "" and not (row.change.clears or row.previous.get(STAGE)):
            del row.item[STAGE]

    def _by_stored_id(self, row: Row) -> bool:
        """An ordinary update needs no lookup: it goes to the record that the row last wrote to."""
        change = row.change
        if not (change.op == "update" and change.record_id and row.item):
            return False
        changed = change.previous_json not in (None, change.fields_json)
        unsure = change.former_json or change.must_exist or change.found is not None or change.seq in self._rerouted
        return changed and not (unsure or self._always_read)

    def can_upsert(self, row: Row) -> bool:
        # HubSpot's guide rules out partial upserts by email, so a contact that has been read is updated by its ID.
        partial = self.by.name == EMAIL and (row.record or not row.item or not row.fields.keys() >= self._mapped)
        return self._upserts and not (partial or self._by_stored_id(row))

    def needs_lookup(self, row: Row) -> bool:
        return row.change.found is not None or (not self._by_stored_id(row) and super().needs_lookup(row))

    def _aliases(self, row: Row) -> set[str]:
        """The row's values, if they lead to its record only as secondary addresses or merged IDs."""
        if row.record is None:
            return set()
        own, *others = keys_of(row.record, self.by)
        keys = {self.by.convert(match[self.by.name]) for match in row.change.known_as()}
        return set() if own in keys else keys.intersection(others)

    def review(self, row: Row) -> Outcome | None:
        if row.change.op != "delete" and (aliases := self._aliases(row)) and row.key not in aliases:
            return self._not_its_own(row, "Change")
        return None

    def _not_its_own(self, row: Row, verb: str) -> Outcome:
        return row.rejected(
            f"The row's {self.by.name} is a secondary or merged one of record {row.id}, which may stand for "
            f"another row too, so the record was left alone. {verb} it in HubSpot, then `dbt-retl retry`."
        )

    def delete(self, rows: list[Row]) -> list[Outcome]:
        ids = {row.id for row in rows if not self._aliases(row)}
        if ids and (failures := batch(self.http, self.path, "archive", [{"id": id} for id in sorted(ids)])[1]):
            raise BatchRefused(reason(*failures))
        return [row.succeeded() if row.id in ids else self._not_its_own(row, "Remove") for row in rows]

    def upsert(self, rows: list[Row]) -> Iterator[Outcome]:
        return self._write("upsert", rows, {row: {"id": row.key, "idProperty": self.by.name} for row in rows})

    def update(self, rows: list[Row]) -> Iterator[Outcome]:
        targets = {row: {"id": row.id or row.change.record_id} for row in rows if row.item or self._renames(row)}
        return self._write("update", rows, targets)

    def create(self, rows: list[Row]) -> Iterator[Outcome]:
        if self.by.name == RECORD_ID:
            return (row.rejected(f"No record has the ID {row.key}, and HubSpot chooses new IDs.") for row in rows)
        return self._write("create", rows, {row: {"associations": []} for row in rows})

    def _renames(self, row: Row) -> bool:
        return row.old_key is not None and not self._aliases(row)

    def _write(self, verb: str, rows: list[Row], targets: Mapping[Row, Json]) -> Iterator[Outcome]:
        try:
            written, refused, unattributed = self._send(verb, targets) if targets else ({}, {}, [])
        except Refused as refusal:
            written, refused, unattributed = {}, {}, [refusal.reply.json()]
        if verb == "upsert" and any(sign in str(unattributed) for sign in _NO_UPSERTS):
            self._upserts = False
        written |= {row: row.id for row in rows if row not in targets}
        # Nothing is yielded before these steps, so that the rows are in doubt if one is cut off.
        unfinished = self._move_stages_back(written)
        for link in self._links:
            unfinished |= link.apply(written, self._labels)
        again, unexplained = [], False
        for row in rows:
            if row in written:
                yield row.rejected(unfinished[row], in_doubt=True) if row in unfinished else row.succeeded(written[row])
            elif (verb == "update" and not row.record) or (verb == "upsert" and not self._upserts):
                again.append(row.change)
            elif error := refused.get(row) or (verb == "create" and _lacks(row, unattributed)):
                yield row.rejected(error)
            else:
                unexplained = bool(unattributed)
        if again:
            # The stored ID may be stale, or upserts are refused, so these rows now go by what a lookup finds.
            self._rerouted.update(change.seq for change in again)
            yield from self.destination.send(again)
        if unexplained:
            raise BatchRefused(reason(*unattributed))

    def _send(self, verb: str, targets: Mapping[Row, Json]) -> tuple[dict[Row, str], dict[Row, str], list[Json]]:
        """The written rows with their IDs, the refused ones with their reasons, and the errors that name no row."""
        by, traced, inputs = self.by, {str(row.change.seq): row for row in targets}, []
        for trace, row in traced.items():
            # A secondary address among the properties might replace the contact's primary one.
            keyed = by.name != RECORD_ID and (by.name != EMAIL or verb == "create" or self._renames(row))
            properties = row.item | {by.name: row.key} if keyed else row.item
            inputs.append({**targets[row], "properties": properties, "objectWriteTraceId": trace})
        results, failures = batch(self.http, self.path, verb, inputs)
        named = {by.folded(targets[row].get("id", row.key)): row for row in targets}
        refused: dict[Row, str] = {}
        unattributed, written, unmatched_ids = [], {}, set()
        for error in failures:
            blamed = [traced[each] for each in context(error, "objectWriteTraceId") if each in traced]
            blamed = blamed or [named[name] for name in map(by.folded, context(error, "ids")) if name in named]
            refused |= dict.fromkeys(blamed, reason(error))
            unattributed += [] if blamed else [error]
        for result in results:
            id, owner = str(result["id"]), traced.get(result.get("objectWriteTraceId", ""))
            if not (owner := owner or named.get(id if verb == "update" else keys_of(record_of(result), by)[0])):
                unmatched_ids.add(id)
            elif owner not in refused:
                written[owner] = id
        if unmatched_ids:
            # Results need hold neither trace ID nor key, so ask whose they are.
            left = {row.key: row for row in targets if row not in written and row not in refused}
            written |= {
                left[key]: each.id for key, each in self.matches(list(left), by.name) if each.id in unmatched_ids
            }
        failed = targets.keys() - written.keys() - refused.keys()
        if len(failed) == len(unattributed) and len(set(map(reason, unattributed))) == 1:
            return written, refused | dict.fromkeys(failed, reason(*unattributed)), []
        return written, refused, unattributed

    def _move_stages_back(self, written: Mapping[Row, str]) -> dict[Row, str]:
        """HubSpot accepts an earlier lifecycle stage and ignores it, unless the stage is cleared first."""
        convert = self.values_for(STAGE).convert
        staged = (row for row in written if row.item.get(STAGE) and STAGE in row.previous)
        moved = {row: written[row] for row in staged if convert(row.previous[STAGE], "unknown") != row.item[STAGE]}
        if not moved:
            return {}
        wanted = {id: row.item[STAGE] for row, id in moved.items()}
        later = {id: stage for id, stage in self._stages(list(wanted)).items() if stage not in (None, wanted[id])}
        self._set_stages(dict.fromkeys(later, ""))
        causes = self._set_stages({id: wanted[id] for id in later})
        now = self._stages(list(later))
        self._set_stages({id: later[id] for id in now if not now[id]})
        return {
            row: f"HubSpot did not take the {STAGE} '{wanted[id]}' in place of '{later[id]}'. {causes}".strip()
            for row, id in moved.items()
            if id in later and now.get(id) != wanted[id]
        }

    def _stages(self, ids: list[str]) -> dict[str, str | None]:
        return {id: record.fields.get(STAGE) for id, record in self.matches(ids, RECORD_ID, [STAGE])}

    def _set_stages(self, stages: Mapping[str, str | None]) -> str:
        """Returns why any were refused. One refusal must not leave the other records blank."""
        inputs = [{"id": id, "properties": {STAGE: stage}} for id, stage in stages.items()]
        try:
            return reason(*batch(self.http, self.path, "update", inputs)[1]) if inputs else ""
        except BatchRefused as refusal:
            return str(refusal) if len(stages) == 1 else max([self._set_stages({id: stages[id]}) for id in stages])


def _lacks(row: Row, failures: list[Json]) -> str:
    """The errors about required properties that a new record has no value for."""
    required = [each for failure in failures for each in (failure, *errors(failure)) if each.get("code") == _REQUIRED]
    return reason(*(each for each in required if not all(map(row.fields.get, context(each, "propertyName")))))
