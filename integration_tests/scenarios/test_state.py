"""A plan is the model minus what the destination has confirmed, whatever happened in between."""

import re

from integration_tests.fakes.server import DROP, Response
from integration_tests.shop import A, B, C, people


def refuse_b(change):
    return "b is banned" if change["match"]["email"] == B[1] else None


def test_a_refused_row_is_stored_with_its_reason_and_sent_alone_next_time(shop, receiver):
    receiver.refuse = refuse_b
    shop.build()
    assert "b is banned" in shop.run(code=1)
    assert receiver.sent() == [("insert", A[1]), ("insert", C[1])]
    [(key, error)] = shop.audit("primary_key, error", "retl_changelog", "status = 'rejected'")
    assert key == "2" and "b is banned" in error

    receiver.refuse = lambda change: None
    shop.run()
    assert receiver.sent() == [("insert", B[1])]
    assert shop.audit("distinct status", "retl_records") == [("succeeded",)]


def test_an_outage_and_two_builds_lose_nothing(shop, receiver):
    shop.destination(concurrency=1)
    shop.sync(options={"batch_size": 1})
    receiver.fail(Response(503), when=lambda _: receiver.applied, times=float("inf"))
    shop.build()
    assert "503" in shop.run(code=1)
    assert shop.audit("count(*)", "retl_changelog", "status <> 'succeeded'") == [(0,)]
    receiver.recover()
    assert receiver.sent() == [("insert", A[1])]
    shop.build()
    assert shop.deliver() == [("insert", B[1]), ("insert", C[1])]


def test_a_full_refresh_of_the_project_resends_nothing_and_keeps_history(shop, receiver):
    shop.deliver()
    history = shop.audit("*", "retl_changelog")
    shop.build("--full-refresh")
    shop.run()
    assert receiver.sent() == []
    assert shop.audit("*", "retl_changelog") == history and len(history) == 3


def test_grants_on_the_stored_tables_survive(pg_shop):
    role = f"reader_{pg_shop.house.database}"
    pg_shop.deliver()
    pg_shop.sql(
        f"create role {role}; grant select on shop_retl._retl_merged_records, shop_retl.contacts__inserts to {role}"
    )
    pg_shop.build("--full-refresh")
    for table in ("_retl_merged_records", "contacts__inserts"):
        assert pg_shop.sql(f"select has_table_privilege('{role}', 'shop_retl.{table}', 'select')") == [(True,)]


def test_a_repeat_keeps_its_change_id_and_a_new_change_gets_a_new_one(shop, receiver):
    shop.rows(A)
    receiver.fail(DROP, times=float("inf"), after_handling=True)
    shop.build()
    shop.run(code=1)
    assert shop.audit("status, in_doubt", "retl_records") == [("in_doubt", True)]
    receiver.recover()
    shop.build()
    shop.run()
    ids = {change["change_id"] for change in receiver.take()}
    assert len(ids) == 1 and receiver.values() == {A[1]: "free"}

    for plan in ("pro", "free", "pro"):
        shop.rows((1, A[1], plan))
        shop.build()
        shop.run()
        ids |= {change["change_id"] for change in receiver.take()}
    assert len(ids) == 4


def test_a_row_in_doubt_is_put_right_when_the_model_goes_back_or_drops_it(shop, receiver):
    shop.sync(mode="mirror")
    shop.destination(retry_for=0)
    shop.deliver(A, B)
    for rows in ([(1, A[1], "pro"), B], [A, B, C]):
        receiver.fail(DROP, after_handling=True)
        shop.deliver(*rows, code=1)
        assert receiver.values() != {A[1]: "free", B[1]: "free"}
        shop.deliver(A, B)
        assert receiver.values() == {A[1]: "free", B[1]: "free"}


def test_a_rejected_row_is_parked_after_three_tries_until_it_changes_or_is_retried(shop, receiver):
    def later(command):
        shop.age(hours=1)
        return command(code=1)

    receiver.refuse = refuse_b
    shop.deliver(code=1)
    later(shop.run)
    later(shop.deliver)
    receiver.requests.clear()
    assert "dbt-retl retry" in later(shop.run)
    later(shop.deliver)
    assert receiver.requests == []
    assert shop.audit("primary_key", "retl_records", "parked") == [("2",)]

    shop.deliver(A, (2, B[1], "team"), C, code=1)
    later(shop.run)
    later(shop.run)
    assert len(receiver.requests) == 3
    receiver.refuse = lambda change: None
    later(shop.run)
    shop.retl("retry")
    assert [change["fields"]["plan"] for change in receiver.take()] == ["team"]


