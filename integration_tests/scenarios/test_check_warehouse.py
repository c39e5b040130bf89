"""`dbt-retl check --warehouse`. test_environments.py runs the first test on the emulators."""

import os
import re
import shutil
import signal
import sys
from decimal import Decimal

import pytest
import yaml

from dbt_retl import exact_json
from dbt_retl.warehouses import SUPPORTED
from dbt_retl_runner.warehouse_check.report import compare
from dbt_retl_runner.warehouse_check.samples import FILES, samples_of
from integration_tests.emulators import WAREHOUSE
from integration_tests.processes import until
from integration_tests.shop import REPO
from integration_tests.typed_models import differences_at_the_emulator

STEPS = ["build", "types", "lock", "crash", "changes", "audit", "merge"]
CHECK = "check", "--warehouse"


def schemas(shop):
    if shop.house.name == "bigquery":
        return {dataset.dataset_id for dataset in shop.house.client.list_datasets()}
    return {name.lower() for (name,) in shop.sql("select schema_name from information_schema.schemata")}


def scratch_schemas(shop):
    return [name for name in schemas(shop) if "check" in name]


def statuses(report):
    return {step["name"]: step["status"] for step in report["steps"]}


def differences(report):
    return {each["what"]: each for step in report["steps"] for each in step["comparisons"] if not each["ok"]}


def change_profile(shop, **settings):
    profiles = yaml.safe_load((shop.folder / "profiles.yml").read_text())
    profiles["shop"]["outputs"]["prod"] |= settings
    shop.write("profiles.yml", profiles)


@pytest.fixture
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("temporary")


@pytest.mark.slow
def test_every_step_passes_and_nothing_is_left(shop, temporary):
    lacking = differences_at_the_emulator(WAREHOUSE)
    files = set(shop.folder.iterdir())
    check = shop.start("dbt-retl", *CHECK, "--output", "json", env={"TMPDIR": str(temporary)})
    report = check.wait(timeout=3600).json()
    if WAREHOUSE:
        # BigQuery's analyzer would refuse the diffs of the types that its emulator describes wrongly.
        shop.house.queries.clear()

    assert set(differences(report)) == lacking, check.output()[0]
    assert statuses(report) == dict.fromkeys(STEPS, "ok") | ({"types": "differs"} if lacking else {})
    compared = {each["what"] for each in report["steps"][1]["comparisons"]}
    assert compared >= {sample.type for sample in samples_of(shop.house.name).columns}
    assert check.wait().code == bool(lacking)
    assert scratch_schemas(shop) == list(temporary.iterdir()) == []
    assert {path.name for path in set(shop.folder.iterdir()) - files} == ({"target"} if lacking else set())


@pytest.mark.slow
def test_it_keeps_to_its_own_schema_whatever_the_project_and_environment_say(pg_shop, postgres, receiver):
    shop = pg_shop
    shop.write("macros/names.sql", "{% macro generate_schema_name(custom, node) %}live{% endmacro %}")
    shop.sql("create schema live; create table live._retl_run_events (x int); create table live.contacts (x int)")
    change_profile(shop, user="{{ env_var('DBT_LOGIN') }}")
    shop.sql(f"alter database {shop.house.database} set log_statement = 'all'")
    before, logged = schemas(shop), len(postgres.log())
    env = {"DBT_LOGIN": "retl", "DBT_EMPTY": "true", "DBT_TARGET_PATH": str(shop.folder / "theirs")}

    shown = shop.retl(*CHECK, env=env | {"HTTP_PROXY": receiver.url, "no_proxy": "example.com"})

    statements = postgres.log()[logged:]
    [schema] = re.findall(r"This creates the schema (\w+)", shown.stdout.splitlines()[0])
    assert f'"{schema}"._retl_plan_changes' in statements
    assert not re.search(r'\b(live|shop|shop_retl)"?\.', statements)
    assert re.findall(r"^(\w+): ok", shown.stdout, re.MULTILINE) == STEPS
    assert "ok       numeric(38, 9): 12345678901234567890.123456789" in shown
    assert "ok       the second runner: busy" in shown
    assert schemas(shop) == before
    assert not (shop.folder / "theirs").exists()
    assert receiver.requests == []


