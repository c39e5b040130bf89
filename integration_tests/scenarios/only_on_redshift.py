"""What is particular to Redshift. test_environments.py runs this file, with RETL_WAREHOUSE=redshift."""

import hashlib
import json
import tracemalloc
from datetime import UTC, datetime

import pytest
import yaml

from dbt_retl.errors import WarehouseError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.members import row_versions, rows_sharing
from dbt_retl.store.notes import Notes
from dbt_retl.store.sharing import Sibling, count_shared
from dbt_retl.store.store import open_store
from dbt_retl.warehouses.model import ModelTable
from integration_tests.fakes.receiver import READS
from integration_tests.redshift.reference import objection
from integration_tests.scenarios.test_warehouses import block
from integration_tests.shop import A, B, C
from integration_tests.typed_models import MODELS

MOST = 65_535
TOO_LONG = "the row is over the limit of 65,535 bytes of JSON on Redshift"


def widen(shop, more=""):
    shop.sql("drop table raw.contacts")
    shop.sql(f"create table raw.contacts (id bigint, email varchar({MOST}), plan varchar({MOST}){more})")


def test_the_runner_reads_each_type_of_a_model(shop):
    shop.write("models/contacts.sql", MODELS["redshift"].sql())
    shop.dbt("build")
    project = ProjectFiles(shop.folder)
    with open_store(project) as store:
        model = ModelTable(store.warehouse, project.manifest.nodes["model.shop.contacts"])
        samples = model.sample(["flag", "document", "bytes", *model.kinds], 3)
    assert ("false", '{"b":[1,null],"a":{"c":true}}', "6162") in [row[:3] for row in samples]


def test_a_row_that_is_too_long_is_invalid_and_keeps_its_record(shop, receiver):
    def filling(email, short=0):
        return "x" * (MOST - len(json.dumps({"email": email, "plan": ""}, separators=(",", ":"))) - short)

    widen(shop)
    digest = {"digest": {"column": "plan", "hash": "sha256"}}
    shop.sync(blocks=[block("contacts", mode="mirror"), block("hashed", fields=digest)])
    quotes, fits = '"' * 32_000, filling(A[1])
    rows = [(1, A[1], fits), B, C, (4, "d@example.com", quotes)]
    shop.deliver(*rows)
    assert receiver.values() == {email: plan for _, email, plan in rows}

    # The first is renamed and refused, which takes a digest of its old value and its fields together.
    receiver.refuse = lambda change: change["fields"]["email"] == "z@example.com" and "é" * MOST
    rows = [
        (1, "z@example.com", fits),
        (2, B[1], filling(B[1], short=-1)),
        (3, "c" * MOST, "pro"),
        (4, "d@example.com", '"' * 33_000),
        (5, "e@example.com", "😀" * 16_380),
        (6, "f@example.com", "\x01" * 11_000),
    ]
    shop.deliver(*rows, code=1)
    assert shop.audit("sync_name, rejected, invalid", "retl_runs", "status <> 'succeeded'") == [
        ("contacts", 1, 5),
        ("hashed", 1, 1),
    ]
    assert shop.audit("primary_key, error, fields", "contacts__invalid") == [
        ("2", TOO_LONG, None),
        ("3", "the match value is over the limit of 4,000 bytes of JSON on Redshift", None),
        *((key, TOO_LONG, None) for key in "456"),
    ]
    assert receiver.values() == {A[1]: fits, B[1]: "free", C[1]: "pro", "d@example.com": quotes}
    assert receiver.values("digest", table="hashed")["e@example.com"] == hashlib.sha256(rows[4][2].encode()).hexdigest()
    preview = shop.dbt("run-operation", "retl_preview", "--args", "{sync: contacts}")
    assert "contacts: 0 inserts, 1 update, 0 deletes, 5 invalid" in preview

    receiver.refuse = lambda change: None
    shop.deliver(rows[0], (2, B[1], "pro"), C)
    assert receiver.values() == {"z@example.com": fits, B[1]: "pro", C[1]: "pro"}


