"""What is particular to Snowflake and BigQuery. test_environments.py runs this file, with RETL_WAREHOUSE set."""

import json
import re
import signal
import sys
import threading
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.store import open_store
from integration_tests.emulators import WAREHOUSE, googlesql
from integration_tests.fakes.server import Response
from integration_tests.format_1.load import LoadedStore
from integration_tests.format_1.project import BUILDS, Services
from integration_tests.processes import until
from integration_tests.scenarios.test_upgrade import ONLY_MIGRATE, assert_goes_on_as_the_release_did
from integration_tests.shop import BLOCK, A, B, C, people
from integration_tests.typed_models import BIGQUERY_FIELDS

# The figures in docs/warehouses.md: statements on Snowflake and jobs on BigQuery, as (once, each sync).
COSTS = {
    "snowflake": {"plan": (10, 4), "run": (6, 4), "idle run": (2, 0), "run with upkeep": (10, 4)},
    "bigquery": {"plan": (8, 1), "run": (5, 4), "idle run": (2, 0), "run with upkeep": (10, 4)},
}
# A run reads the statuses again once they are ten seconds old, so its count would depend on the emulator's speed.
RUN_WITHOUT_REREADS = """
from dbt_retl.store import store
from dbt_retl_runner.cli import cli
store._STATUS_SECONDS = float("inf")
cli(["run"])
"""


def only_on(name):
    return pytest.mark.skipif(name != WAREHOUSE, reason=f"only {name} has this")


def cost(shop, command, *args):
    """The statements that a command sends, less its checkpoints: outcomes, and renewals of the lease."""
    shop.house.take()
    command(*args)
    sent = shop.house.take()
    claims = [sql for sql in sent if re.match(r"insert into \S+_retl_leases", sql)]
    return claims[:1] + [sql for sql in sent if not re.match(r"insert into \S+_retl_(run_outcomes|leases)", sql)]


@pytest.mark.parametrize(("syncs", "rows"), [(1, 1200), (3, 3)])
def test_statements_grow_with_syncs_and_not_with_rows(shop, receiver, syncs, rows):
    def assert_within(name, command, *args):
        sent, (once, each) = cost(shop, command, *args), COSTS[WAREHOUSE][name]
        assert len(sent) <= once + each * syncs, "\n".join([name, *(sql[:120] for sql in sent)])
        return "\n".join(sent)

    def run():
        shop.start(sys.executable, "-c", RUN_WITHOUT_REREADS).wait(0)

    shop.sync(blocks=[BLOCK | {"name": f"sync_{n}", "object": f"object_{n}"} for n in range(syncs)])
    shop.rows(*people(rows, "first_payload"))
    shop.dbt("build")
    assert_within("run", run)
    assert len(receiver.take()) == syncs * rows
    copies = {table: str(stored).count("first_payload") for table, stored in shop.stored().items()}
    assert {table: count for table, count in copies.items() if count} == {"plan_changes": syncs * rows}

    assert_within("plan", shop.dbt, "run-operation", "retl_plan")
    receiver.requests.clear()
    assert_within("idle run", run)
    assert receiver.requests == []

    shop.age(24 * 400)
    upkeep = ""
    for plan in ("second", "third"):
        shop.rows(*people(rows, plan))
        shop.dbt("build")
        upkeep += assert_within("run with upkeep", run)
        assert len(receiver.take()) == syncs * rows
    assert re.search(r"insert into \S+_retl_merged_records", upkeep)
    assert re.search(r"delete from \S+_retl_plan_events", upkeep)
    assert shop.deliver() == []


def test_state_is_permanent_and_clustered_and_queries_are_tagged(shop):
    shop.dbt("build")
    planning = "\n".join(shop.house.take())
    first = len(shop.house.queries)
    shop.run()
    made = dict(re.findall(r"create table if not exists \S+_retl_(\w+) (.*)", planning))
    assert all("cluster by" in made[name] for name in ("plan_changes", "run_outcomes", "merged_records"))
    if WAREHOUSE == "snowflake":
        assert "transient" not in "".join(made.values())
        assert re.search(r"set query_tag = 'dbt_retl'[^;]*;?\s*insert into \S+_retl_plan_changes", planning)
        assert shop.house.logins()[-1]["QUERY_TAG"] == "dbt_retl"
    else:
        assert len(re.findall("alter table .*expiration_timestamp = null", planning)) == len(made)
        assert re.search(r"@@query_label = 'tool:dbt_retl';\s*begin\s*insert into \S+_retl_plan_changes", planning)
        labels = [content["configuration"]["labels"] for _, content in shop.house.queries[first:]]
        assert labels == [{"tool": "dbt_retl"}] * len(labels) != []


