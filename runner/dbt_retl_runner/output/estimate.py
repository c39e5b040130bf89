"""What a plan would cost and change, worked out with no secret and no network."""

from collections import Counter
from collections.abc import Callable, MutableMapping
from contextlib import closing
from math import ceil
from typing import Any, NoReturn, TypeVar

from pydantic import SecretStr

from dbt_retl.api.history import parsed
from dbt_retl.delivery.dispatcher import limits_of
from dbt_retl.destinations.contract import Destination, Limits, Settings
from dbt_retl.destinations.kit import ResourceDestination
from dbt_retl.errors import RetlError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.audit import Audit
from dbt_retl.store.rows import Plan
from dbt_retl.sync.binding import sync_info
from dbt_retl.sync.status import Overview
from dbt_retl.validation import validate
from dbt_retl.warehouses.base import Row
from dbt_retl_runner.output.comparison import differences

COMPARED = 10_000
# The endpoints that a change may go to, the likeliest first.
_ENDPOINTS_OF_MODE = {"append_only": ["append"], "full_refresh": ["refresh"], "update_only": ["update", "upsert"]}
_ENDPOINTS_OF_OP = {
    "insert": ["upsert", "create"],
    "update": ["upsert", "update"],
    "clear": ["update", "upsert"],
    "delete": ["delete"],
}
T = TypeVar("T")


class _NoNetwork(RetlError):
    pass


class _Offline:
    """A destination's context that sends nothing."""

    def __init__(self) -> None:
        self.memo: MutableMapping[str, str] = {}

    def request(self, call: object) -> NoReturn:
        raise _NoNetwork

    def sleep(self, seconds: float) -> NoReturn:
        raise _NoNetwork

    def shared(self, key: str, make: Callable[[], T]) -> T:
        return make()


def _blank(model: type[Settings]) -> Settings:
    required: dict[str, Any] = {
        field.alias or name: SecretStr("") if field.annotation is SecretStr else ""
        for name, field in model.model_fields.items()
        if field.is_required()
    }
    return model.model_construct(**required)


def requests_for(project: ProjectFiles, audit: Audit, view: Overview) -> int | None:
    """The requests that write. None where the sync has no diff, or its destination cannot tell."""
    if not view.plan or not view.pending or view.state == "misconfigured":
        return None
    sizes = audit.pending_sizes(view.plan, view.sync.mode.rewrites) if any(view.pending.values()) else []
    if not sizes:
        return 0
    try:
        with closing(_offline_destination(project, view.sync, view.plan)) as destination:
            batch = _batch_limits(destination, sum(size["changes"] for size in sizes))
            return sum(_requests(size, batch, _endpoint_rows(destination, size["op"])) for size in sizes)
    except Exception:
        # A third party's destination need not work with blank settings.
        return None


def _offline_destination(project: ProjectFiles, sync: Sync, plan: Plan) -> Destination[Any, Any]:
    cls = project.config.destination_class(sync.block.destination)
    options = validate(cls.options_model, sync.block.options, f"{sync.location}, options")
    return cls(_blank(cls.settings_model), options, sync_info(sync, plan.kinds), _Offline())


def _batch_limits(destination: Destination[Any, Any], changes: int) -> Limits:
    try:
        return limits_of(destination, changes)
    except Exception:
        # It would have to sign in to learn whether a bulk API may be used, so assume not.
        return limits_of(destination, 1)


def _endpoint_rows(destination: Destination[Any, Any], op: str) -> int | None:
    """The most rows that one write takes, where its endpoint has a limit of its own."""
    if not isinstance(destination, ResourceDestination):
        return None
    resource = destination.resource
    names = _ENDPOINTS_OF_MODE.get(destination.sync.mode) or _ENDPOINTS_OF_OP[op]
    return next((resource.endpoint_limit(name).rows for name in names if resource.has(name)), None)


def _requests(size: Row, batch: Limits, endpoint_rows: int | None) -> int:
    """For one operation's changes. A batch that is more than its endpoint takes goes in several writes."""
    changes, write_rows = int(size["changes"]), endpoint_rows or batch.rows
    full_batches, rest = divmod(changes, batch.rows)
    by_rows = full_batches * ceil(batch.rows / write_rows) + ceil(rest / write_rows)
    by_bytes = min(changes, ceil(int(size["characters"]) / batch.bytes))
    return max(by_rows, by_bytes)


def changed_fields(audit: Audit, view: Overview) -> tuple[Counter[str], int]:
    """In how many pending updates each field changes, and how many updates were compared."""
    updates = view.pending.get("updates")
    rows = audit.pending_updates(view.plan, updates, COMPARED) if view.plan and updates else []
    return Counter(difference.name for row in rows for difference in differences(parsed(row))), len(rows)