def test_two_bad_rows_in_a_thousand_fail_alone_and_max_failed_sets_the_exit_code(pg_shop, receiver):
    bad = {"user17@example.com", "user800@example.com"}
    receiver.refuse = lambda change: f"{change['match']['email']} is bad" if change["match"]["email"] in bad else None
    pg_shop.sync(max_failed="0.2%", options={"batch_size": 1000})
    assert len(pg_shop.deliver(*people(1000))) == 998
    errors = dict(pg_shop.audit("primary_key, error", "retl_changelog", "status = 'rejected'"))
    assert set(errors) == {"17", "800"}
    assert all(f"user{key}@example.com is bad" in error for key, error in errors.items())
    pg_shop.sync(max_failed=1)
    pg_shop.deliver(code=1)


def test_when_every_row_is_refused_the_sync_stops_early(pg_shop, receiver):
    pg_shop.sql("insert into raw.contacts select n, n || '@example.com', 'x' from generate_series(4, 100000) as n")
    receiver.refuse = lambda change: "unknown field plan"
    pg_shop.build()
    result = pg_shop.run(code=1)
    assert "refuses every row" in result and "unknown field plan" in result
    assert len(receiver.requests) < 700


def test_thousands_of_long_errors_are_all_stored(shop, receiver):
    results = {"results": {"error": "error"}}
    receiver.handle = lambda request: Response(200, [{"error": f"{i} " + "x" * 2000} for i in request.json()])
    shop.sync(options={"batch_size": 1000, **results})
    shop.rows(*people(5000))
    shop.build()
    shop.run(code=1, env={"PGOPTIONS": "-c log_statement=all"})
    stored = shop.audit("count(distinct error), min(length(error)) > 2000", "retl_changelog", "status = 'rejected'")
    assert stored == [(5000, True)]
    if shop.house.name == "postgres":
        statements = shop.house.server.log().split("LOG:  statement: ")[1:]
        assert any("_retl_run_outcomes" in statement for statement in statements)
        assert max(map(len, statements[:-1])) < 1_000_000


def test_a_lasting_401_blames_no_row(pg_shop, receiver):
    receiver.fail(Response(401, "who are you"), times=float("inf"))
    pg_shop.build()
    assert "Check the credentials" in pg_shop.run(code=1)
    assert pg_shop.audit("*", "retl_changelog") == pg_shop.audit("*", "retl_records") == []
    assert pg_shop.audit("status, pending", "retl_runs") == [("failed", 3)]


def test_secrets_reach_no_output_and_no_table(pg_shop, receiver):
    token, key = "T0KEN9f8e7d6c5b4a", "key-1234567890"
    pg_shop.env = {"HOOK": f"{receiver.url}/hooks/{token}", "KEY": key}
    pg_shop.destination(base_url="{{ env_var('HOOK') }}", headers={"Authorization": "Bearer {{ env_var('KEY') }}"})
    seen = pg_shop.build().text + (pg_shop.folder / "target/manifest.json").read_text()
    for status in (500, 400):
        receiver.handle = lambda r, status=status: Response(status, f"no {r.target} for {r.headers['authorization']}")
        result = pg_shop.run("--debug", code=1)
        assert f"HTTP {status}" in result
        seen += result.text
    seen += str(pg_shop.stored())
    assert token in receiver.requests[0].target
    assert token not in seen and key not in seen


def test_one_syncs_records_are_worked_out_once_however_often_it_has_run(pg_shop):
    for plan in ("free", "pro", "team"):
        pg_shop.deliver(*people(300, plan))
    [(state_id,)] = pg_shop.audit("state_id", "_retl_sync_states")
    explained = pg_shop.sql(
        "set enable_nestloop = off; set enable_mergejoin = off; "
        f"explain analyze select * from shop_retl._retl_records where state_id = '{state_id}'"
    )
    scans = re.findall(r" on _retl_plan_changes .*loops=(\d+)", "\n".join(line for (line,) in explained))
    assert set(scans) == {"1"}