@pytest.mark.slow
def test_a_faulty_package_is_found_out_and_one_type_hides_no_other(duckdb_shop, tmp_path_factory):
    copy = tmp_path_factory.mktemp("faulty") / "dbt_retl_runner"
    shutil.copytree(REPO / "runner" / "dbt_retl_runner", copy)
    for name in ("macros", "models"):
        shutil.copytree(REPO / name, copy / "dbt_package" / name)
    shutil.copy(REPO / "dbt_project.yml", copy / "dbt_package")

    def spoil(file, right, wrong):
        text = (copy / file).read_text()
        assert right in text
        (copy / file).write_text(text.replace(right, wrong))

    macros = "dbt_package/macros/warehouses/duckdb.sql"
    spoil(macros, "|| 'Z'", "|| 'z'")
    spoil(macros, "to_base64(", "no_such_function(")
    spoil(macros, r"'\10.'", r"'\1.'")
    spoil("dbt_package/macros/store/audit_sql.sql", "then 'held' else 'ready'", "then 'held' else 'redy'")
    spoil("warehouse_check/warehouses/duckdb.toml", "::uuid", "::no_such_type")
    spoil("warehouse_check/warehouses/duckdb.toml", "'NaN'::double", "1.5::double")
    env = {"PYTHONPATH": os.pathsep.join([str(copy.parent), str(REPO)])}

    check = duckdb_shop.start(sys.executable, "-m", "dbt_retl_runner", *CHECK, "--output", "json", env=env)
    report = check.wait(1, timeout=600).json()

    assert statuses(report) == dict.fromkeys(STEPS, "ok") | {"types": "differs", "audit": "differs"}
    found = {what: each["found"] for what, each in differences(report).items()}
    assert found.keys() == {"timestamptz", "blob", "decimal(1, 1)", "1.5::double", "uuid", "retl_plans"}, found
    assert differences(report)["timestamptz"]["expected"] == '"2031-03-10T07:30:00.12Z"'
    assert found["timestamptz"] == '"2031-03-10T07:30:00.12z"'
    assert "no_such_type" in found["uuid"]
    assert "-.5" in found["decimal(1, 1)"]
    assert "no_such_function" in (duckdb_shop.folder / "target" / "retl_warehouse_check.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_cleans_up_when_it_is_stopped(pg_shop, temporary, stop):
    """Once while dbt is building, and once while a runner is sending."""
    shop = pg_shop
    sending = "select 1 from pg_locks where locktype = 'advisory' and granted and classid = 1919251564 and objsubid = 2"
    check = shop.start("dbt-retl", *CHECK, env={"TMPDIR": str(temporary)})
    if stop == signal.SIGINT:
        until(lambda: scratch_schemas(shop), check.output)
    else:
        until(lambda: "types: ok" in check.output()[0] and shop.sql(sending), check.output)
    check.signal(stop)
    shown = check.wait(1)
    assert "Interrupted. Not tried: " in shown
    assert "The check has removed all that it made." in shown
    assert scratch_schemas(shop) == list(temporary.iterdir()) == []
    assert shop.sql(sending) == []


@pytest.mark.slow
def test_it_says_why_it_failed_and_what_to_drop_by_hand_but_no_secret(pg_shop):
    shop, secret = pg_shop, "hunter2-of-the-warehouse"
    change_profile(shop, password=secret)
    shop.sql(
        "create function refuse() returns event_trigger language plpgsql as "
        f"$$ begin raise insufficient_privilege using message = 'not with {secret}'; end $$; "
        "create event trigger refusing on ddl_command_start when tag in ('CREATE TABLE', 'DROP SCHEMA') "
        "execute function refuse()"
    )

    shown = shop.retl(*CHECK, "--output", "json", code=1)

    report = shown.json()
    assert statuses(report) == dict.fromkeys(STEPS, "not tried") | {"build": "failed"}
    assert "not with ***" in report["steps"][0]["error"]
    assert secret not in shown.text + (shop.folder / "target" / "retl_warehouse_check.log").read_text()
    assert scratch_schemas(shop) == [report["schema"]]
    shop.sql("drop event trigger refusing")
    shop.sql(report["left_behind"].partition("Drop it by hand: ")[2])
    assert scratch_schemas(shop) == []


def test_it_does_not_start_without_a_warehouse_or_with_a_selection(pg_shop):
    assert "syncs of its own" in pg_shop.retl(*CHECK, "contacts", code=2)
    change_profile(pg_shop, dbname="no_such_database")
    refused = pg_shop.retl(*CHECK, code=2)
    assert "cannot connect" in refused and "This creates" not in refused
    change_profile(pg_shop, type="sqlite")
    assert "no check for the type 'sqlite'" in pg_shop.retl(*CHECK, code=2)


def test_each_warehouse_has_sound_samples():
    assert set(FILES) == set(SUPPORTED)
    for warehouse in FILES:
        columns = samples_of(warehouse).columns
        assert len({sample.type for sample in columns}) == len(columns)
        assert "id" not in {sample.field.lower() for sample in columns}
        for sample in columns:
            exact_json.loads(f"[{sample.json}, {sample.null}]")


def test_values_compare_as_json_with_every_digit():
    assert compare("", {"a": Decimal("1.50"), "b": [None]}, {"b": [None], "a": Decimal("1.5")}).ok
    unlike = [(1, True), ([0], [False]), (1, "1"), (Decimal("0.3"), Decimal("0.30000000000000004")), ([1], [1, None])]
    assert [pair for pair in [*unlike, ({"a": None}, {})] if compare("", *pair).ok] == []
