"""The package as a guest in a dbt project."""

import shutil

from integration_tests.fakes.receiver import TELLS_MISSING
from integration_tests.shop import BLOCK, A, B, C


def snapshot(shop):
    tables = shop.sql("select table_name from information_schema.tables where table_schema = 'shop_retl'")
    return {name: shop.audit("*", name) for (name,) in tables}


def test_commands_that_only_read_write_nothing(shop):
    freshness = {"loaded_at_field": "now()", "freshness": {"warn_after": {"count": 1, "period": "day"}}}
    shop.write(
        "models/sources.yml", {"sources": [{"name": "raw", "tables": [{"name": "contacts", "config": freshness}]}]}
    )
    commands = [
        ["parse"],
        ["ls"],
        ["compile"],
        ["docs", "generate"],
        ["show", "-s", "contacts"],
        ["source", "freshness"],
    ]
    for command in [*commands, ["run-operation", "retl_status"]]:
        shop.dbt(*command)
    assert snapshot(shop) == {}
    shop.dbt("build")
    before = snapshot(shop)
    shop.sql("update shop.contacts set plan = 'changed'")
    for command in commands[2:]:
        shop.dbt(*command)
    assert snapshot(shop) == before


def test_one_broken_model_stops_neither_the_other_sync_nor_a_later_hook(shop, receiver):
    shop.write("models/broken.sql", "select nonsense from raw.contacts")
    shop.sync("broken", object="broken")
    shop.write(
        "dbt_packages/later/dbt_project.yml", {"name": "later", "on-run-end": "{{ log('LATER HOOK', info=true) }}"}
    )
    text = shop.dbt("build", code=1).text
    assert text.index("contacts: 3 inserts") < text.rindex("LATER HOOK")
    assert "broken failed" in shop.newest_plan("reason", "broken")[0]
    assert "broken failed" in shop.run(code=1)
    assert set(receiver.tables) == {"contacts"}


def test_a_lone_model_in_a_fresh_schema_works_and_leaves_production_alone(shop, receiver):
    shop.write("models/staged.sql", "select * from raw.contacts")
    shop.write("models/contacts.sql", "select * from {{ ref('staged') }}")
    shop.dbt("run", "-s", "+contacts")
    shop.run()
    assert shop.audit("count(*)", "retl_changelog") == [(3,)]
    shutil.copytree(shop.folder / "target", shop.folder / "state")
    before = snapshot(shop)

    assert "3 inserts" in shop.dbt("run", "-s", "contacts", "-t", "dev", "--defer", "--state", "state")
    assert "does not exist for the target 'dev'" in shop.run("-t", "dev", code=2)
    assert "built for the target 'dev', not 'prod'" in shop.run(code=2)
    assert snapshot(shop) == before
    assert len(receiver.requests) == 1


def test_every_way_of_declaring_a_sync_gives_the_same_plan(shop, receiver):
    (shop.folder / "models/contacts.yml").unlink()
    assert "no model has a `retl` block" in shop.dbt("build")
    assert "No model has a `retl` block" in shop.run(code=2)

    shop.sync("by_config", object="by_config")
    shop.write("models/top.yml", {"models": [{"name": "by_meta", "meta": {"retl": BLOCK | {"object": "by_meta"}}}]})
    shouted = {"Destination": "API", "Object": "shouted", "MODE": "Update Only", "Primary-Key": "ID"}
    shop.sync(
        blocks=shouted
        | {"Options": TELLS_MISSING, "Match": {"Column": "EMAIL", "Field": "email"}, "Fields": {"plan": "Plan"}}
    )
    for name in ("by_config", "by_meta"):
        shop.write(f"models/{name}.sql", "select * from raw.contacts")
    shop.write(
        "models/by_sql.sql",
        f"{{{{ config(meta={ {'retl': BLOCK | {'object': 'by_sql'}} }) }}}} select * from raw.contacts",
    )
    receiver.tables["shouted"] += [{"email": row[1]} for row in (A, B, C)]
    shop.deliver()
    for table in ("by_config", "by_meta", "by_sql", "shouted"):
        assert receiver.values(table=table) == {row[1]: row[2] for row in (A, B, C)}


