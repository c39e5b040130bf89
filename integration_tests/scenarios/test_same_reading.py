"""The macros and the runner each find syncs and read blocks. One table of cases holds both."""

import json
import re
from dataclasses import asdict

from dbt_retl.errors import ConfigError
from dbt_retl.project.manifest import Manifest
from dbt_retl.project.modes import MODES

BASE = {"destination": "api", "primary_key": "id", "fields": ["plan"]}
READ = {
    "enabled": True,
    "mode": "upsert",
    "key": ["id"],
    "match": {"id": "id"},
    "fields": {"plan": "plan"},
    "flags": [],
}
FAULTY = "faulty"
YES, NO = (True, "true", "Yes", "ON", "t", "y", 1, "1"), (False, "false", "No", "OFF", "f", "n", 0, "0")


def block(**keys):
    return {"retl": BASE | keys}


def flagged(flag):
    return block(enabled=flag, fields={"plan": {"normalize": flag, "skip_nulls": flag}})


FOLDERS = {
    "shared": {f"retl_{key}": value for key, value in (BASE | {"mode": "mirror"}).items()},
    "whole": {"retl_destination": "api", "retl_primary_key": "id", "retl_schema_changes": "all"},
}
# A model, its `meta`, and how each of its syncs differs from READ.
CASES = [
    ("plain", block(), {"plain": {}}),
    ("no_block", {"owner": "retl"}, {}),
    ("declined", {"retl": False}, {}),
    ("text", {"retl": "api"}, {"text": FAULTY}),
    ("two", {"retl": [BASE, BASE | {"name": "second"}]}, {"two": {}, "second": {}}),
    (
        "spelled",
        {"RETL": {"Destination": "api", "Primary-Key": "id", "Fields": "plan", "Mode": "Update Only"}},
        {"spelled": {"mode": "update_only"}},
    ),
    ("empty_values", block(mode=None, match=None, enabled=None), {"empty_values": {}}),
    ("composite", block(primary_key=["a", "b"]), {"composite": {"key": ["a", "b"], "match": {"a": "a", "b": "b"}}}),
    (
        "matched",
        block(match=["a", {"field": "B"}, {"column": "c"}, {"column": "d", "field": "D"}]),
        {"matched": {"match": {"a": "a", "B": "B", "c": "c", "D": "d"}}},
    ),
    (
        "mapped",
        block(fields={"A": "a", "b": None, "C": {"column": "c"}}, identifiers=["d"]),
        {"mapped": {"fields": {"A": "a", "b": "b", "C": "c", "d": "d"}}},
    ),
    ("everything", block(fields="ALL"), {"everything": {"fields": "all"}}),
    ("erasing", block(mode="archive", fields=None), {"erasing": {"mode": "archive", "fields": {}}}),
    ("no_fields", block(fields=None), {"no_fields": FAULTY}),
    ("no_key", block(primary_key=[]), {"no_key": FAULTY}),
    ("unknown_key", block(feilds=["a"]), {"unknown_key": FAULTY}),
    ("unknown_mode", block(mode="merge"), {"unknown_mode": FAULTY}),
    ("bad_limit", block(max_deletes="many"), {"bad_limit": FAULTY}),
    ("bad_name", block(name="a b"), {"a b": FAULTY}),
    ("hashed_constant", block(fields={"a": {"value": 1, "hash": "sha256"}}), {"hashed_constant": FAULTY}),
    ("rival_a", block(name="rival"), {"rival": FAULTY}),
    ("rival_b", block(name="rival", enabled=False), {}),
    ("twice", {"retl": [BASE, BASE]}, {"twice": FAULTY}),
    ("shared/silent", {}, {}),
    ("shared/opted_in", {"retl": True}, {"opted_in": {"mode": "mirror"}}),
    ("shared/overriding", {"retl": {"mode": "upsert"}}, {"overriding": {}}),
    ("whole/taken", {}, {"taken": {"fields": "all"}}),
    ("whole/opted_out", {"retl": False}, {}),
    *((f"yes_{n}", flagged(flag), {f"yes_{n}": {"flags": ["normalize", "skip_nulls"]}}) for n, flag in enumerate(YES)),
    *((f"no_{n}", flagged(flag), {f"no_{n}": {"enabled": False}}) for n, flag in enumerate(NO)),
]
MACRO = """
{% macro read_syncs() %}
    {% set found = [] %}
    {% for sync in dbt_retl.find_syncs(graph.nodes.values()) %}
        {% set problems = sync.problems | list %}
        {% set written = fromjson(dbt_retl.as_json(sync.block, problems)) %}
        {% set spec = none if problems else dbt_retl.parse_block(sync, written, problems) %}
        {% do found.append({'name': sync.name, 'node': sync.node['unique_id'], 'enabled': sync.enabled,
            'spec': none if problems else spec}) %}
    {% endfor %}
    {% do print('READ ' ~ tojson({'syncs': found, 'modes': dbt_retl.modes()})) %}
{% endmacro %}
"""


