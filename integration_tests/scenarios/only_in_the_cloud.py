"""What other files show on Postgres and DuckDB, in fewer statements. test_environments.py runs it on the others."""

import signal
import threading

from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.notes import Notes
from dbt_retl.store.store import open_store
from integration_tests.destinations.ad_rigs import sha
from integration_tests.emulators import WAREHOUSE
from integration_tests.fakes.google_ads import FakeGoogleAds
from integration_tests.fakes.meta_ads import FakeMetaAds
from integration_tests.fakes.receiver import READS
from integration_tests.processes import PATIENCE
from integration_tests.scenarios.test_ad_audiences import Ads, person
from integration_tests.scenarios.test_names import move_the_schema
from integration_tests.shop import BLOCK, A, B, C, people

AUDIT_TESTS = "retl_sync_is_fresh", "retl_no_failed_rows"


def test_the_other_commands_and_the_audit_tests_run(shop, receiver):
    shop.write("models/health.sql", "select 1 as one")
    tests = [{f"dbt_retl.{name}": {"arguments": {"sync": "contacts"}}} for name in AUDIT_TESTS]
    shop.write("models/health.yml", {"models": [{"name": "health", "data_tests": tests}]})
    shop.sync(fields="all")
    shop.rows(A, B, C, (4, C[1], "pro"))
    shop.build("--exclude", "tag:retl_audit")
    assert C[1] in shop.retl("check", code=1)
    receiver.refuse = lambda change: change["match"]["email"] == B[1] and "no such mailbox"
    shop.run(code=1)
    assert "no such mailbox" in shop.retl("status", "contacts", "--key", "2")
    shop.retl("report", "--file", "report.html")
    assert "no such mailbox" in (shop.folder / "report.html").read_text()
    assert "ERROR=2" in shop.dbt("test", "-s", "tag:retl_audit", code=1)

    receiver.refuse = lambda change: None
    shop.rows((1, A[1], "pro"), B)
    shop.build("--exclude", "tag:retl_audit")
    assert "contacts" in shop.retl("plan", "--output", "markdown")
    shop.run()
    assert "ERROR=0" in shop.dbt("test", "-s", "tag:retl_audit")
    receiver.take()
    shop.retl("test", "contacts")
    assert [change["op"] for change in receiver.take()] == ["update"]

    shop.sync(name="people")
    shop.dbt("parse")
    shop.retl("prune", "--forget", "contacts")
    assert shop.audit("*", "retl_records") == []


def test_a_view_that_fails_on_being_read_blocks_only_its_own_sync(shop, receiver):
    number = "int64" if WAREHOUSE == "bigquery" else "bigint"
    view = f"select id, email, cast(email as {number}) as plan from raw.contacts"
    shop.write("models/a.sql", "{{ config(materialized='view') }} " + view)
    shop.sync("a", object="view")
    built, result = shop.build(), shop.run(code=1)
    assert "reading the model a failed" in result
    assert "@example.com" not in built.text + result.text
    assert set(receiver.tables) == {"contacts"}


def test_a_crash_leaves_in_doubt_little_more_than_was_sent(shop, receiver):
    shop.sync(mode="mirror", max_deletes="100%", options={"batch_size": 1})
    shop.destination(concurrency=1)
    shop.rows(*people(1000))
    shop.build()
    reached, killed = threading.Event(), threading.Event()
    receiver.before = lambda request: reached.set() or killed.wait(PATIENCE)
    runner = shop.start("dbt-retl", "run")
    assert reached.wait(PATIENCE), runner.output()
    runner.signal(signal.SIGKILL)
    runner.wait()
    killed.set()
    shop.sql("update shop_retl._retl_leases set seconds = 0 where true")

    shop.rows()
    shop.destination()
    shop.build()
    shop.run()
    deleted = [change for change in receiver.applied if change["op"] == "delete"]
    assert receiver.records() == []
    assert 1 <= len(deleted) <= 4, "one was in flight, and one waited behind it"


def test_looking_at_the_destination_repairing_it_and_sharing_it(shop, receiver):
    block = BLOCK | {"match": {"column": "email", "normalize": "email"}, "options": READS}
    shop.sync(blocks=[block, block | {"name": "twin"}])
    shop.rows(A, B, (3, "no address", "free"))
    receiver.tables["contacts"] = [{"email": A[1], "plan": A[2]}]
    shop.build()
    shop.retl("plan", "-s", "contacts", "--live")
    checked = shop.retl("check", "contacts", code=1)
    assert "the sync twin also writes plan in 2" in checked
    assert "has no value under `normalize: email`" in checked
    shop.retl("test", "contacts", "--key", "2")
    assert receiver.sent() == [("insert", B[1])]
    shop.run("-s", "contacts", code=1)
    assert "invalid" in shop.retl("status", "contacts", "--key", "3")

    receiver.tables["contacts"][0]["plan"] = "by hand"
    assert "1 edited" in shop.retl("drift", "contacts", "--sample", "2", code=1)
    shop.retl("drift", "contacts", "--repair")
    assert receiver.values() == {A[1]: A[2], B[1]: B[2]}


def test_a_state_is_baselined_adopted_moved_and_started_afresh(shop, receiver):
    shop.sync(mode="mirror")
    shop.build()
    shop.retl("reset", "contacts", "--baseline")

    shop.sync(mode="mirror", name="people")
    shop.rows((1, A[1], "pro"), B)
    shop.build()
    shop.run("--approve", shop.newest_plan("plan_id", "people")[0])
    shop.retl("reset", "people", "--renamed-from", "contacts")
    assert B[1] in shop.retl("status", "people", "--key", B[1])
    receiver.take()

    move_the_schema(shop)
    shop.retl("reset", "people", "--moved-from", "shop_retl")
    assert shop.deliver() == [("delete", C[1])]

    shop.sync(mode="mirror", name="people", object="elsewhere")
    shop.build()
    shop.retl("reset", "people", "--accept")
    assert shop.sql("select count(*) from shop_moved._retl_merged_records") == [(0,)]


def test_a_person_leaves_an_audience_and_one_who_shares_a_phone_stays(shop):
    with FakeMetaAds() as meta, FakeGoogleAds() as google:
        ads = Ads(shop, meta, google)
        google.membership_days = 30
        ads.build({1: person("leaves", 1), 2: person("stays", 1)})
        ads.finish()
        ads.build({2: person("stays", 1)})
        ads.finish()
        ads.assert_members("stays 1")
        assert sha("14155550101") not in ads.removals()


def test_notes_are_replaced_and_removed(shop):
    shop.build()
    with open_store(ProjectFiles(shop.folder)) as store:
        notes = Notes(store, "alerts")
        notes.update(kept="old", gone="soon")
        notes["kept"] = "it's new"
        del notes["gone"]
    assert shop.audit("name, value", "_retl_notes") == [("kept", "it's new")]


def test_a_record_that_another_sync_holds_is_spared_by_a_mirror_and_not_by_an_erasure(shop, receiver):
    erasures = {key: value for key, value in BLOCK.items() if key != "fields"} | {"mode": "archive"}
    shop.sync(
        blocks=[
            BLOCK | {"name": "free", "mode": "mirror", "where": "plan = 'free'", "max_deletes": "100%"},
            BLOCK | {"name": "everyone", "mode": "mirror"},
            erasures | {"name": "erasures", "where": "plan = 'erase'"},
        ]
    )
    shop.deliver()
    shop.rows((1, A[1], "pro"), (2, B[1], "erase"), C)
    shop.build()
    shop.run("--exclude", "everyone")
    assert receiver.sent() == [("delete", B[1])]
