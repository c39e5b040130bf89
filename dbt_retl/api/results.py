"""What the methods of `Project` return."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeVar

from dbt_retl.alerts.finished import FollowUp
from dbt_retl.errors import RetlError
from dbt_retl.sync.result import SyncResult
from dbt_retl.sync.status import Overview

if TYPE_CHECKING:
    from dbt_retl.check.project import Finding


class _Named(Protocol):
    @property
    def sync_name(self) -> str: ...


class _NamedResult(_Named, Protocol):
    @property
    def ok(self) -> bool: ...


T = TypeVar("T", bound=_Named)
R = TypeVar("R", bound=_NamedResult)


@dataclass
class BySync(Mapping[str, T]):
    """One result for each sync, by its name."""

    syncs: list[T]
    warnings: list[str]

    def __getitem__(self, name: str) -> T:
        return {each.sync_name: each for each in self.syncs}[name]

    def __iter__(self) -> Iterator[str]:
        return (each.sync_name for each in self.syncs)

    def __len__(self) -> int:
        return len(self.syncs)


class Results(BySync[R]):
    """Results that can each have failed."""

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.syncs)


@dataclass
class RunResult(Results[SyncResult]):
    """Each sync's result, by its name."""

    run_id: str
    follow_ups: list[FollowUp] = field(default_factory=list)
    """What became of the post-run actions and alerts."""

    @property
    def failed_actions(self) -> list[FollowUp]:
        return [each for each in self.follow_ups if each.kind == "action" and each.status == "failed"]

    @property
    def ok(self) -> bool:
        return super().ok and not self.failed_actions

    def raise_for_status(self) -> None:
        if not self.ok:
            raise RunFailed(self)


class RunFailed(RetlError):
    def __init__(self, result: RunResult) -> None:
        failed = [each for each in result.syncs if not each.ok]
        causes = [": ".join(filter(None, [each.sync_name, each.status, each.error])) for each in failed]
        super().__init__("\n".join([*causes, *map(str, result.failed_actions)]))
        self.result = result


class PlanResult(Results[Overview]):
    """What a run would find of each sync, by its name."""


@dataclass
class CheckResult:
    syncs: list[str]
    findings: list["Finding"]

    @property
    def ok(self) -> bool:
        return not any(finding.level == "problem" for finding in self.findings)


@dataclass
class SyncReset:
    sync_name: str
    ok: bool
    message: str


class ResetResult(Results[SyncReset]):
    """What became of each sync's reset, by its name."""


@dataclass
class Pruned:
    """How many runs and plans left the audit."""

    sync_name: str
    runs: int
    plans: int
