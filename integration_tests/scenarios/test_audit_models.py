"""The audit models' documentation, the queries in docs/audit.md, and the generic tests."""

import json
import re

import yaml

from integration_tests.shop import REPO, A, B, C

DOCS = (REPO / "docs" / "audit.md").read_text()


def outcomes(shop):
    """The status of each audit test in the last dbt command."""
    results = json.loads((shop.folder / "target" / "run_results.json").read_text())["results"]
    return {each["unique_id"].split(".")[2]: each["status"] for each in results if each["unique_id"].startswith("test")}


def audit_test(name, kind, severity="error", **arguments):
    return {f"dbt_retl.{kind}": {"name": name, "arguments": arguments, "config": {"severity": severity}}}


def test_the_documented_columns_and_queries_are_true(pg_shop, receiver):
    shop = pg_shop
    shop.deliver()
    receiver.refuse = lambda change: change["match"]["email"] == B[1] and "no such plan"
    shop.deliver((1, A[1], "pro"), (2, B[1], "gold"), C, code=1)

    nodes = json.loads((shop.folder / "target" / "manifest.json").read_text())["nodes"].values()
    models = [node for node in nodes if node["package_name"] == "dbt_retl" and node["resource_type"] == "model"]
    assert len(models) == 5
    for node in models:
        real = shop.sql(
            "select column_name from information_schema.columns where table_schema = 'shop_retl' "
            f"and table_name = '{node['name']}' order by ordinal_position"
        )
        assert list(node["columns"]) == [name for (name,) in real]
        for described in (node, *node["columns"].values()):
            assert described["description"].endswith("."), described["name"]

    queries = [sql.replace("analytics_retl", "shop_retl") for sql in re.findall(r"```sql\n(--.*?)```", DOCS, re.S)]
    last_runs, errors, history, volume, planned = map(shop.sql, queries)
    assert [row[:2] + row[3:] for row in last_runs] == [("contacts", "failed", 1, 1)]
    assert [(sync, "no such plan" in error, rows) for sync, error, rows in errors] == [("contacts", True, 1)]
    assert [(op, json.loads(new)["plan"]) for _, op, _, _, new in history] == [("update", "pro"), ("insert", "free")]
    assert sum(row[2] for row in volume) == 4
    assert [(key, json.loads(new)["plan"]) for key, _, new in planned] == [("1", "pro"), ("2", "gold")]


def test_the_generic_tests_follow_the_runs(shop, receiver):
    (example,) = (
        yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", DOCS, re.S) if "retl_health" in text
    )
    tests = example["models"][0]["data_tests"]
    for test, name in zip(tests, ("fresh", "clean"), strict=True):
        next(iter(test.values()))["name"] = name
    tests += [
        audit_test("just_now", "retl_sync_is_fresh", sync="Contacts", max_age_hours=0.00001),
        audit_test("misspelt_fresh", "retl_sync_is_fresh", sync="contcats"),
        audit_test("misspelt_clean", "retl_no_failed_rows", sync="contcats"),
    ]
    shop.write("models/retl_health.sql", re.search(r"```sql\n(select[^`]*ref\([^`]*)```", DOCS)[1])
    shop.write("models/retl_health.yml", example)

    def check():
        result = shop.dbt("test", "-s", "tag:retl_audit", code=1)
        assert "unknown sync 'contcats'. Did you mean 'contacts'?" in result
        found = outcomes(shop)
        assert (found["just_now"], found["misspelt_fresh"], found["misspelt_clean"]) == ("fail", "error", "error")
        return found["fresh"], found["clean"]

    shop.build("--exclude", "tag:retl_audit")
    assert check() == ("fail", "fail")
    shop.run("--limit", "1")
    assert check() == ("fail", "pass")
    receiver.refuse = lambda change: change["match"]["email"] == C[1] and "refused"
    shop.run(code=1)
    assert check() == ("fail", "fail")
    receiver.refuse = lambda change: None
    shop.run()
    assert check() == ("pass", "pass")


def test_on_the_synced_model_a_test_may_warn_but_never_locks_the_sync_out(pg_shop, receiver):
    def attach(severity):
        path = pg_shop.folder / "models" / "contacts.yml"
        properties = yaml.safe_load(path.read_text())
        properties["models"][0]["data_tests"] = [audit_test("fresh", "retl_sync_is_fresh", severity, sync="contacts")]
        pg_shop.write("models/contacts.yml", properties)

    attach("error")
    assert "a failure would block the run that mends it. Give it `severity: warn`" in pg_shop.dbt("build", code=1)
    pg_shop.dbt("compile")
    attach("warn")
    pg_shop.build("-s", "contacts")
    assert outcomes(pg_shop) == {"fresh": "warn"}
    pg_shop.run()
    assert len(receiver.sent()) == 3
    pg_shop.build("-s", "contacts")
    assert outcomes(pg_shop) == {"fresh": "pass"}
