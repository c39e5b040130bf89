"""Where a field's value comes from."""

import hashlib

from integration_tests.processes import WITH_LOG_FILE
from integration_tests.shop import BLOCK, A, B, C


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_constants_variables_hashes_and_nested_objects(shop, receiver):
    fields = {
        "Tier": {"column": "plan", "skip_nulls": True},
        "Source": {"value": "it's the \\ warehouse"},
        "Weights": {"value": {"a": [1, True]}},
        "Hash": {"column": "email", "hash": "SHA256"},
        "Tidy": {"column": "email", "hash": "sha256", "normalize": True},
        "Card": {"object": {"plan": {"skip_nulls": True}, "deep": {"object": ["id"]}}},
        **{name: {"variable": name} for name in ("run_id", "synced_at", "sync_name", "dbt_invocation_id")},
    }
    shop.sync(match={"column": "id", "field": "ext"}, fields=fields)
    shop.rows((1, " Äna@Example.com ", "free"))
    shop.deliver()
    [(run_id,)] = shop.audit("run_id", "retl_runs")
    [record] = receiver.records()
    assert record["synced_at"].endswith("Z")
    assert record == {
        "ext": 1,
        "Tier": "free",
        "Source": "it's the \\ warehouse",
        "Weights": {"a": [1, True]},
        "Hash": sha256(" Äna@Example.com "),
        "Tidy": sha256("äna@example.com"),
        "Card": {"plan": "free", "deep": {"id": 1}},
        "run_id": run_id,
        "synced_at": record["synced_at"],
        "sync_name": "contacts",
        "dbt_invocation_id": shop.newest_plan("invocation_id")[0],
    }
    assert shop.deliver() == []

    shop.deliver((1, None, None))
    assert (record["Tier"], record["Hash"], record["Card"]) == ("free", None, {"deep": {"id": 1}})


def test_a_column_that_is_only_sent_hashed_is_nowhere_in_clear(shop, receiver):
    shop.sync(primary_key="email", match=None, fields="all", hash=["EMAIL"], exclude="id", mode="mirror")
    shop.rows(A, B, (4, B[1], "duplicate"), C)
    shop.env |= WITH_LOG_FILE
    seen = shop.build().text + shop.dbt("run-operation", "retl_preview").text + shop.retl("plan").text
    seen += shop.run("--debug", code=1).text
    assert receiver.values() == {sha256(A[1]): "free", sha256(C[1]): "pro"}
    assert "id" not in receiver.records()[0]
    seen += str(shop.stored())
    log = (shop.folder / "logs/dbt.log").read_text()
    assert "_retl_plan_changes" in log and "@example.com" not in seen + log


def test_send_changed_sends_the_match_and_what_differs(shop, receiver):
    shop.sync(fields=["id", "plan"], send="changed")
    shop.deliver()
    shop.rows((1, A[1], None), B, C)
    shop.build()
    shop.run()
    assert [change["fields"] for change in receiver.take()] == [{"email": A[1], "plan": None}]


def test_lookups_set_if_empty_and_update_only_against_a_database(shop, postgres):
    app = postgres.new_database()
    postgres.query(
        app,
        """create table plans (id int primary key, name text);
        insert into plans values (10, 'free'), (20, 'twice'), (21, 'twice');
        create table users (email text primary key, plan_id int, owner text);
        insert into users values ('a@example.com', null, 'theirs');
        create table known (email text primary key, plan text)""",
    )
    shop.destination("postgres", **postgres.credentials(app))
    fields = {
        "plan_id": {"column": "plan", "lookup": {"object": "plans", "field": "name"}},
        "owner": {"value": "ours", "set_if_empty": True},
    }
    known = BLOCK | {"name": "known", "object": "known", "mode": "update_only"}
    shop.sync(blocks=[BLOCK | {"name": "users", "object": "users", "fields": fields}, known])
    shop.rows(A, B, C, (4, "d@", "twice"), (5, "e@", None))
    shop.build()
    for _ in range(4):
        shop.age(hours=1)
        shop.run(code=1)
    assert sorted(postgres.query(app, "select * from users")) == [
        (A[1], 10, "theirs"),
        (B[1], 10, "ours"),
        ("e@", None, "ours"),
    ]
    assert shop.audit("primary_key, parked, error", "retl_records", "status = 'rejected'") == [
        ("3", False, "plan_id: no plans has name = pro"),
        ("4", True, "plan_id: 2 plans records have name = twice"),
    ]
    assert shop.audit("distinct status", "retl_runs", "sync_name = 'known'") == [("succeeded",)]

    postgres.query(app, "insert into plans values (30, 'pro'); insert into known values ('b@example.com', null)")
    shop.run(code=1)
    assert postgres.query(app, "select plan_id from users where email like 'c%'") == [(30,)]
    assert postgres.query(app, "select * from known") == [(B[1], "free")]


