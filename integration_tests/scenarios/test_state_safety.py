"""Nothing in the user's project silently changes what is stored or sent. It works, or it stops and says why."""

import json
import re
import shlex

import pytest

from integration_tests.fakes.receiver import Receiver
from integration_tests.serving import Hook
from integration_tests.shop import BLOCK, A, B, C

D = (4, "d@example.com", "team")
FOR_ENV = "{% macro generate_schema_name(name, node) %}{{ generate_schema_name_for_env(name, node) }}{% endmacro %}"
WHAT_CHANGED = [("delete", B[1]), ("insert", D[1]), ("insert", D[1])]


def deliver_records_and_events(shop):
    """Afterwards one row has left and one has come, which must lead to WHAT_CHANGED and no more."""
    events = BLOCK | {"name": "events", "object": "events", "mode": "append_only"}
    shop.sync(blocks=[BLOCK | {"name": "contacts", "mode": "mirror"}, events])
    assert len(shop.deliver()) == 6
    shop.rows(A, C, D)


def build_and_run(shop):
    """What the two printed if the syncs stopped, and None if they went on."""
    built, ran = shop.dbt("build"), shop.run(code=None)
    assert ran.code in (0, 1, 2)
    if ran.code == 0:
        return None
    assert shop.receiver.sent() == []
    return ran.text + built.text


def follow_the_remedy(shop, message):
    """Runs the first command in the message that does more than build or look. False if there is none."""
    commands = re.findall(r"`((?:dbt-retl reset|dbt run-operation|alter) [^`]+)`", " ".join(message.split()))
    for command in commands[:1]:
        program, *arguments = shlex.split(command)
        shop.sql(command) if program == "alter" else shop.start(program, *arguments).wait(0)
    return bool(commands)


@pytest.mark.parametrize("cause", ["generate_schema_name_for_env", "schema_config"])
def test_when_the_schema_moves_no_event_is_replayed_and_no_delete_missed(pg_shop, receiver, cause):
    deliver_records_and_events(pg_shop)
    if cause == "schema_config":
        pg_shop.configure(models={"shop": {"+materialized": "table"}, "dbt_retl": {"+schema": "audit"}})
    else:
        pg_shop.write("macros/generate_schema_name.sql", FOR_ENV)
    if message := build_and_run(pg_shop):
        assert "shop_retl" in message
        assert build_and_run(pg_shop), "it stopped only once"
        if not follow_the_remedy(pg_shop, message):
            pg_shop.configure()
            pg_shop.write("macros/generate_schema_name.sql", "")
        assert build_and_run(pg_shop) is None
    assert receiver.sent() == WHAT_CHANGED


def tables_that_are_no_node(shop):
    """What a clean-up macro finds in the schemas that hold models."""
    nodes = json.loads((shop.folder / "target/manifest.json").read_text())["nodes"].values()
    models = {(node["schema"], node["alias"]) for node in nodes if node["resource_type"] == "model"}
    tables = shop.sql("select table_schema, table_name from information_schema.tables where table_type = 'BASE TABLE'")
    return [".".join(table) for table in tables if table[0] in dict(models) and table not in models]


def test_after_a_clean_up_of_stray_tables_the_state_is_there_or_the_syncs_stop(pg_shop, receiver):
    deliver_records_and_events(pg_shop)
    backups = {table: f"raw.backup_{number}" for number, table in enumerate(tables_that_are_no_node(pg_shop))}
    for table, backup in backups.items():
        pg_shop.sql(f"create table {backup} as table {table}; drop table {table} cascade")
    if message := build_and_run(pg_shop):
        assert "shop_retl" in message
        assert build_and_run(pg_shop), "it stopped only once"
        # Only the old tables know which record is to be deleted.
        for table, backup in backups.items():
            pg_shop.sql(f"drop table if exists {table} cascade; create table {table} as table {backup}")
        assert build_and_run(pg_shop) is None
    assert receiver.sent() == WHAT_CHANGED


def test_the_audit_is_current_when_the_project_makes_every_model_a_table(shop):
    shop.configure(models={"+materialized": "table"})
    shop.deliver()
    assert shop.audit("status, inserted", "retl_runs") == [("succeeded", 3)]
    assert len(shop.audit("*", "retl_records")) == len(shop.audit("*", "retl_changelog")) == 3
    assert A[1] in shop.retl("status", "contacts", "--key", "1")


