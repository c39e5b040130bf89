"""One sync's trouble blocks that sync alone. It does not fail the user's build."""

import re
from contextlib import closing

import psycopg2
import pytest
import yaml

from integration_tests.environments import Environment
from integration_tests.processes import until
from integration_tests.shop import REPO, A, B, C, DuckDBHouse, Shop, people

VIEW = "{{ config(materialized='view') }} "
NEIGHBOURS = ("accounts", "users")


def add_neighbours(shop):
    """Healthy syncs of views, one on each side of `contacts` in the order of names."""
    for name in NEIGHBOURS:
        shop.write(f"models/{name}.sql", VIEW + "select * from raw.contacts")
        shop.sync(name, object=name)


def assert_blocked_alone(shop):
    shop.run(code=1)
    assert {table: len(records) for table, records in shop.receiver.tables.items()} == dict.fromkeys(NEIGHBOURS, 3)
    status, reason = shop.newest_plan()
    assert status == "blocked"
    return reason


def test_a_json_value_with_a_nul_does_not_trip_the_search_for_blanked_fields(pg_shop, receiver):
    add_neighbours(pg_shop)
    notes = """(case id when 12 then '{"text": "a\\u0000b"}' else '{}' end)::json as notes"""
    pg_shop.write("models/contacts.sql", f"select *, {notes} from raw.contacts")
    pg_shop.sync(fields=["plan", "notes"])
    pg_shop.deliver(*people(12))
    assert len(pg_shop.deliver(*people(11, "pro"), (12, "user12@example.com", None))) == 36
    assert receiver.values("notes")["user12@example.com"] == {"text": "a\0b"}


def test_a_diff_that_meets_the_statement_timeout_blocks_its_sync_alone(pg_shop):
    add_neighbours(pg_shop)
    pg_shop.write("models/contacts.sql", VIEW + "select * from raw.contacts where pg_sleep(600) is not null")
    pg_shop.dbt("build", env={"PGOPTIONS": "-c statement_timeout=3s"})
    assert "timeout" in assert_blocked_alone(pg_shop)


@pytest.mark.parametrize("cursor", [None, "version"], ids=["plain", "with_a_cursor"])
def test_a_view_that_fails_on_being_read_blocks_its_sync_alone(shop, cursor):
    add_neighbours(shop)
    shop.write("models/contacts.sql", VIEW + "select *, plan::int as version from raw.contacts")
    shop.sync(fields=["version"], cursor=cursor)
    shop.dbt("build")
    assert "contacts" in assert_blocked_alone(shop)


def test_a_model_that_its_own_hook_drops_blocks_its_sync_alone(shop):
    add_neighbours(shop)
    shop.write("models/contacts.sql", "{{ config(post_hook='drop table {{ this }}') }} select * from raw.contacts")
    shop.dbt("build")
    assert "contacts" in assert_blocked_alone(shop)


@pytest.mark.parametrize("hook", ["on-run-start", "on-run-end"])
def test_another_packages_hook_may_leave_a_transaction_open(shop, hook):
    # dbt runs the hooks of packages in the order of their names.
    shop.write("dbt_packages/a_logger/dbt_project.yml", {"name": "a_logger", hook: "{{ a_logger.look() }}"})
    look = "{% macro look() %}{% call statement('look', fetch_result=true) %}select 1{% endcall %}{% endmacro %}"
    shop.write("dbt_packages/a_logger/macros/look.sql", look)
    assert len(shop.deliver()) == 3


def test_two_first_builds_at_once_both_succeed(pg_shop, receiver):
    add_neighbours(pg_shop)
    pg_shop.sql("""
        create schema shop;
        create function wait_for_the_test() returns event_trigger language plpgsql as $$ begin
            perform pg_advisory_xact_lock_shared(7) from pg_event_trigger_ddl_commands()
            where object_identity like '%retl%';
        end $$;
        create event trigger slow_ddl on ddl_command_end execute function wait_for_the_test()""")
    waiting = "select 1 from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    with closing(psycopg2.connect(**pg_shop.house.server.credentials(pg_shop.house.database))) as holder:
        holder.cursor().execute("select pg_advisory_lock(7)")
        builds = [pg_shop.start("dbt", "build", "-s", name, "--target-path", name) for name in NEIGHBOURS]
        until(lambda: len(pg_shop.sql(waiting)) == 2 or not all(build.running() for build in builds))
    for build in builds:
        build.wait(0)
    pg_shop.run("--target-path", NEIGHBOURS[0], *NEIGHBOURS)
    assert len(receiver.sent()) == 6


def test_a_role_that_may_make_no_temporary_tables_syncs(pg_shop):
    database = pg_shop.house.database
    role = f"dbt_{database}"
    pg_shop.sql(f"""
        create role {role} login;
        revoke temporary on database {database} from public;
        grant create on database {database} to {role};
        grant usage on schema raw to {role};
        grant select on raw.contacts to {role}""")
    profiles = yaml.safe_load((pg_shop.folder / "profiles.yml").read_text())
    profiles["shop"]["outputs"]["prod"]["user"] = role
    pg_shop.write("profiles.yml", profiles)
    assert len(pg_shop.deliver()) == 3
    assert pg_shop.deliver((1, A[1], "team"), B, C) == [("update", A[1])]


@pytest.mark.slow
def test_an_unsupported_adapter_gets_one_warning_and_no_plan(tmp_path, receiver):
    shop = Shop(tmp_path, DuckDBHouse(tmp_path), receiver)
    files = {"schemas_and_paths": {"main": str(tmp_path / "main.db")}, "schema_directory": str(tmp_path)}
    output = {"type": "sqlite", "threads": 1, "database": "database", "schema": "main", **files}
    shop.write("profiles.yml", {"shop": {"target": "prod", "outputs": {"prod": output}}})
    shop.write("models/contacts.sql", "select 1 as id, 'a@example.com' as email, 'free' as plan")
    shop.sync(tests={"id": ["unique"]})
    dbt = str(Environment("dbt-sqlite").program("dbt"))
    built = shop.start(dbt, "build").wait(0)
    [warning] = [line for line in built.text.splitlines() if "dbt_retl:" in line]
    assert "sqlite" in warning
    assert [path.name for path in tmp_path.glob("*.db")] == ["main.db"]
    for operation in ("retl_plan", "retl_preview", "retl_status"):
        result = shop.start(dbt, "run-operation", operation).wait()
        assert "No macro named" not in result and "'sqlite' is not supported" in result


def test_a_projects_own_macros_never_stand_in_for_the_packages(shop):
    ours = "".join(path.read_text() for path in (REPO / "macros").rglob("*.sql"))
    names = re.findall(r"\{% macro (\w+)\(", ours)
    theirs = "{% macro NAME() %}{{ exceptions.raise_compiler_error('NAME was called') }}{% endmacro %}\n"
    shop.write("macros/theirs.sql", "".join(theirs.replace("NAME", name) for name in names))
    assert "default__json_field" in names and len(shop.deliver()) == 3
    assert shop.deliver(A, B, (3, C[1], "gold")) == [("update", C[1])]