def test_other_things_that_are_too_long_fail_no_build(shop):
    columns = f"""
        case when id = 1 then repeat('k', 5000) else email end::varchar(5000) as code,
        json_parse(case when id = 2 then to_json(array_fill(1, array[40000]))::text else '[]' end) as document,
        repeat('b', case when id = 3 then {MOST} else 1 end)::bytea::varbyte as bytes"""
    shop.write("models/contacts.sql", f"select id, email, {columns} from raw.contacts")
    nested = {"inner": {"object": {"document": "document"}}, "digest": {"column": "bytes", "hash": "sha256"}}
    shop.sync(
        blocks=[
            block("typed", primary_key=["id", "code"], fields=nested),
            block("wordy", fields={"one": {"value": "x" * 40_000}, "two": {"value": "y" * 40_000}}),
        ]
    )
    shop.dbt("build")
    assert shop.audit("primary_key, error", "typed__invalid") == [
        ("[1,null]", "the primary key is over the limit of 4,000 bytes of JSON on Redshift"),
        (f'[2,"{B[1]}"]', TOO_LONG),
        (f'[3,"{C[1]}"]', TOO_LONG),
    ]
    assert "its block would take over 65535 bytes" in shop.run("-s", "wordy", code=1)


def test_a_record_too_long_to_save_is_not_overwritten_but_its_drift_shows(shop, receiver):
    long = "é" * MOST
    receiver.tables["contacts"].append({"email": A[1], "plan": long})
    shop.sync(options=READS)
    shop.dbt("build")
    shop.run("--approve", shop.newest_plan("plan_id")[0], code=1)
    assert receiver.values() == {A[1]: long, B[1]: "free", C[1]: "pro"}
    [(error,)] = shop.audit("error", "retl_records", "status = 'invalid'")
    assert "read_first: false" in error

    next(record for record in receiver.records() if record["email"] == B[1])["plan"] = long
    next(record for record in receiver.records() if record["email"] == C[1])["plan"] = "edited"
    shop.retl("drift", code=1)
    assert shop.audit("primary_key, found", "retl_drift") == [("2", '"(too long to store)"'), ("3", '"edited"')]
    shop.retl("drift", "--repair", code=1)
    assert receiver.values() == {A[1]: long, B[1]: long, C[1]: "pro"}


def test_blanks_at_the_end_and_case_are_changes(shop, receiver):
    widen(shop)
    shop.sql("alter table raw.contacts alter plan type varchar(9) collate case_insensitive")
    shop.sync(mode="mirror", cursor="id", fields={"plan": "plan", "path": {"value": "a;\\"}, "then": {"value": "\\';"}})
    shop.deliver(A, B, C)
    shop.deliver(A, B, (3, C[1], "PRO"))
    assert receiver.values()[C[1]] == "PRO"
    shop.deliver(A, B, (3, C[1] + " ", "PRO "))
    assert receiver.values() == {A[1]: "free", B[1]: "free", C[1] + " ": "PRO "}
    assert {(record["path"], record["then"]) for record in receiver.records()} == {("a;\\", "\\';")}

    assert shop.deliver(A, B, (3, C[1] + " ", "PRO "), (4, B[1] + " ", "pro"), code=1) == []
    assert shop.audit("error", "contacts__invalid") == [("another row has the same match value",)] * 2

    shop.sql(f"alter database {shop.house.database} set redshift.text_case = 'case_insensitive'")
    assert "COLLATE CASE_INSENSITIVE" in shop.dbt("run-operation", "retl_plan")
    assert shop.newest_plan("status") == ("blocked",)


