"""Binds a sync to its destination."""

import hashlib
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, SecretStr

from dbt_retl.delivery.pacing import Clock, RateLimiter
from dbt_retl.delivery.sender import with_retries
from dbt_retl.delivery.session import Session
from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.contract import Destination, Kind, SyncInfo
from dbt_retl.errors import ConfigError
from dbt_retl.project.config import DestinationTarget
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.project.modes import MODES
from dbt_retl.store.rows import Plan, Run
from dbt_retl.validation import validate


class RateLimiters:
    """One for each destination, however many syncs and runs use it."""

    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock
        self._limiters: dict[tuple[str, str], tuple[DestinationTarget, RateLimiter]] = {}
        self._lock = threading.Lock()

    def of(self, target: DestinationTarget) -> RateLimiter:
        key = (target.name, target.target)
        with self._lock:
            if key not in self._limiters or self._limiters[key][0] != target:
                self._limiters[key] = target, RateLimiter(target.settings, target.cls.limits, self._clock)
            return self._limiters[key][1]


@dataclass(frozen=True)
class Connection:
    """A destination that has said who it is."""

    destination: Destination[Any, Any]
    session: Session
    accounts: list[str]
    """The digest of the account, and then those that earlier releases gave it."""
    case_insensitive: bool
    settings_digest: str

    @classmethod
    def of(cls, target: DestinationTarget, destination: Destination[Any, Any], session: Session) -> Self:
        names = with_retries(session, lambda: [destination.account(), *destination.former_accounts()])
        accounts = [_digest(f"{target.type_name}:{name}") for name in names]
        case_insensitive = with_retries(session, lambda: ignores_case(destination))
        return cls(destination, session, accounts, case_insensitive, settings_digest(target))


def target_of(
    project: ProjectFiles, sync: Sync, plan: Plan | None = None, name: str | None = None
) -> DestinationTarget:
    """That of the target which built the plan. dbt Cloud's `default` names none, so there the runner's counts."""
    try:
        if plan and plan.cloud_job_id:
            listed = project.config.entry(sync.destination)[1].targets
            name = plan.target if plan.target != "default" or "default" in listed else None
        return project.config.destination_target(sync.block.destination, name or project.profile.target)
    except ConfigError as error:
        raise ConfigError(f"{sync.location}: {error}") from None


def sync_info(sync: Sync, kinds: Mapping[str, Kind], run_id: str = "") -> SyncInfo:
    """`kinds` are those of the fields that the warehouse fills, as far as they are known."""
    block = sync.block
    fields: dict[str, Kind] = dict.fromkeys([*(part.field for part in block.matches), *block.sources], "unknown")
    fields |= kinds
    for name, source in block.sources.items():
        if source.variable:
            fields[name] = "instant" if source.variable == "synced_at" else "text"
    unlisted = [part for part in block.matches if part.field not in block.sources]
    excluded = set(map(str.lower, block.exclude))
    return SyncInfo(
        name=sync.name,
        object=block.object,
        mode=block.mode,
        match=tuple(part.field for part in block.matches),
        fields=fields,
        identifiers=tuple(block.identifiers),
        lookups={name: (s.lookup.object, s.lookup.field) for name, s in block.sources.items() if s.lookup},
        clears=block.on_remove == "clear",
        run_id=run_id,
        match_is_key={part.column.lower() for part in block.matches} == set(map(str.lower, block.primary_key)),
        match_only=tuple(part.field for part in unlisted if not block.sends_all or part.column.lower() in excluded),
    )


def new_session(
    target: DestinationTarget,
    limiters: RateLimiters | None = None,
    stop: threading.Event | None = None,
    memo: MutableMapping[str, str] | None = None,
) -> closing[Session]:
    return closing(Session((limiters or RateLimiters()).of(target), stop, memo))


@contextmanager
def opened(
    sync: Sync, target: DestinationTarget, info: SyncInfo, session: Session | None = None
) -> Iterator[Destination[Any, Any]]:
    options = validate(target.cls.options_model, sync.block.options, f"{sync.location}, options")
    with ExitStack() as stack:
        session = session or stack.enter_context(new_session(target))
        yield stack.enter_context(closing(target.cls(target.settings, options, info, session)))


def shape_of(sync: Sync, destination: Destination[Any, Any], run: Run, plan: Plan) -> Shape:
    facts = {
        "run_id": run.run_id,
        "synced_at": run.started_at.isoformat().replace("+00:00", "Z"),
        "sync_name": sync.name,
        "dbt_invocation_id": plan.invocation_id,
    }
    sources = sync.block.sources
    return Shape(
        variables={name: facts[source.variable] for name, source in sources.items() if source.variable},
        set_if_empty=[name for name, source in sources.items() if source.set_if_empty],
        only_changed=sync.mode.on_change != "insert" and (sync.block.send or destination.sends[0]) == "changed",
    )


def ignores_case(destination: Destination[Any, Any]) -> bool:
    # Events are told apart by their primary key, whatever the destination does with match values.
    return not MODES[destination.sync.mode].events and destination.folds_case()


def settings_digest(target: DestinationTarget) -> str:
    return _digest(repr((target.type_name, _revealed(target.settings))))


def _revealed(value: Any) -> Any:
    """Passwords stay out, as a short one could be guessed from the digest."""
    if isinstance(value, BaseModel | dict):
        return [(key, _revealed(item)) for key, item in dict(value).items() if "pass" not in str(key).lower()]
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
