"""Undo and drift off the happy path. test_live_crm.py has the path itself."""

import signal

import pytest

from integration_tests.crms import TableCrm
from integration_tests.fakes.receiver import READS
from integration_tests.fakes.server import Response
from integration_tests.shop import BLOCK, A, B, C, people


def run_id(shop, *args):
    shop.build()
    return shop.run("--output", "json", *args).json()["run_id"]


def is_write(request):
    return request.method != "GET"


def test_an_outage_halfway_loses_nothing_and_the_same_undo_finishes(shop, receiver):
    rows = people(6, "ours")
    receiver.tables["contacts"] = [{"email": email, "plan": f"theirs {id}"} for id, email, _ in rows]
    before = receiver.values()
    shop.destination(concurrency=1)
    shop.sync(options=READS | {"batch_size": 2})
    shop.rows(*rows)
    run = run_id(shop)

    receiver.take()
    receiver.fail(Response(503), when=lambda _: len(receiver.applied) >= 2, times=1000)
    assert "Run the same undo again" in shop.retl("undo", run, "--yes", code=1)
    shop.build()
    assert "503" in shop.retl("drift", code=1)
    receiver.recover()
    shop.retl("undo", run.upper(), "--yes")
    assert receiver.values() == before

    undos = shop.audit("run_id, status", "retl_runs", f"triggered_by = 'undo {run}'")
    assert sorted(status for _, status in undos) == ["failed", "succeeded"]
    assert "was an undo" in shop.retl("undo", undos[0][0], "--yes", code=1)

    shop.rows(*people(6, "mended"))
    shop.build()
    assert "was undone" in shop.run(code=1)
    shop.run("--approve", shop.newest_plan("plan_id")[0])
    assert set(receiver.values().values()) == {"mended"}
    assert ("insert", "user7@example.com") in shop.deliver(*people(7, "mended"))


@pytest.mark.parametrize("model_changes", [False, True])
def test_a_kill_after_a_write_has_landed_keeps_the_original(pg_shop, receiver, model_changes):
    shop = pg_shop
    receiver.tables["contacts"] = [{"email": A[1], "plan": "original"}]
    shop.sync(fields=["plan", "id"], options=READS)
    shop.build()
    handle = receiver.handle

    def kill_after(request):
        reply = handle(request)
        if is_write(request):
            runner.signal(signal.SIGKILL)
        return reply

    receiver.handle = kill_after
    runner = shop.start("dbt-retl", "run")
    runner.wait(-signal.SIGKILL)
    receiver.handle = handle

    # With this the record is not right, so the next run saves what it reads.
    receiver.tables["contacts"][0]["id"] = 99
    [(killed,)] = shop.audit("run_id", "retl_runs")
    if model_changes:
        shop.rows((1, A[1], "team"), B, C)
    for run in [run_id(shop), *[killed] * model_changes]:
        shop.retl("undo", run, "--yes")
    assert receiver.values()[A[1]] == "original"


def test_only_first_writes_and_deletes_are_read(pg_shop, receiver):
    shop = pg_shop

    def reads(*rows):
        receiver.requests.clear()
        shop.deliver(*rows)
        return sum(not is_write(request) for request in receiver.requests)

    shop.sync(mode="mirror", options=READS | {"batch_size": 100})
    assert reads(*people(300)) == 3
    assert reads(*people(300, "pro")) == 0
    assert reads(*people(299, "pro")) == 1
    shop.sync(mode="mirror", options=READS, read_first=False)
    assert reads(*people(400, "pro")) == 0


def test_what_cannot_be_undone_is_said(pg_shop, receiver):
    shop = pg_shop
    shop.sync(
        blocks=[
            {"name": name, "destination": "api", "object": name, "primary_key": "id", "fields": ["plan"], **more}
            for name, more in (("blind", {"match": "email"}), ("events", {"mode": "append_only"}))
        ]
    )
    run = run_id(shop)
    receiver.take()

    said = shop.retl("undo", run, "--yes", code=1)
    assert "cannot be read" in said and "events and messages cannot be taken back" in said
    assert "cannot be read" in shop.retl("drift")
    assert "The audit has no run 'nonsense'" in shop.retl("undo", "nonsense", code=2)
    assert receiver.take() == []

    shop.rows((1, A[1], "team"), B, C, (4, "d@example.com", "free"))
    run_id(shop)
    shop.retl("prune", "--days", "0")
    assert "retention_days" in shop.retl("undo", run, "--yes", code=2)