def test_a_sync_never_has_two_writers(shop, receiver):
    (shop.folder / "models/contacts.sql").unlink()
    for version in (1, 2):
        shop.write(f"models/contacts_v{version}.sql", f"select id, email, 'v{version}' as plan from raw.contacts")
    versioned = {"name": "contacts", "latest_version": 2, "versions": [{"v": 1}, {"v": 2}]}
    shop.write("models/contacts.yml", {"models": [versioned | {"config": {"meta": {"retl": BLOCK}}}]})
    assert len(shop.deliver()) == 3
    assert set(receiver.values().values()) == {"v2"}

    shop.write("dbt_packages/other/dbt_project.yml", {"name": "other"})
    shop.write(
        "dbt_packages/other/models/contacts.sql",
        f"{{{{ config(alias='o', meta={ {'retl': BLOCK} }) }}}} select * from raw.contacts",
    )
    assert "more than one sync has this name" in shop.dbt("build")
    result = shop.run(code=2)
    assert "model.other.contacts" in result and "model.shop.contacts" in result
    assert receiver.sent() == []


def test_the_hook_can_be_kept_off(pg_shop):
    for args, env in (
        (["--vars", "{retl_enabled: false}"], {}),
        (["--vars", "{retl_targets: [dev]}"], {}),
        ([], {"DBT_CLOUD_INVOCATION_CONTEXT": "ci", "DBT_CLOUD_JOB_ID": "4"}),
    ):
        pg_shop.build(*args, env=env)
        assert pg_shop.audit("*", "retl_plans") == []
    assert "does not list the target" in pg_shop.dbt(
        "run-operation", "retl_plan", "--vars", "{retl_targets: dev}", code=1
    )
    assert "3 inserts" in pg_shop.build("--vars", "{retl_targets: [prod]}")


def test_retl_plan_plans_without_building(shop, receiver):
    shop.deliver()
    shop.sql("update shop.contacts set plan = 'team' where id = 1")
    assert "1 update" in shop.dbt("run-operation", "retl_plan", "--args", "{sync: contacts}")
    shop.run()
    assert receiver.sent() == [("update", A[1])]
    assert "unknown sync 'contcts'" in shop.dbt("run-operation", "retl_plan", "--args", "{sync: contcts}", code=1)


def test_a_hook_that_never_finished_is_not_taken_for_no_change(shop, receiver):
    shop.deliver()
    shop.rows((1, A[1], "team"), B, C)
    shop.configure(on_run_end="select nonsense")
    shop.dbt("build", code=1)
    assert "has not finished planning" in shop.run(code=1)
    assert "in sync" not in shop.retl("status")
    shop.configure()
    assert shop.deliver() == [("update", A[1])]


def test_a_view_that_fails_on_being_read_blocks_only_its_own_sync(pg_shop, receiver):
    pg_shop.write(
        "models/a_view.sql",
        "{{ config(materialized='view') }} select id, email, id / (id - 1) as plan from raw.contacts",
    )
    pg_shop.sync("a_view", object="view")
    pg_shop.dbt("build")
    assert "division by zero" in pg_shop.run(code=1)
    assert set(receiver.tables) == {"contacts"}


def test_users_can_ref_the_audit(shop):
    shop.write("models/delivered.sql", "select count(*) as n from {{ ref('dbt_retl', 'retl_changelog') }}")
    shop.deliver()
    shop.build("-s", "delivered")
    assert shop.sql("select n from shop.delivered") == [(3,)]


def test_another_adapter_gets_a_clear_message(pg_shop):
    switches = pg_shop.folder / "dbt_packages/dbt_retl/macros"
    source = switches.resolve()
    switches.unlink()
    shutil.copytree(source, switches)
    path = switches / "hooks/switches.sql"
    path.write_text(path.read_text().replace("('postgres', ", "("))
    assert "the adapter 'postgres' is not supported" in pg_shop.build("-s", "contacts")
    assert "is not supported" in pg_shop.dbt("run-operation", "retl_preview", code=1)
