"""Proposes a block for a model, from the destination's description of an object."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from dbt_retl.check.block import draft_of
from dbt_retl.check.destination import setting_problems
from dbt_retl.check.model import hashed_columns
from dbt_retl.delivery.sender import with_retries
from dbt_retl.delivery.session import Session
from dbt_retl.destinations.contract import Destination, FieldInfo, Kind, Options, SyncInfo
from dbt_retl.destinations.kit.destination import ResourceDestination
from dbt_retl.destinations.kit.resource import modes_of
from dbt_retl.errors import ConfigError, nearest
from dbt_retl.project.config import DestinationTarget
from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Node, Sync
from dbt_retl.suggest.block import Proposal, primary_key_of, propose
from dbt_retl.suggest.words import words
from dbt_retl.sync import compatibility
from dbt_retl.sync.binding import new_session
from dbt_retl.validation import keyword, validate
from dbt_retl.warehouses import connect
from dbt_retl.warehouses.model import ModelTable


@dataclass
class Suggestion:
    destination: str
    object: str
    objects: Sequence[str] | None = None
    """None where the destination cannot tell."""
    fields: Sequence[FieldInfo] | None = None
    proposal: Proposal | None = None
    """None until an object is chosen."""
    properties: dict[str, Any] = field(default_factory=dict)
    """The model's entry for a properties file, with its other blocks kept."""


def suggest(project: ProjectFiles, model: str, destination: str | None, object: str | None) -> Suggestion:
    node = _node(project, model)
    syncs = [sync for sync in project.manifest.syncs if sync.node["unique_id"] == node["unique_id"]]
    own = _own_sync(syncs, destination, object)
    written = dict(own.written) if own else {}
    name = destination or written.get("destination") or _only_destination(project)
    target = project.config.destination_target(str(name), project.profile.target)
    found = Suggestion(target.name, str(object or written.get("object") or ""))
    written |= {"destination": target.name, **({"object": found.object} if found.object else {})}

    with new_session(target) as session:
        with _bare(target, written, session) as bare:
            found.objects = with_retries(session, bare.objects)
        if found.objects is not None and not found.object:
            return found
        with connect(project.profile) as warehouse:
            columns = ModelTable(warehouse, node, project.manifest.adapter).kinds
        if not own and syncs:
            written = {"name": "_".join(words(f"{node['name']} {target.name} {found.object}"))[:54], **written}
        written["primary_key"] = written.get("primary_key") or _primary_key(node, syncs, columns)
        sync = own or Sync(str(written.get("name", node["name"])), node, {})
        with _bare(target, written, session) as bare:
            written.setdefault("mode", _mode(bare))
        with _bare(target, written, session) as bare:
            found.fields = with_retries(session, bare.describe)

    hashed = {column for other in syncs for column in _hashed(other, columns)}
    found.proposal = propose(replace(sync, written=written), columns, hashed, found.fields, target)
    proposed = replace(sync, written=found.proposal.block)
    found.proposal.notes += compatibility.declared_problems(proposed, target.cls)
    found.proposal.notes += setting_problems(proposed, target, {}, all_known=True)
    found.properties = _properties(node, [*(other for other in syncs if other is not own), proposed], own)
    return found


def _node(project: ProjectFiles, name: str) -> Node:
    nodes = [n for n in project.manifest.nodes.values() if n["resource_type"] in ("model", "seed", "snapshot")]
    named = [node for node in nodes if node["name"].lower() == name.lower()]
    if not named:
        hint = nearest(name, (node["name"] for node in nodes))
        raise ConfigError(f"{project.manifest_file} has no model '{name}'. {hint} If it is new, run `dbt build`.")
    root = project.manifest.metadata.get("project_name")
    node = max(named, key=lambda n: (n["package_name"] == root, n.get("version") == n.get("latest_version")))
    if node["config"].get("materialized") == "ephemeral":
        raise ConfigError(f"The model {name} is ephemeral, so it has no columns to read. Make it a view or a table.")
    return node


def _own_sync(syncs: Sequence[Sync], destination: str | None, object: str | None) -> Sync | None:
    """The model's block that the flags do not contradict. The proposal extends it."""
    asked = {"destination": destination, "object": object}
    fitting = [
        sync
        for sync in syncs
        if all(
            not value or str(sync.written.get(key) or value).lower() == value.lower() for key, value in asked.items()
        )
    ]
    if len(fitting) > 1:
        raise ConfigError(
            f"The model has the syncs {', '.join(sync.name for sync in fitting)}. "
            "Say which with --destination and --object."
        )
    return fitting[0] if fitting else None


def _only_destination(project: ProjectFiles) -> str:
    names = list(project.config.file.destinations)
    if len(names) != 1:
        remedy = f"Pass --destination one of: {', '.join(names)}." if names else "Run `dbt-retl init` first."
        raise ConfigError(f"The model names no destination. {remedy}")
    return names[0]


@contextmanager
def _bare(target: DestinationTarget, written: Mapping[str, Any], session: Session) -> Iterator[Destination[Any, Any]]:
    """The destination of a sync that has no fields yet."""
    options: Options = validate(target.cls.options_model, written.get("options") or {}, "The block's options")
    mode = keyword(written.get("mode"))
    known = next((each for each in target.cls.modes if each == mode), target.cls.modes[0])
    info = SyncInfo("suggest", str(written.get("object") or ""), known, (), {})
    with closing(target.cls(target.settings, options, info, session)) as destination:
        yield destination


def _primary_key(node: Node, syncs: Sequence[Sync], columns: Mapping[str, Kind]) -> Any:
    declared = next((sync.written["primary_key"] for sync in syncs if sync.written.get("primary_key")), None)
    return declared or primary_key_of(node, list(columns))


def _mode(destination: Destination[Any, Any]) -> str:
    """Upsert, unless the object takes only events. A mode that deletes only where there is no other."""
    modes = list(destination.modes)
    if isinstance(destination, ResourceDestination):
        modes = [mode for mode in modes if mode in modes_of(destination.resource.has)] or modes
    return next((mode for mode in ("upsert", "append_only", "update_only") if mode in modes), modes[0])


def _hashed(sync: Sync, columns: Mapping[str, Kind]) -> list[str]:
    draft = draft_of(sync)
    hashed = hashed_columns(draft.sync.block) if draft.sync else set()
    return [column for column in columns if column.lower() in hashed]


def _properties(node: Node, syncs: Sequence[Sync], own: Sync | None) -> dict[str, Any]:
    """What a block has from its folder is left there."""
    blocks = []
    for sync in syncs:
        before = own.written if own and sync is syncs[-1] else sync.written
        blocks.append({k: v for k, v in sync.written.items() if k not in sync.inherited or v != before.get(k)})
    entry = {"name": node["name"], "config": {"meta": {"retl": blocks[0] if len(blocks) == 1 else blocks}}}
    return {f"{node['resource_type']}s": [entry]}