def test_writes_that_collide_and_a_view_that_fails_with_autocommit_off(shop, receiver):
    profiles = yaml.safe_load((shop.folder / "profiles.yml").read_text())
    profiles["shop"]["outputs"]["prod"]["autocommit"] = False
    shop.write("profiles.yml", profiles)
    view = "{{ config(materialized='view', bind=false) }} select id, email, %s as plan from raw.contacts"
    shop.write("models/a.sql", view % "cast(email as bigint)")
    shop.write("models/contacts.sql", view % "plan")
    shop.sync("a", object="failing")
    shop.sync(where="id > 0")
    tables = ("builds", "plan_events", "plan_changes", "leases", "run_events", "run_outcomes")
    shop.house.collisions = {rf"(?s)insert into \S+_retl_{table} ": 2 for table in tables}
    built, result = shop.dbt("build"), shop.run(code=1)
    assert set(shop.house.collisions.values()) == {0}
    assert "reading the model a failed" in result
    assert "@example.com" not in built.text + result.text
    assert receiver.sent() == [("insert", row[1]) for row in (A, B, C)]
    assert shop.audit("status", "retl_changelog") == [("succeeded",)] * 3


def test_the_runners_own_statements(shop):
    shop.deliver()
    shop.rows((1, A[1], "pro"), B, C)
    shop.dbt("build")
    with open_store(ProjectFiles(shop.folder)) as store:
        warehouse, status = store.warehouse, store.status("contacts")
        for value in ("😀'\\ " * 40_000, "short", "x" * (MOST + 1)):
            Notes(store, "memo")["job"] = value
            assert dict(Notes(store, "memo")) == {"job": value}

        assert [row.seq for row in row_versions(store, status.plan, status.state, only_doubted=False)] == [1]
        assert list(rows_sharing(store, status.plan, status.state, [["email"]])) == []
        itself = Sibling(status.state.state_id, status.plan.plan_id, True)
        assert count_shared(store, itself, itself, case_insensitive=True) == 3

        with pytest.raises(WarehouseError, match="invalid input") as raised:
            list(warehouse.stream("select cast(email as bigint) from shop.contacts", (), 10))
        assert "example.com" not in str(raised.value)

        table, columns = store.table("run_outcomes"), ("state_id", "first_seq", "done", "error", "recorded_at")
        moment = datetime(2031, 11, 2, 8, 30, 0, 101, UTC)
        rows = [("big", seq, bool(seq % 2), f'it\'s \\n "?" %s é\n{seq:1500}', moment) for seq in range(12_000)]
        warehouse.append(table, columns, rows)
        sql = f"select {', '.join(columns)} from {table} where state_id = ? order by first_seq"
        tracemalloc.start()
        same = [page == rows[1200 * n : 1200 * (n + 1)] for n, page in enumerate(warehouse.stream(sql, ("big",), 1200))]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert same == [True] * 10
        assert peak < 10_000_000, "half of the result"


@pytest.mark.parametrize(
    ("sql", "named"),
    [
        ("select substr(a, 1) from t", "substr"),
        ("select cast(a as text) from t", "the type"),
        ("select cast(a as varchar) from t", "the type"),
        ("select a as tag from t", "reserved word tag"),
        ("select a from t union distinct select a from u", "UNION DISTINCT"),
        ("with a as (with b as (select 1) select * from b) select * from a", "WITH inside"),
        ("select 1 from t where t.a in (select u.a from u where u.b = t.b)", "correlated"),
        ("select * from (select 'a' as a) as t", "no type"),
        ("select sum(a) over (order by a) from t", "no frame"),
        ("select * from (select json_serialize(a) as a from t) as t full join u on u.a = t.a", "SUPER"),
        ("fetch forward 1001 from retl", "FETCH"),
    ],
)
def test_the_stand_in_refuses_what_redshift_lacks(sql, named):
    assert named in objection(sql)


def test_the_stand_in_has_redshifts_texts(shop):
    assert shop.sql("select count(distinct a) from (values ('a'::varchar), ('a ')) as t (a) where a = 'a  '") == [(1,)]
    shop.sql("create table raw.guessed as select 'é'::text as a")
    for sql in (
        "insert into raw.guessed values (repeat('é', 129))",
        f"select repeat('x', {MOST})::varchar || 'x'",
        "select (id = 1)::varchar from raw.contacts",
    ):
        with pytest.raises(Exception, match=r"violates check|too long|cannot cast"):
            shop.sql(sql)
