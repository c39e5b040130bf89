"""The package on the dbt 2.0 engine, whose Jinja is another implementation."""

import json

import pytest

from integration_tests.shop import A, B, C, DuckDBHouse, PostgresHouse, Shop, people

D = (4, "d@example.com", "team")
ON_1, ON_2 = {"RETL_DBT": "1"}, {"RETL_DBT": "2"}


# DuckDB's driver needs npm.
@pytest.fixture(params=["postgres", pytest.param("duckdb", marks=pytest.mark.slow)])
def shop(request, tmp_path, receiver):
    house = PostgresHouse(request.getfixturevalue("postgres")) if request.param == "postgres" else DuckDBHouse(tmp_path)
    shop = Shop(tmp_path, house, receiver)
    shop.env |= ON_2
    return shop


def last_results(shop):
    results = json.loads((shop.folder / "target/run_results.json").read_text())["results"]
    return {result["unique_id"].split(".")[2]: result["status"] for result in results}


def test_changes_are_planned_previewed_sent_and_audited(shop, receiver):
    shop.sync(mode="mirror", tests={"id": ["unique"]})
    assert shop.deliver() == [("insert", row[1]) for row in (A, B, C)]
    assert json.loads((shop.folder / "target/manifest.json").read_text())["metadata"]["dbt_version"].startswith("2.")
    shop.rows((1, A[1], "pro"), C, D)
    shop.build()
    assert 'plan: "free" -> "pro"' in shop.dbt("run-operation", "retl_preview")
    assert "3 pending" in shop.dbt("run-operation", "retl_status")
    shop.run()
    assert receiver.sent() == [("delete", B[1]), ("insert", D[1]), ("update", A[1])]
    assert shop.audit("inserted, updated, deleted", "retl_runs") == [(1, 1, 1), (3, 0, 0)]
    assert shop.deliver() == []


def test_a_project_with_no_sync_builds(shop):
    (shop.folder / "models/contacts.yml").unlink()
    shop.build()
    assert shop.sql("select count(*) from shop.contacts") == [(3,)]


def test_a_test_that_fails_three_models_upstream_blocks_until_all_below_it_is_rebuilt(shop, receiver):
    shop.write("models/top.sql", "select * from raw.contacts")
    shop.write(
        "models/top.yml", {"models": [{"name": "top", "columns": [{"name": "plan", "data_tests": ["not_null"]}]}]}
    )
    for model, parent in (("upper", "top"), ("lower", "upper"), ("contacts", "lower")):
        shop.write(f"models/{model}.sql", f"select * from {{{{ ref('{parent}') }}}}")
    shop.rows((1, A[1], None), B, C)
    shop.dbt("run")
    shop.dbt("test", code=1)
    assert "not_null_top_plan" in shop.run(code=1)
    shop.rows(A, B, C)
    shop.build("-s", "top", "contacts")
    shop.run(code=1)
    assert receiver.sent() == []
    shop.deliver()
    assert receiver.values()[A[1]] == "free"


@pytest.mark.slow
def test_a_failed_unit_test_blocks(tmp_path, receiver):
    # This engine cannot yet run a unit test on Postgres.
    shop = Shop(tmp_path, DuckDBHouse(tmp_path), receiver)
    shop.env |= ON_2
    shop.write("models/staged.sql", "select * from raw.contacts")
    shop.write("models/contacts.sql", "select * from {{ ref('staged') }}")
    given = [{"input": "ref('staged')", "rows": [{"id": 1}]}]
    unit_test = {"name": "keeps_ids", "model": "contacts", "given": given, "expect": {"rows": [{"id": 2}]}}
    shop.write("models/unit.yml", {"unit_tests": [unit_test]})
    shop.dbt("run")
    shop.dbt("test", code=1)
    assert "keeps_ids" in shop.run(code=1)
    assert receiver.sent() == []


