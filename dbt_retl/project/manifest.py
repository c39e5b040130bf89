"""The syncs that a dbt manifest declares. It follows the macro `find_syncs`, and tests hold the two together."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dbt_retl.errors import ConfigError
from dbt_retl.project.block import Block
from dbt_retl.project.modes import MODES, ModeRules
from dbt_retl.project.yaml_file import MAX_DEPTH
from dbt_retl.validation import keyword, validate

Node = Mapping[str, Any]


@dataclass(frozen=True)
class Sync:
    name: str
    node: Node
    written: Mapping[str, Any]
    """The block as the user wrote it, with its folders' settings merged in."""
    inherited: frozenset[str] = frozenset()
    """The keys that came from a folder."""
    fault: str | None = None

    @property
    def model(self) -> str:
        return str(self.node["name"])

    @property
    def location(self) -> str:
        path = str(self.node.get("patch_path") or self.node["original_file_path"]).split("://")[-1]
        return f"{path}, model {self.model}" + ("" if self.name == self.model else f", sync {self.name}")

    @property
    def destination(self) -> str:
        return str(self.written.get("destination", ""))

    @property
    def enabled(self) -> bool:
        off = str(self.written.get("enabled")).strip().lower() in ("false", "f", "no", "n", "off", "0", "0.0")
        return self.fault is not None or not off

    @property
    def mode(self) -> ModeRules:
        """It needs no valid block. An unknown mode counts as the default, and `block` refuses it."""
        return next(
            (rules for name, rules in MODES.items() if name == keyword(self.written.get("mode"))), MODES["upsert"]
        )

    @cached_property
    def block(self) -> Block:
        """Raises `ConfigError` if it is faulty, which is this sync's trouble alone."""
        if self.fault:
            raise ConfigError(f"{self.location}: {self.fault}")
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]{0,53}", self.name):
            raise ConfigError(
                f"{self.location}: a sync name has at most 54 letters, digits and underscores. Set such a `name`."
            )
        if _depth(self.written) > MAX_DEPTH:
            raise ConfigError(f"{self.location}: the block is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if self.node["config"].get("materialized") == "ephemeral":
            raise ConfigError(
                f"{self.location}: an ephemeral model has no rows in the warehouse. Make it a view or a table."
            )
        return validate(Block, self.written, self.location)


def _depth(value: Any) -> int:
    if isinstance(value, Mapping | list):
        return 1 + max(map(_depth, value.values() if isinstance(value, Mapping) else value), default=0)
    return 0


class Manifest:
    def __init__(self, content: Mapping[str, Any]) -> None:
        self.nodes: Mapping[str, Node] = content["nodes"]
        self.metadata: Mapping[str, Any] = content["metadata"]
        self.syncs = _find_syncs(self.nodes)

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        try:
            return cls(json.loads(path.read_bytes()))
        except OSError as error:
            raise ConfigError(
                f"{path}: {error.strerror}. Run `dbt build` first, or pass --manifest or --project-dir."
            ) from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ConfigError(f"{path}: not a whole dbt manifest. Run `dbt parse` to write it again.") from None

    @property
    def adapter(self) -> str:
        return str(self.metadata.get("adapter_type", ""))

    @property
    def home(self) -> Node:
        """The audit model beside which the state is stored."""
        if "model.dbt_retl.retl_runs" not in self.nodes:
            raise ConfigError(
                "The manifest has no models of the package dbt_retl. Add it to packages.yml, then run "
                "`dbt deps` and `dbt build`. The manual lists the warehouses that it supports."
            )
        if not self.nodes["model.dbt_retl.retl_runs"].get("relation_name"):
            raise ConfigError(
                "The model retl_runs is ephemeral, so nothing is planned. Leave the models of dbt_retl as views."
            )
        return self.nodes["model.dbt_retl.retl_runs"]


def _find_syncs(nodes: Mapping[str, Node]) -> list[Sync]:
    by_name = defaultdict(list)
    for node in nodes.values():
        if node["resource_type"] in ("model", "seed", "snapshot") and node["package_name"] != "dbt_retl":
            for sync in _syncs_of(node):
                by_name[sync.name.lower()].append(sync)
    return [_sole(by_name[name]) for name in sorted(by_name)]


def _sole(namesakes: list[Sync]) -> Sync:
    # Versions of a model share its block, and the latest one speaks for them.
    latest = [sync for sync in namesakes if str(sync.node.get("version")) == str(sync.node.get("latest_version"))]
    if latest and len({(sync.node["package_name"], sync.model) for sync in namesakes}) == 1:
        namesakes = latest
    if len(namesakes) == 1:
        return namesakes[0]
    models = " and ".join(sorted({sync.node["unique_id"] for sync in namesakes}))
    return replace(namesakes[0], fault=f"more than one sync has this name, in {models}. Give each its own `name`.")


def _syncs_of(node: Node) -> Iterator[Sync]:
    written = {**(node.get("meta") or {}), **(node["config"].get("meta") or {})}
    meta = {keyword(key): value for key, value in written.items()}
    folder = {key[5:]: value for key, value in meta.items() if key.startswith("retl_")}
    whole_folder = keyword(folder.get("schema_changes")) == "all"
    declared = meta.get("retl", whole_folder and node["config"].get("materialized") != "ephemeral")
    if declared is False:
        return
    blocks = [{}] if declared is None or declared is True else declared
    for own in blocks if isinstance(blocks, list) else [blocks]:
        is_mapping = isinstance(own, Mapping)
        keys = {keyword(key): value for key, value in own.items()} if is_mapping else {}
        block = {**({"fields": "all"} if whole_folder else {}), **folder, **keys}
        fault = None if is_mapping else "`retl` must be a mapping of keys to values, or a list of such mappings."
        yield Sync(str(block.get("name") or node["name"]), node, block, frozenset(folder.keys() - keys), fault)