def test_a_migration_that_is_killed_again_and_again_loses_nothing(shop):
    def kill_at(statement):
        reached, killed = threading.Event(), threading.Event()

        def hold(request):
            if shop.house.queries and re.search(statement, shop.house.queries[-1][0]) and not reached.is_set():
                reached.set()
                killed.wait(120)

        shop.house.before = hold
        build = shop.start("dbt", "build", *BUILDS[ONLY_MIGRATE])
        until(lambda: reached.is_set() or not build.running())
        assert reached.is_set(), build.output()
        build.signal(signal.SIGKILL)
        build.wait(-signal.SIGKILL)
        killed.set()

    with ExitStack() as stack:
        store = LoadedStore(shop, Services(stack))
        kill_at(r"create table if not exists \S+_retl_plan_changes")
        kill_at(r"create or replace view \S+_retl_records")
        kill_at(r"drop table if exists \S+_retl_changes")
        assert_goes_on_as_the_release_did(store, ONLY_MIGRATE)


@pytest.mark.parametrize("count", [3, 2500])
def test_outcomes_are_written_whole_in_one_statement_under_a_megabyte(shop, count):
    shop.dbt("build")
    columns = ("state_id", "first_seq", "in_doubt", "error", "destination_id", "recorded_at")
    errors = ["", None, 'it\'s \\n "?" é😀\n' + "x" * 6000]
    moment = datetime(2031, 3, 9, 23, 30, 0, 101, UTC)
    rows = [("contacts", seq, bool(seq % 2), errors[seq % 3], None, moment if seq else None) for seq in range(count)]
    with open_store(ProjectFiles(shop.folder)) as store:
        shop.house.take()
        store.warehouse.append(store.table("run_outcomes"), columns, rows)
        statements = shop.house.take()
        assert len(statements) <= 1
        assert all(len(sql) < 1_000_000 for sql in statements)
        sql = f"select {', '.join(columns)} from {store.table('run_outcomes')} where state_id = ? order by first_seq"
        pages = list(store.warehouse.stream(sql, ("contacts",), 1000))
    assert [row for page in pages for row in page] == rows
    assert max(map(len, pages)) <= 1000


@only_on("bigquery")
def test_a_write_that_bigquery_turns_away_is_sent_again(shop, receiver):
    shop.dbt("build")
    message = "Could not serialize access to table shop:shop_retl._retl_run_outcomes due to concurrent update"
    refusal = Response(400, {"error": {"code": 400, "message": message, "errors": [{"reason": "invalidQuery"}]}})
    shop.house.fail(refusal, when=lambda request: b"_retl_run_outcomes (" in request.body, times=2)
    shop.run()
    assert len(receiver.sent()) == 3
    assert shop.audit("status", "retl_changelog") == [("succeeded",)] * 3


@only_on("bigquery")
def test_a_model_that_demands_a_partition_filter_is_never_read_without_one(shop, receiver):
    """The emulator does not demand it, so this looks at what was sent."""
    config = "{{ config(partition_by={'field': 'day', 'data_type': 'date'}, require_partition_filter=true) }}"
    shop.write("models/contacts.sql", config + " select *, date '2031-03-09' as day from raw.contacts")
    assert len(shop.deliver()) == 3
    shop.retl("check")
    reads = re.findall(r"(?:from|join) \S+`shop`\.`contacts`(.{0,20})", "\n".join(shop.house.take()))
    assert set(reads) == {" where `day` is null"}


@only_on("bigquery")
def test_values_are_exact_in_the_reference_implementation_of_bigquerys_sql(shop):
    """The emulator has DuckDB's number and time formats, and not all of these types."""
    shop.write(
        "macros/expressions.sql",
        """{% macro expressions(fields) %}{% set found = [] %}
        {% for column in dbt_retl.bigquery_columns(fields) %}{% do column.update(sql='m.x') %}
        {% do found.append([dbt_retl.column_value(column).json, dbt_retl.is_not_json(column) or 'false']) %}
        {% endfor %}{% do print(tojson(found)) %}{% endmacro %}""",
    )
    args = json.dumps({"fields": [field for field, _, _ in BIGQUERY_FIELDS]})
    expressions = json.loads(shop.dbt("-q", "run-operation", "expressions", "--args", args).stdout)
    queries = [
        f"select if({invalid}, 'invalid', coalesce({text}, 'null')) from (select {value} as x) as m"
        for (text, invalid), (_, value, _) in zip(expressions, BIGQUERY_FIELDS, strict=True)
    ]
    assert googlesql("evaluate", queries) == [expected for _, _, expected in BIGQUERY_FIELDS]


@only_on("snowflake")
def test_a_project_that_quotes_its_names(shop, receiver):
    # The emulator makes the profile's schema by itself, in upper case.
    shop.configure(quoting={"database": True, "schema": True, "identifier": True}, models={"shop": {"+schema": "x"}})
    shop.sync(fields="all")
    assert shop.deliver() == [("insert", row[1]) for row in (A, B, C)]
    assert receiver.records()[0] == {"email": A[1], "plan": "free", "id": 1}
    assert any("table_schema = 'shop_x' and table_name = 'contacts'" in sql for sql in shop.house.take())
    assert shop.deliver((1, A[1], "pro"), B, C) == [("update", A[1])]