@pytest.mark.slow
def test_nan_two_objects_deep_makes_its_row_invalid(shop, receiver):
    shop.write(
        "models/contacts.sql", "select *, (case id when 1 then 'NaN' else '1' end)::float8 as score from raw.contacts"
    )
    shop.sync(fields={"outer": {"object": {"inner": {"object": {"score": "score"}}}}})
    assert shop.deliver(code=1) == [("insert", B[1]), ("insert", C[1])]
    assert shop.audit("primary_key", "retl_records", "status = 'invalid'") == [("1",)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--sample", "1 day"], {}), (["--sample=1 day"], {}), ([], {"DBT_SAMPLE": "1 day"}), (["--empty"], {})],
    ids=["sample", "sample_in_one_word", "sample_from_the_environment", "empty"],
)
def test_a_partial_build_is_not_sent(shop, receiver, flags, env):
    seen_at = "current_timestamp - (id - 1) * interval '2 days' - interval '1 hour' as seen_at"
    shop.write("models/staged.sql", f"{{{{ config(event_time='seen_at') }}}} select *, {seen_at} from raw.contacts")
    shop.write("models/contacts.sql", "select id, email, plan from {{ ref('staged') }} as staged")
    shop.build(*flags, env=env)
    assert shop.sql("select count(*) < 3 from shop.contacts") == [(True,)]
    assert ("--empty" if "--empty" in flags else "--sample") in shop.run(code=1)
    assert receiver.sent() == []
    assert len(shop.deliver()) == 3


@pytest.mark.slow
def test_a_seed_that_ends_with_a_warning_has_not_failed(shop, receiver):
    shop.write("seeds/people.csv", "id,email,plan\n1,a@example.com,free\n")
    shop.write("seeds/people.yml", {"seeds": [{"name": "people", "config": {"column_types": {"absent": "text"}}}]})
    shop.write("models/contacts.sql", "select * from {{ ref('people') }}")
    shop.build()
    assert last_results(shop)["people"] == "warn"
    shop.run()
    assert receiver.sent() == [("insert", A[1])]


@pytest.mark.slow
def test_a_percentage_is_a_limit_and_a_faulty_one_blocks_only_its_sync(shop, receiver):
    shop.sync(mode="mirror", max_deletes="5%")
    shop.deliver(*people(40))
    assert len(shop.deliver(*people(38))) == 2
    assert shop.deliver(*people(35), code=1) == []
    assert shop.newest_plan("status") == ("held",)
    shop.sync(mode="mirror", max_deletes="many%")
    assert "max_deletes" in shop.build()
    assert "max_deletes" in shop.run(code=None)
    assert receiver.sent() == []


@pytest.mark.slow
def test_the_generic_tests_take_a_fraction_of_an_hour(shop, receiver):
    tests = [
        {"dbt_retl.retl_sync_is_fresh": {"name": "fresh", "arguments": {"sync": "contacts", "max_age_hours": 1.5}}},
        {"dbt_retl.retl_no_failed_rows": {"name": "clean", "arguments": {"sync": "contacts"}}},
    ]
    shop.write("models/health.sql", "select * from {{ ref('dbt_retl', 'retl_runs') }}")
    shop.write("models/health.yml", {"models": [{"name": "health", "data_tests": tests}]})
    shop.build("--exclude", "tag:retl_audit")
    shop.dbt("test", code=1)
    assert [last_results(shop)[name] for name in ("fresh", "clean")] == ["fail", "fail"]
    shop.run()
    shop.dbt("test")
    assert [last_results(shop)[name] for name in ("fresh", "clean")] == ["pass", "pass"]


@pytest.mark.slow
def test_moving_between_dbt_1_and_2_resends_nothing(shop, receiver):
    """The block has booleans, and all that the two engines write differently as JSON."""
    constants = {"on": True, "off": False, "city": "Köln 🚀 <'/>", "tiny": 1.5e-7, "whole": 1.0, "none": None}
    constants |= {"list": [1, "é", True], "mapping": {"z": 1, "ä": {"b": None, "a": 2}}}
    fields = {name: {"value": value} for name, value in constants.items()}
    fields |= {"größe": {"column": "plan", "skip_nulls": True}, "zone": "plan", "🚀": {"object": {"ß": "plan"}}}
    fields |= {"digest": {"column": "USER_ID", "hash": "sha256", "normalize": True}}
    common = {"destination": "api", "primary_key": ["id", "plan"], "enabled": True, "require_tests": False}
    shop.write("models/contacts.sql", 'select *, email as "USER_ID", plan as "Größe" from raw.contacts')
    shop.sync(
        blocks=[
            common | {"name": "mapped", "object": "mapped", "match": "email", "fields": fields, "cursor": "id"},
            common | {"name": "whole", "object": "whole", "match": "email", "mode": "append_only", "fields": "all"},
        ]
    )
    for engine, sent in ((ON_1, 6), (ON_2, 0)):
        shop.env |= engine
        assert len(shop.deliver()) == sent
    assert len(shop.deliver(A, B, C, D)) == 2
    for table in ("mapped", "whole"):
        assert len({tuple(sorted(record)) for record in receiver.records(table)}) == 1
    shop.env |= ON_1
    assert shop.deliver() == []