def test_an_alias_macro_loses_no_state(pg_shop, receiver):
    deliver_records_and_events(pg_shop)
    pg_shop.write("macros/alias.sql", "{% macro generate_alias_name(name, node) %}v2_{{ node.name }}{% endmacro %}")
    assert pg_shop.deliver() == WHAT_CHANGED
    assert D[1] in pg_shop.retl("status", "contacts", "--key", "4")


def test_a_manifest_of_dev_neither_resets_dev_nor_alerts_production(pg_shop, receiver):
    with Receiver() as sandbox, Hook() as pager:
        api = {"prod": {"base_url": receiver.url}, "dev": {"base_url": sandbox.url}}
        destinations = {
            "api": {"type": "http", "targets": api},
            "pager": {"type": "http", "targets": {"prod": {"base_url": pager.url}}},
        }
        pg_shop.write("retl.yml", {"destinations": destinations, "alerts": {"notify": ["pager"]}})
        pg_shop.deliver()
        pg_shop.build("-t", "dev")
        pg_shop.run("-t", "dev")
        sandbox.take()

        ran = pg_shop.run("-t", "prod", code=None)
        reset = pg_shop.retl("reset", "contacts", "--resend", "-t", "prod", code=None)
        pg_shop.build("-t", "dev")
        pg_shop.run("-t", "dev")
        assert sandbox.sent() == []
        assert pager.take() == []
        assert all(result.code == 0 or "manifest" in result for result in (ran, reset))
        assert len(pg_shop.deliver()) == (3 if reset.code == 0 else 0)


def test_a_renamed_mirror_model_is_held_before_anything_is_sent(pg_shop, receiver):
    pg_shop.sync(mode="mirror")
    pg_shop.deliver()
    (pg_shop.folder / "models/contacts.yml").unlink()
    (pg_shop.folder / "models/contacts.sql").rename(pg_shop.folder / "models/people.sql")
    pg_shop.sync("people", mode="mirror")
    pg_shop.rows(A, C)
    pg_shop.dbt("build")
    assert "--renamed-from contacts" in " ".join(pg_shop.run(code=1).text.split())
    assert receiver.sent() == []
    pg_shop.retl("reset", "people", "--renamed-from", "contacts")
    assert pg_shop.deliver() == [("delete", B[1])]


def test_a_name_that_changes_only_its_case_resends_nothing_and_misses_no_delete(pg_shop, receiver):
    pg_shop.sync(mode="mirror")
    pg_shop.deliver()
    pg_shop.sync(mode="mirror", name="Contacts")
    pg_shop.rows(A, C)
    if message := build_and_run(pg_shop):
        assert follow_the_remedy(pg_shop, message)
        assert build_and_run(pg_shop) is None
    assert receiver.sent() == [("delete", B[1])]


def test_prune_forgets_each_sync_that_it_is_given(pg_shop):
    blocks = [BLOCK | {"name": name, "object": name} for name in ("one", "two", "kept")]
    pg_shop.sync(blocks=blocks)
    pg_shop.deliver()
    pg_shop.sync(blocks=blocks[2:])
    pg_shop.dbt("build")
    pg_shop.retl("prune", "--forget", "one", "--forget", "two")
    for model in ("retl_records", "retl_runs", "retl_plans", "retl_changelog"):
        assert pg_shop.audit("distinct sync_name", model) == [("kept",)]


def test_prune_trims_the_runs_of_a_sync_that_has_never_sent(pg_shop):
    pg_shop.sync(fields=["no_such_column"])
    assert pg_shop.deliver(code=1) == []
    assert pg_shop.audit("status", "retl_runs") == [("blocked",)]
    pg_shop.retl("prune", "--days", "0")
    assert pg_shop.audit("status", "retl_runs") == []
    pg_shop.sync()
    assert len(pg_shop.deliver()) == 3


def test_check_refuses_the_text_cursor_that_the_build_blocks(pg_shop):
    pg_shop.sync(cursor="plan")
    pg_shop.dbt("build")
    assert pg_shop.newest_plan("status") == ("blocked",)
    assert "cursor" in pg_shop.retl("check", code=1)


def test_after_a_reset_dbt_and_the_runner_both_ask_for_a_new_plan(pg_shop):
    pg_shop.deliver()
    pg_shop.retl("reset", "contacts", "--resend")
    for status in (pg_shop.retl("status", code=None), pg_shop.dbt("run-operation", "retl_status")):
        assert "0 pending" not in status and "in sync" not in status
        assert "dbt build" in status
