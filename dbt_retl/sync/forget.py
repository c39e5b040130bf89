"""Removes one person from all that the package has stored."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.audit import pending_renames
from dbt_retl.store.erasure import Trace, count_mentions, erase, find_traces, single_values, values_of
from dbt_retl.store.keys import digests
from dbt_retl.store.store import Store
from dbt_retl.store.upkeep import merge
from dbt_retl.sync.reset import reset_event
from dbt_retl.sync.run import locked
from dbt_retl.warehouses.model import ModelTable


@dataclass
class Forgotten:
    sync_name: str
    primary_keys: list[str]
    match_values: list[str]
    changes: int
    """How many rows of its plans and changelog hold the person."""
    notes: list[str] = field(default_factory=list)
    """Where the person still is."""


def forget_person(
    project: ProjectFiles, store: Store, value: str, names: Collection[str] | None, dry_run: bool
) -> list[Forgotten]:
    """`names` narrows it to some syncs. By default it covers all, removed ones too."""
    if not value.strip():
        raise ConfigError("Give the primary key or the match value of the person to forget.")
    syncs = {sync.name: sync for sync in project.manifest.syncs}
    renames = {old: new for old, new in pending_renames(store).items() if names is None or new in names}
    names = None if names is None else [*names, *renames]
    if not dry_run:
        for name in renames.values():
            with locked(store, name):
                pass  # Taking the lock completes the rename.
    traces = find_traces(store, value, names)
    found = []
    for trace in traces:
        matches = sorted(set(values_of(trace.match_values)))
        each = Forgotten(trace.sync_name, sorted(trace.primary_keys), matches, trace.changes)
        sync = syncs.get(trace.sync_name)
        if not dry_run:
            each.notes += _erase(store, trace, sync)
        if sync and _is_in_model(project, store, sync, _with_clear(matches, value)):
            each.notes.append(f"The model {sync.model} still has the person, and its next build stores them again.")
        found.append(each)
    if traces and not dry_run:
        _note_mentions(store, traces, found, names)
    return found


def _with_clear(matches: list[str], value: str) -> list[str]:
    """A match value that is stored hashed is in the model as it was typed."""
    return [value if match in digests(value) else match for match in matches]


def _note_mentions(
    store: Store, traces: Sequence[Trace], found: list[Forgotten], names: Collection[str] | None
) -> None:
    """A row such as a deal can name the person in a field. It is not theirs, and erasing it would send it again."""
    by_name = {each.sync_name: each for each in found}
    for name, rows in sorted(count_mentions(store, single_values(traces)).items()):
        if names is None or name in names:
            if name not in by_name:
                found.append(by_name.setdefault(name, Forgotten(name, [], [], 0)))
            by_name[name].notes.append(
                f"{rows:,} other rows name the person in a field, and are kept. Forget each by its primary key."
            )


def _erase(store: Store, trace: Trace, sync: Sync | None) -> list[str]:
    name = trace.sync_name
    with locked(store, name) as status:
        if status.plan and status.plan.blocked_by == "planning" and sync:
            raise RetlError(
                f"a dbt command is planning {name}. Forget again when it has ended, or after the next build."
            )
        if status.state:
            merge(store, {name: status.state})
        state = store.status(name).state
        if state and status.pending_changes:
            # The newest plan may be about to lose a row.
            store.append(reset_event(name, "forget", state))
        events = bool(state and (state.record_identity or {}).get("mode") == "append_only")
        deletes = sync is not None and (sync.mode.on_remove == "delete" or bool(sync.written.get("on_remove")))
        is_there = erase(store, trace, state.state_id if state else "", keep_for_delete=deletes, events=events)
    if not is_there:
        return []
    if deletes:
        return [
            "Its destination still holds the record, so the key and match value are kept to remove it by. "
            "Build and run once the row has left the model, and then forget again."
        ]
    return [f"Its destination still holds {'the events' if events else 'the record'}. Remove that there."]


def _is_in_model(project: ProjectFiles, store: Store, sync: Sync, values: list[str]) -> bool:
    # A model that is not built, or a faulty block, has no rows to speak of.
    with suppress(RetlError):
        table = ModelTable.of_sync(store.warehouse, project.manifest, sync)
        columns = [table.find(part.column) for part in sync.block.matches]
        return bool(values) and table.has_row([column for column in columns if column], values)
    return False