def test_where_nothing_can_be_read_a_new_empty_field_is_held(pg_shop, receiver):
    shop = pg_shop
    shop.write("models/contacts.sql", "select *, nullif(plan, plan) as note from raw.contacts")
    shop.deliver(*people(12))
    shop.sync(fields=["plan", "note"])
    shop.build()
    assert "the new field 'note' is empty in 12 of 12 rows" in shop.run(code=1)
    assert receiver.take() == []


def test_a_held_plan_with_a_new_field_is_not_offered_for_approval_unseen(pg_shop, receiver):
    shop = pg_shop
    shop.write("models/contacts.sql", "select *, 'ours' as note from raw.contacts")
    shop.sync(options=READS)
    shop.deliver(*people(12))
    for record in receiver.tables["contacts"]:
        record["note"] = "theirs"
    shop.sync(fields=["plan", "note"], options=READS)
    shop.rows(*people(12, None))
    for said in (shop.build(), shop.retl("plan", code=1)):
        assert "--live" in said and "--approve" not in said
    live = shop.retl("plan", "--live", code=1)
    assert "max_blanks" in live and "Replaced: note in 12" in live and "--approve" in live


def test_a_clear_value_in_a_hashed_field_is_never_stored(pg_shop, receiver):
    shop = pg_shop
    receiver.tables["contacts"] = [{"email": A[1], "plan": "a private value"}]
    shop.sync(hash=["plan"], options=READS)
    run = run_id(shop)
    assert "only stored hashed" in shop.retl("undo", run, "--yes")
    receiver.tables["contacts"][1]["plan"] = "a private value"
    assert "a private value" not in shop.retl("drift", code=1).text + str(shop.stored())


def test_an_edit_between_a_rejection_and_its_retry_is_what_comes_back(pg_shop, receiver):
    shop = pg_shop
    receiver.tables["contacts"] = [{"email": A[1], "plan": "stale"}]
    shop.sync(options=READS)
    receiver.refuse = lambda change: "not now"
    shop.deliver(A, code=1)
    receiver.refuse = lambda change: None
    receiver.tables["contacts"][0]["plan"] = "newer"
    shop.retl("undo", run_id(shop), "--yes")
    assert receiver.values() == {A[1]: "newer"}


def test_a_repair_a_clear_and_an_older_run_can_each_be_undone(pg_shop, receiver):
    shop = pg_shop
    shop.write("models/contacts.sql", "select id, email, plan, 'one' as note from raw.contacts")
    shop.sync(fields=["plan", "note"], on_remove="clear", options=READS)
    shop.deliver(A, B, C)
    receiver.tables["contacts"][2]["plan"] = "by hand"
    [repair] = shop.retl("drift", "--repair", "--output", "json").json()["syncs"]
    shop.rows((1, A[1], "wrong"), C)
    older = run_id(shop)
    assert receiver.values() == {A[1]: "wrong", B[1]: None, C[1]: "pro"}
    shop.write("models/contacts.sql", "select id, email, plan, 'two' as note from raw.contacts")
    shop.deliver()

    assert "were left" not in shop.retl("undo", older, "--yes")
    shop.retl("undo", repair["run_id"], "--yes")
    assert receiver.values() == {A[1]: "free", B[1]: "free", C[1]: "by hand"}
    assert receiver.values("note") == {A[1]: "two", B[1]: "one", C[1]: "two"}


def test_what_two_syncs_created_together_goes_once_both_are_undone(pg_shop, receiver):
    shop, block = pg_shop, BLOCK | {"options": READS}
    shop.sync(blocks=[block | {"name": "plans"}, block | {"name": "numbers", "fields": {"number": "id"}}])
    run = run_id(shop)
    shop.retl("undo", run, "--yes", "--delete-created")
    assert receiver.records() == []