def test_a_new_column_waits_or_goes_by_policy_and_a_lost_one_blocks(shop, receiver):
    policies = ("ignore", "new_columns")
    shop.sync(blocks=[BLOCK | {"name": p, "object": p, "fields": "all", "schema_changes": p} for p in policies])
    shop.deliver()
    shop.write("models/contacts.sql", "select id::int as id, email, plan, 'gold' as tier from raw.contacts")
    shop.deliver()
    assert [set(receiver.values("tier", table=policy).values()) for policy in policies] == [{None}, {"gold"}]
    assert "column retyped: id (bigint to integer)" in shop.newest_plan("lower(schema_changes)", "ignore")[0]
    shop.build()
    for command in ("plan", "status"):
        assert "column added: tier (not sent until `dbt-retl reset -s ignore --accept-columns`)" in shop.retl(command)
    shop.retl("reset", "ignore", "--accept-columns")
    assert len(shop.deliver()) == 3

    shop.write("models/contacts.sql", "select id::int as id, email, 'gold' as tier from raw.contacts")
    assert shop.deliver(code=1) == []
    assert shop.retl("status").text.count("the column 'plan' is gone") == 2
    assert shop.newest_plan("schema_changes", "ignore") == ("column removed: plan",)
    shop.retl("reset", "contacts", "--accept-columns")
    shop.deliver()
    assert receiver.values(table="ignore")[C[1]] == "pro"


def test_folder_settings_merge_key_by_key(shop, receiver):
    outer = {"retl_destination": "api", "retl_primary_key": "id", "retl_hash": ["email", "ssn"], "retl_object": "outer"}
    folders = {
        "+meta": outer,
        "auto": {"+meta": {"retl_schema_changes": "all"}, "off": {"+meta": {"retl_enabled": False}}},
    }
    shop.configure(models={"shop": folders})
    shop.sync(blocks={"object": "own", "fields": ["plan"]})
    for name in ("auto/fresh", "auto/off/asleep"):
        shop.write(f"models/{name}.sql", "select * from raw.contacts")
    shop.write("models/auto/helper.sql", "{{ config(meta={'retl': false}) }} select 1 as x")
    shop.deliver()
    assert set(receiver.tables) == {"own", "outer"}
    assert receiver.values(by="id", table="own") == {1: "free", 2: "free", 3: "pro"}
    assert receiver.values("email", "id", "outer")[1] == sha256(A[1])
    listed = shop.retl("ls", "--output", "json").json()["syncs"]
    assert {sync["sync_name"]: sync["enabled"] for sync in listed} == {"asleep": False, "contacts": True, "fresh": True}


def test_a_cursor_still_finds_deletes_duplicates_ties_and_unsent_rows(shop, receiver):
    def rows(*rows):
        values = ", ".join(
            f"({id}, '{email}', '{plan}', timestamptz '{2000 + year}-01-01 00:00:00.5+00')"
            for id, email, plan, year in rows
        )
        shop.write("models/contacts.sql", f"select * from (values {values}) as t(id, email, plan, changed_at)")

    shop.sync(mode="mirror", cursor="changed_at")
    rows((1, "a", "x", 1), (2, "b", "x", 1), (3, "c", "x", 2), (4, "d", "x", 1))
    shop.deliver()
    rows((1, "a", "unseen", 1), (3, "c", "tie", 2), (4, "d", "x", 1), (5, "d", "y", 1), (6, "late", "x", 1))
    assert shop.deliver(code=1) == [("delete", "b"), ("insert", "late"), ("update", "c")]
    rows((1, "a", "unseen", 1), (3, "c", "tie", 2), (5, "d", "y", 1), (6, "late", "new", 3), (7, "g", "x", 4))
    shop.build()
    shop.run("--limit", "1")
    shop.deliver()
    assert receiver.values() == {"a": "x", "c": "tie", "d": "y", "late": "new", "g": "x"}
    rest = [(1, "a", "unseen", 1), (3, "c", "tie", 2), (5, "d", "y", 1)]
    for late, g in ((("future", 900), ("x", 4)), (("future", 900), ("seen", 9)), (("fell", 5), ("fell", 6))):
        rows(*rest, (6, "late", *late), (7, "g", *g))
        shop.deliver()
        assert (receiver.values()["late"], receiver.values()["g"]) == (late[0], g[0])
    rows((1, "a", "unseen again", 1), *rest[1:], (6, "late", "fell", 5), (7, "g", "fell", 6))
    assert shop.deliver() == []
    shop.sync(mode="mirror", cursor="changed_at", fields=["plan", "id"])
    shop.deliver()
    assert receiver.values()["a"] == "unseen again"