def reading(enabled, mode, key, match, fields, sends_all):
    return {
        "enabled": enabled,
        "mode": mode,
        "key": list(key),
        "match": {name: source["column"] for name, source in match.items()},
        "fields": "all" if sends_all else {name: source["column"] for name, source in fields.items()},
        "flags": [flag for flag in ("normalize", "skip_nulls") if any(each.get(flag) for each in fields.values())],
    }


def by_macros(sync):
    if (spec := sync["spec"]) is None:
        return FAULTY
    return reading(
        sync["enabled"], spec["mode"]["name"], *map(spec.get, ("primary_key", "match", "fields", "sends_all"))
    )


def by_runner(sync):
    try:
        found = sync.block
    except ConfigError:
        return FAULTY
    assert (found.enabled, MODES[found.mode]) == (sync.enabled, sync.mode)
    match, fields = {part.field: dict(part) for part in found.matches}, {k: dict(v) for k, v in found.sources.items()}
    return reading(sync.enabled, found.mode, found.primary_key, match, fields, found.sends_all)


def test_the_macros_and_the_runner_read_the_same_syncs_and_modes(pg_shop):
    shop = pg_shop
    shop.configure(models={"shop": {name: {"+meta": meta} for name, meta in FOLDERS.items()}})
    for path in [*(path for path, _, _ in CASES), "versioned_v1", "versioned_v2", "versioned_v3"]:
        shop.write(f"models/{path}.sql", "select 1 as id")
    models = [{"name": path.rpartition("/")[2], "config": {"meta": meta}} for path, meta, _ in CASES]
    versions = {"latest_version": 2, "versions": [{"v": 1}, {"v": 2}, {"v": 3}]}
    shop.write(
        "models/contacts.yml", {"models": [*models, {"name": "versioned", "config": {"meta": block()}, **versions}]}
    )
    shop.write("macros/read_syncs.sql", MACRO)
    macros = json.loads(re.search(r"READ (\{.*\})", shop.dbt("run-operation", "read_syncs").text)[1])
    syncs = Manifest.load(shop.folder / "target/manifest.json").syncs

    expected = {name: how if how == FAULTY else READ | how for _, _, found in CASES for name, how in found.items()}
    expected["versioned"] = READ
    assert {sync["name"]: by_macros(sync) for sync in macros["syncs"]} == expected
    assert {sync.name: by_runner(sync) for sync in syncs} == expected
    assert [sync["node"] for sync in macros["syncs"] if sync["name"] == "versioned"] == ["model.shop.versioned.v2"]
    assert [sync.node["unique_id"] for sync in syncs if sync.name == "versioned"] == ["model.shop.versioned.v2"]

    flags = ("writes", "events", "erases", "rewrites")
    assert {name: dict.fromkeys(flags, False) | rules for name, rules in macros["modes"].items()} == {
        name: asdict(rules) | {flag: getattr(rules, flag) for flag in flags} for name, rules in MODES.items()
    }