def test_values_of_every_kind_come_back_exactly_and_a_child_finds_its_parent(pg_shop, postgres):
    shop = pg_shop
    crm = TableCrm(shop, postgres)
    values = {  # The column's type, what it holds, and the model's value.
        "born": ("date", "1999-12-31", "current_date"),
        "seen": ("timestamptz", "2020-01-01 10:00:00.123456+02", "date '2021-01-01'"),
        "price": ("numeric", "12345678901234567890.000000100", "1.5"),
        "share": ("float8", "0.1234567890123456", "2.5::float8"),
        "doc": ("json", '{"z":1.10,"note":[null]}', "'{\"note\": 1}'::jsonb"),
        "tags": ("text[]", '{a,NULL,"b c"}', "array['x']"),
        "photo": ("bytea", "\\x00ff", "'a'::bytea"),
        "title": ("text", "", "null::text"),
    }
    crm.sql("create table firms (id serial primary key, name text unique)")
    crm.sql("alter table contacts add firm int references firms on delete set null")
    for name, (type, _, _) in values.items():
        crm.sql(f"alter table contacts add {name} {type}")
    crm.add([A], note="theirs")
    crm.sql(f"update contacts set {' = %s, '.join(values)} = %s", *(there for _, there, _ in values.values()))
    texts = f"select email, note, {'::text, '.join(values)}::text from contacts where email = %s"
    before = crm.sql(texts, A[1])

    columns = ", ".join(f"{ours} as {name}" for name, (_, _, ours) in values.items())
    shop.write("models/contacts.sql", f"select *, {columns}, 'ours' as note from raw.contacts")
    shop.write("models/firms.sql", "select distinct plan as name from raw.contacts")
    shop.sync("firms", object="firms", primary_key="name", match="name", fields=["name"], mode="mirror")
    fields = {name: name for name in values} | {
        "firm": {"column": "plan", "lookup": {"object": "firms", "field": "name"}}
    }
    shop.sync(fields=fields, mode="mirror", after="firms")
    first = run_id(shop)
    # The new field has the name of a key within `doc`.
    shop.sync(fields=fields | {"note": "note"}, mode="mirror", after="firms")
    shop.rows(A, B)
    second = run_id(shop)
    assert "in sync" in shop.retl("drift")

    shop.retl("undo", second, "--yes")
    assert crm.sql("select name from contacts join firms on firm = firms.id where email = %s", C[1]) == [("pro",)]
    shop.retl("undo", first, "--yes", "-s", "contacts")
    assert crm.sql(texts, A[1]) == before


def test_a_sample_holds_many_overwrites_and_not_one_even_after_an_empty_first_plan(pg_shop, receiver):
    shop = pg_shop
    shop.sync(options=READS | {"batch_size": 100})
    shop.rows()
    shop.deliver()
    shop.rows(*people(1100))
    shop.build()
    [(sampled,)] = shop.audit("match_value::json ->> 'email'", "_retl_plan_changes", "seq = 6")
    receiver.tables["contacts"] = [{"email": sampled, "plan": "theirs"}]
    assert "Replaced: plan" in shop.retl("plan", "--live")
    receiver.tables["contacts"] = [{"email": email, "plan": "theirs"} for _, email, _ in people(22)]
    assert "it is a first contact" in shop.run(code=1)


def test_a_record_that_someone_made_in_a_deleted_ones_place_stays_theirs(pg_shop, receiver):
    shop = pg_shop
    shop.sync(mode="mirror", options=READS)
    shop.deliver()
    shop.rows(A, B)
    run = run_id(shop)
    receiver.tables["contacts"].append({"email": C[1], "plan": "theirs"})
    assert "1 records were left" in shop.retl("undo", run, "--yes")
    shop.deliver()
    assert receiver.values()[C[1]] == "theirs"


def test_no_approval_is_offered_before_a_new_fields_overwrites_are_shown(pg_shop, receiver):
    shop = pg_shop
    shop.sync(options=READS)
    shop.deliver(*people(12))
    for record in receiver.tables["contacts"]:
        record["number"] = "theirs"
    shop.sync(fields={"plan": "plan", "number": "id"}, max_updates=5, options=READS)
    shop.build()
    assert "--approve" not in shop.retl("plan", code=1)
    live = shop.retl("plan", "--live", code=1)
    assert "max_updates" in live and "the first write of number" in live and "--approve" in live


def test_undo_leaves_records_that_were_edited_deleted_or_doubled_since(pg_shop, receiver):
    shop, rows = pg_shop, people(5, "ours")
    deleted, doubled, untouched, edited, _created = (email for _, email, _ in rows)
    records = receiver.tables["contacts"]
    records += [{"email": email, "plan": "theirs"} for email in (deleted, doubled, untouched)]
    shop.sync(options=READS)
    shop.rows(*rows)
    run = run_id(shop)

    records[:] = [record for record in records if record["email"] != deleted] + [{"email": doubled, "plan": "copy"}]
    next(record for record in records if record["email"] == edited)["plan"] = "by hand"
    shop.retl("drift", code=1)
    assert ("2", '"2 records have it"') in shop.audit("primary_key, found", "retl_drift")

    said = shop.retl("undo", run, "--yes", "--delete-created", code=1)
    assert "2 records match" in said and "2 records were left" in said
    assert sorted((record["email"], record["plan"]) for record in records) == [
        (doubled, "copy"),
        (doubled, "ours"),
        (untouched, "theirs"),
        (edited, "by hand"),
    ]
