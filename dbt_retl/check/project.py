"""Validates a project. It needs no plan and writes nowhere. It goes on past every problem that it can."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from dbt_retl.check.automation import automation_problems
from dbt_retl.check.block import draft_of
from dbt_retl.check.destination import check_destination, setting_problems, setting_warnings
from dbt_retl.check.model import BoundBlock, mapping_problems
from dbt_retl.check.plan import invalid_row_problems, is_diff_of
from dbt_retl.check.settings import CheckedTarget, check_target
from dbt_retl.destinations.contract import Kind
from dbt_retl.destinations.google_auth import GoogleSettings
from dbt_retl.errors import RetlError
from dbt_retl.project.config import Config
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.redaction import redact
from dbt_retl.store.rows import SyncStatus
from dbt_retl.store.store import Store
from dbt_retl.sync import binding, compatibility
from dbt_retl.sync.binding import RateLimiters
from dbt_retl.sync.order import Order
from dbt_retl.sync.sharing import overlap_warnings
from dbt_retl.validation import InvalidInput, keyword, validate
from dbt_retl.warehouses import connect
from dbt_retl.warehouses.base import Warehouse
from dbt_retl.warehouses.model import ModelTable

Level = Literal["problem", "warning", "unchecked"]


@dataclass(frozen=True)
class Finding:
    level: Level
    sync_name: str | None
    """None for what concerns the whole project."""
    message: str


class Findings:
    """Those of one sync, or of the project."""

    def __init__(self, sync: Sync | None = None) -> None:
        self._sync = sync
        self.found: list[Finding] = []

    def add(self, messages: Iterable[str], level: Level = "problem") -> None:
        """Puts the sync's file and model before each."""
        sync = self._sync
        self.add_whole((f"{sync.location}: {message}" if sync else message for message in messages), level)

    def add_whole(self, messages: Iterable[str], level: Level = "problem") -> None:
        """For those that name their file and model already."""
        for message in messages:
            finding = Finding(level, self._sync.name if self._sync else None, redact(message))
            if finding not in self.found:
                self.found.append(finding)

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Ends the step at an error, which becomes a problem."""
        try:
            yield
        except RetlError as error:
            self.add(str(error).splitlines())


class Check:
    def __init__(self, project: ProjectFiles, offline: bool) -> None:
        self.project = project
        self.order = Order(project.manifest.syncs)
        self.limiters = RateLimiters()
        self.offline = offline
        self.config: Config | None = None
        """None if retl.yml cannot be read."""
        self.target = project.target
        """Offline it is None unless asked for, and every target is tried."""
        self.targets: dict[tuple[str, str], CheckedTarget] = {}
        self.warehouse: Warehouse | None = None
        self.store: Store | None = None
        self.statuses: Mapping[str, SyncStatus] = {}
        self._findings = Findings()

    def execute(self, syncs: Sequence[Sync], threads: int = 4) -> list[Finding]:
        with ExitStack() as stack, ThreadPoolExecutor(threads, "retl-check") as pool:
            with self._findings.catching():
                self.project.manifest.home  # noqa: B018
            with self._findings.catching():
                self.config = self.project.config
            if not self.offline:
                with self._findings.catching():
                    self._connect(stack)
            if self.config:
                self._check_file(self.config)
            each = list(pool.map(lambda sync: _SyncCheck(self, sync).execute(), syncs))
        with self._findings.catching():
            said = {finding.message for found in each for finding in found}
            self._findings.add(problem for problem in automation_problems(self.project, syncs) if problem not in said)
        return [finding for found in (self._findings.found, *each) for finding in found]

    def _connect(self, stack: ExitStack) -> None:
        self.target = self.project.profile.target
        self.warehouse = stack.enter_context(connect(self.project.profile))
        # Where there is state, it says which columns of `fields: all` are new or gone.
        self.store = Store(self.warehouse, self.project.manifest.home)
        self.statuses = self.store.statuses()

    def _check_file(self, config: Config) -> None:
        for name, entry in config.file.destinations.items():
            with self._findings.catching():
                config.destination_class(name)
                for target in entry.targets:
                    found = self.targets[name, target] = check_target(config, name, target)
                    self._findings.add(found.problems)
                    if found.unset:
                        settings = ", ".join(".".join(path) for path in found.unset)
                        note = f"{found.where}: {settings}, for want of {', '.join(found.variables)}."
                        self._findings.add([note], "unchecked")


class _SyncCheck:
    def __init__(self, check: Check, sync: Sync) -> None:
        self._check = check
        self._findings = Findings(sync)
        draft = draft_of(sync)
        self._findings.add_whole(draft.problems)
        if sync.name in check.order.problems:
            self._findings.add_whole([check.order.problems[sync.name]])
        self._sync, self._usable, self._unsure = draft.sync or sync, draft.sync is not None, draft.unsure
        # A faulty block may have meant to hash any column.
        self._show_values = not draft.problems
        self._online = not check.offline and sync.name not in check.order.disabled
        self._kinds: Mapping[str, Kind] = {}
        self._case_insensitive = False

    def execute(self) -> list[Finding]:
        findings, check, bound = self._findings, self._check, None
        if not self._usable:
            return findings.found
        if not self._unsure & {"match", "hash"}:
            findings.add(mapping_problems(self._sync.block))
        if self._online and check.warehouse:
            with findings.catching():
                bound = self._bind(check.warehouse)
        elif not check.offline:
            why = check.order.disabled.get(self._sync.name)
            note = f"the model and the destination, as {why}." if why else "columns and keys, without the warehouse."
            findings.add([note], "unchecked")
        if check.config and "destination" not in self._unsure:
            with findings.catching():
                self._check_destination(check.config)
        if bound:
            with findings.catching():
                findings.add(bound.key_problems(self._case_insensitive, self._show_values))
        if bound and check.store and not self._unsure & {"match", "primary_key"}:
            with findings.catching():
                self._check_normalized_keys(check.store)
        if bound and check.store and not self._unsure:
            with findings.catching():
                findings.add(overlap_warnings(check.project, check.store, self._sync), "warning")
        return findings.found

    def _bind(self, warehouse: Warehouse) -> BoundBlock:
        sync, check = self._sync, self._check
        table = ModelTable.of_sync(warehouse, check.project.manifest, sync)
        state = check.statuses.get(sync.name, SyncStatus(sync.name)).state
        bound = BoundBlock(sync, table, (state and state.model_columns) or {}, self._unsure)
        self._findings.add(bound.column_problems())
        self._findings.add(bound.warnings(), "warning")
        self._kinds = bound.kinds()
        return bound

    def _check_normalized_keys(self, store: Store) -> None:
        """Only the macros know the rules, so this goes by what they last planned."""
        sync = self._sync
        rules = sorted({part.normalize for part in sync.block.matches if isinstance(part.normalize, str)})
        if not rules:
            return
        plan = self._check.statuses.get(sync.name, SyncStatus(sync.name)).plan
        if plan and is_diff_of(plan, sync):
            self._findings.add(invalid_row_problems(store, sync, plan, self._show_values))
        else:
            note = (
                f"match values that are blank or the same under `normalize: {', '.join(rules)}`, as there is no plan "
                f"of this block. Run `dbt build -s {sync.model}` first."
            )
            self._findings.add([note], "unchecked")

    @property
    def _all_known(self) -> bool:
        """Whether every field of the sync is known by name."""
        columns_known = bool(self._kinds) and "exclude" not in self._unsure
        return "fields" not in self._unsure and (columns_known or not self._sync.block.sends_all)

    def _check_destination(self, config: Config) -> None:
        findings, wanted = self._findings, self._check.target
        name, entry = config.entry(self._sync.block.destination)
        if not any(name == known for known, _ in self._check.targets):
            findings.add([f"the destination '{name}' cannot be used. Give it a known `type` and a target."])
            return
        cls = config.destination_class(name)
        findings.add(compatibility.declared_problems(self._sync, cls, self._unsure))
        try:
            validate(cls.options_model, self._sync.block.options, f"{self._sync.location}, options")
        except InvalidInput as error:
            findings.add_whole(error.lines)
            self._sync = replace(self._sync, written={**self._sync.written, "options": None})
            self._unsure.add("options")
        if wanted and wanted not in entry.targets and self._sync.name not in self._check.order.disabled:
            config.destination_target(name, wanted)
        for target in [wanted] if wanted in entry.targets else entry.targets:
            self._check_target(self._check.targets[name, str(target)], self._online and target == wanted)

    def _check_target(self, target: CheckedTarget, connects: bool) -> None:
        findings, valid = self._findings, target.destination_target
        if connects and target.unset:
            findings.add(
                f"{target.where}: the environment variable {name} is not set. Export it." for name in target.variables
            )
            connects = False
        if valid is None:
            findings.add(
                [f"the destination's fields and options, without valid settings in {target.where}."], "unchecked"
            )
            return
        if not self._unsure & {"object", "mode", "match", "options", "on_remove"}:
            # A key file is a secret too, and need not be there for a check that does not connect.
            settings = valid.settings
            of_key = settings.key_problems() if isinstance(settings, GoogleSettings) and not connects else []
            problems = setting_problems(self._sync, valid, self._kinds, self._all_known)
            findings.add(problem for problem in problems if problem not in of_key)
            if not {"keyfile", "keyfile_json"} & {keyword(path[0]) for path in target.unset}:
                findings.add(of_key, "unchecked")
            findings.add(setting_warnings(self._sync, valid, self._kinds), "warning")
        if connects and "object" not in self._unsure:
            with binding.new_session(valid, self._check.limiters) as session:
                found = check_destination(self._sync, valid, session, self._kinds, self._unsure, self._all_known)
            findings.add(found.problems)
            findings.add(found.warnings, "warning")
            self._case_insensitive = found.case_insensitive
