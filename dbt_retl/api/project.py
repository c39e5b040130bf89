"""`Project`, through which every command and every caller of the Python API goes."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dbt_retl.api.history import RecordHistory, parsed, record_history
from dbt_retl.api.results import BySync, CheckResult, PlanResult, Pruned, ResetResult, Results, RunResult, SyncReset
from dbt_retl.api.run import compare_live, run_and_follow_up
from dbt_retl.api.selection import Selection, chosen, chosen_for_reset, one_sync, terms
from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Manifest, Sync
from dbt_retl.project.selection import select as select_syncs
from dbt_retl.redaction import redact
from dbt_retl.store.store import open_store
from dbt_retl.sync import reset as resets
from dbt_retl.sync.binding import RateLimiters
from dbt_retl.sync.guards import REPLAN, Refused
from dbt_retl.sync.options import RunOptions
from dbt_retl.sync.run import RunContext
from dbt_retl.sync.run_many import SyncEvent
from dbt_retl.sync.status import Overview, overviews, unclaimed_warnings

if TYPE_CHECKING:
    from dbt_retl.api.row_test import RowTestResult
    from dbt_retl.dbt_cloud.builds import Build
    from dbt_retl.suggest.suggestion import Suggestion
    from dbt_retl.sync.drift import DriftResult
    from dbt_retl.sync.forget import Forgotten
    from dbt_retl.sync.health import Health
    from dbt_retl.sync.undo import UndoResult


class Project:
    """A dbt project. Each call reads its files anew, so one object can outlive many builds."""

    def __init__(
        self,
        project_dir: str | Path | None = None,
        *,
        target: str | None = None,
        profiles_dir: str | Path | None = None,
        profile: str | None = None,
        target_path: str | Path | None = None,
        manifest: str | Path | Manifest | None = None,
    ) -> None:
        given = manifest if isinstance(manifest, Manifest) else None
        path = None if isinstance(manifest, Manifest) else manifest
        # As in dbt, a relative target path starts at the project.
        target_folder = None if target_path is None else Path(target_path)
        self._files = ProjectFiles(
            _absolute(project_dir), _absolute(profiles_dir), profile, target, target_folder, _absolute(path), given
        )
        self._limiters = RateLimiters()

    def files(self) -> ProjectFiles:
        """The manifest, profile and retl.yml as they are now."""
        return replace(self._files)

    def syncs(self, select: Selection = (), exclude: Selection = ()) -> list[Sync]:
        """It reads only the manifest, so it is safe while a DAG is parsed."""
        return select_syncs(self.files().manifest, terms(select), terms(exclude))

    def plan(
        self,
        select: Selection = (),
        exclude: Selection = (),
        *,
        samples: int = 0,
        live: bool = False,
        against: str | None = None,
    ) -> PlanResult:
        """What a run would send now, with so many `samples` of each operation. It writes nothing.

        With `live`, it also compares the plans with the destinations' records. With another target to go
        `against`, it shows what that one would send of the models that dbt has just built here.
        """
        files = self.files()
        syncs = chosen(files, select, exclude)
        if against:
            from dbt_retl.sync.against import compare

            if live:
                raise ConfigError("A comparison with another target calls no destination, so it cannot be live.")
            return PlanResult(_with_parsed_samples(compare(files, syncs, against, samples)), [])
        with open_store(files) as store:
            views = _with_parsed_samples(overviews(files, store, syncs, samples))
            if live:
                compare_live(RunContext(files, store, RunOptions(dry_run=True), self._limiters), views)
            return PlanResult(views, unclaimed_warnings(files, store))

    def status(self, select: Selection = (), exclude: Selection = ()) -> "BySync[Health]":
        """Each sync's state and last run, with its problems and what to do about them. It calls no destination."""
        from dbt_retl.sync.health import check_health

        files = self.files()
        syncs = chosen(files, select, exclude)
        with open_store(files) as store:
            return BySync(check_health(files, store, overviews(files, store, syncs)), unclaimed_warnings(files, store))

    def history(
        self, key: str, select: Selection = (), exclude: Selection = (), *, limit: int = 20
    ) -> BySync[RecordHistory]:
        """What each sync knows of the row with this primary key or match value, with its newest `limit` attempts."""
        files = self.files()
        syncs = chosen(files, select, exclude)
        with open_store(files) as store:
            return BySync([record_history(store, view, key, limit) for view in overviews(files, store, syncs)], [])

    def check(
        self, select: Selection = (), exclude: Selection = (), *, offline: bool = False, threads: int = 4
    ) -> CheckResult:
        from dbt_retl.check.project import Check

        files = self.files()
        syncs = chosen(files, select, exclude)
        return CheckResult([sync.name for sync in syncs], Check(files, offline).execute(syncs, threads))

    def run(
        self,
        select: Selection = (),
        exclude: Selection = (),
        *,
        dry_run: bool = False,
        limit: int | None = None,
        approve: str | Iterable[str] = (),
        retry_parked: bool = False,
        baseline: bool = False,
        threads: int = 4,
        triggered_by: str = "manual",
        on_event: Callable[[SyncEvent], None] = lambda event: None,
        cancel: threading.Event | None = None,
        build: "Build | None" = None,
    ) -> RunResult:
        """Sends what is pending. It raises only if nothing could start; the result says how each sync went.

        With a dbt Cloud `build`, it uses that run's manifest and sends only that run's plans.
        """
        if threads < 1 or (limit is not None and limit < 1):
            raise ConfigError("`threads` and `limit` count from 1. To send nothing, pass `dry_run=True`.")
        files = replace(self._files, given_manifest=build.manifest) if build else self.files()
        syncs = (chosen_for_reset if baseline else chosen)(files, select, exclude)
        files.config  # noqa: B018 - a faulty retl.yml is one message, not one for each sync
        options = RunOptions(
            triggered_by, dry_run, limit, frozenset(terms(approve)), retry_parked, baseline, threads=threads
        )
        with open_store(files) as store:
            warnings = []
            if build:
                options = replace(options, expected_plans=build.expected_plans(syncs, store.newest_plans()))
                if others := ", ".join(sync.name for sync in syncs if sync.name not in options.expected_plans):
                    warnings.append(f"The dbt Cloud run {build.run.id} did not build these, so they wait: {others}.")
                syncs = [sync for sync in syncs if sync.name in options.expected_plans]
            result = run_and_follow_up(
                RunContext(files, store, options, self._limiters), syncs, on_event, cancel, build
            )
        result.warnings += warnings
        return result

    def test(self, sync: str, key: str | None = None, *, cancel: threading.Event | None = None) -> "RowTestResult":
        """Really sends one row, by default a sample, and reads the record back."""
        from dbt_retl.api.row_test import RowTestResult, result_of
        from dbt_retl.sync.test_row.send import send_test_row

        files = self.files()
        named = one_sync(files, sync)
        with open_store(files) as store:
            try:
                test, run = send_test_row(files, store, named, key, cancel or threading.Event())
            except Refused as refusal:
                return RowTestResult(named.name, refusal.status, redact(str(refusal)))
        return result_of(test, run, named.block.mode)

    def undo(
        self,
        run_id: str,
        select: Selection = (),
        exclude: Selection = (),
        *,
        delete_created: bool = False,
        dry_run: bool = False,
        cancel: threading.Event | None = None,
    ) -> "Results[UndoResult]":
        """Puts back what a run overwrote, blanked, renamed or deleted. It does not ask: `dry_run` shows the plan."""
        from dbt_retl.sync.undo import undo_run

        files = self.files()
        syncs = chosen(files, select, exclude)
        with open_store(files) as store:
            context = RunContext(files, store, RunOptions(dry_run=dry_run), self._limiters)
            return Results(undo_run(context, syncs, run_id, delete_created, cancel or threading.Event()), [])

    def drift(
        self,
        select: Selection = (),
        exclude: Selection = (),
        *,
        sample: int | None = None,
        repair: bool = False,
        cancel: threading.Event | None = None,
    ) -> "Results[DriftResult]":
        """Reads the records back, and finds those that were edited or are missing. `repair` sends those again."""
        from dbt_retl.sync.drift import check_drift

        if sample is not None and sample < 1:
            raise ConfigError(f"`sample` is {sample}. Give 1 or more.")
        files, stop = self.files(), cancel or threading.Event()
        syncs = chosen(files, select, exclude)
        with open_store(files) as store:
            context = RunContext(files, store, RunOptions(), self._limiters)
            return Results([check_drift(context, sync, sample, repair, stop) for sync in syncs], [])

    def forget(self, value: str, select: Selection = (), *, dry_run: bool = False) -> "BySync[Forgotten]":
        """Removes the person with this primary key or match value from the package's tables. It does not ask."""
        from dbt_retl.sync.forget import forget_person

        files = self.files()
        names = [sync.name for sync in chosen(files, select)] if terms(select) else None
        with open_store(files) as store:
            return BySync(forget_person(files, store, value, names, dry_run), [])

    def suggest(self, model: str, *, destination: str | None = None, object: str | None = None) -> "Suggestion":
        """Proposes a block for the model, from the destination's own list of fields."""
        from dbt_retl.suggest.suggestion import suggest

        return suggest(self.files(), model, destination, object)

    def reset(
        self,
        select: Selection,
        exclude: Selection = (),
        *,
        resend: bool = False,
        accept: bool = False,
        keep_state: bool = False,
        accept_columns: bool = False,
        renamed_from: str | None = None,
        moved_from: str | None = None,
    ) -> ResetResult:
        """Changes what dbt-retl believes a destination holds, in exactly one of these ways. It sends nothing."""
        asked: list[tuple[object, Callable[..., str]]] = [
            (resend, resets.resend),
            (accept, partial(resets.accept, keep_state=keep_state)),
            (accept_columns, resets.accept_columns),
            (renamed_from, partial(resets.adopt, old_name=renamed_from or "")),
            (moved_from, partial(resets.move, schema=moved_from or "")),
        ]
        actions = [action for given, action in asked if given]
        if len(actions) != 1 or (keep_state and not accept):
            raise ConfigError(
                "Give one of resend, accept, accept_columns, renamed_from or moved_from. keep_state goes with accept."
            )
        files = self.files()
        syncs = chosen_for_reset(files, select, exclude)
        if renamed_from and len(syncs) != 1:
            raise ConfigError(f"Exactly one sync can adopt the state of '{renamed_from}'. Select it alone.")
        results = []
        with open_store(files) as store:
            for sync in syncs:
                try:
                    results.append(SyncReset(sync.name, True, f"{actions[0](files, store, sync)} {REPLAN}"))
                except RetlError as error:
                    results.append(SyncReset(sync.name, False, redact(f"not reset: {error}")))
        return ResetResult(results, [])

    def prune(self, select: Selection = (), exclude: Selection = (), *, days: int | None = None) -> BySync[Pruned]:
        """Trims the audit to so many days, by default `retention_days`. What was delivered is not forgotten."""
        if days is not None and days < 0:
            raise ConfigError(f"`days` is {days}. Give 0 or more.")
        files = self.files()
        syncs = chosen(files, select, exclude)
        kept = files.config.file.retention_days if days is None else days
        with open_store(files) as store:
            return BySync([Pruned(sync.name, **resets.prune(store, sync, kept)) for sync in syncs], [])

    def remove_state(self, name: str) -> str:
        """Removes the state and history of a sync that the project no longer has, and says so."""
        files = self.files()
        with open_store(files) as store:
            return resets.forget_sync(files, store, name)


def _with_parsed_samples(views: list[Overview]) -> list[Overview]:
    return [replace(view, samples=list(map(parsed, view.samples))) for view in views]


def _absolute(given: str | Path | None) -> Path | None:
    """So that a later change of directory does not make it another project."""
    return None if given is None else Path(given).absolute()
