"""`dbt-retl test`."""

import hashlib
import threading

from integration_tests.fakes.salesforce import FakeSalesforce
from integration_tests.fakes.server import Response
from integration_tests.shop import BLOCK, A, B, C, people


def trial(shop, *args, sync="contacts", code=0):
    return shop.retl("test", sync, *args, "--output", "json", code=code).json()


def test_a_pending_row_is_sent_once_and_audited_and_a_delivered_one_again(shop, receiver):
    shop.sync(mode="mirror")
    shop.rows(A, B, C, (4, None, "free"))
    shop.build()

    shown = shop.retl("test", "contacts", "--key", "2")
    assert receiver.sent() == [("insert", "b@example.com")]
    assert f"POST {receiver.url}/contacts" in shown
    assert '"fields":{"email":"b@example.com","plan":"free"}' in shown
    assert "HTTP 200" in shown
    assert "no way to tell" in shown
    assert shop.audit("primary_key, op, status", "retl_changelog") == [("2", "insert", "succeeded")]
    assert shop.audit("triggered_by, inserted, pending", "retl_runs") == [("test", 1, 2)]

    assert "is null or blank" in shop.retl("test", "contacts", "--key", "4", code=2)
    assert "no pending or delivered row" in shop.retl("test", "contacts", "--key", "9' or '1'='1", code=2)
    shop.run(code=1)
    assert receiver.sent() == [("insert", "a@example.com"), ("insert", "c@example.com")]

    state = shop.audit("*", "_retl_records")
    again = trial(shop, "--key", "3")
    assert (again["repeat"], again["status"]) == (True, "succeeded")
    assert [(change["op"], change["fields"]) for change in receiver.take()] == [
        ("update", {"email": "c@example.com", "plan": "pro"})
    ]
    assert shop.audit("triggered_by, updated", "retl_runs", f"run_id = '{again['run_id']}'") == [("test", 1)]
    receiver.refuse = lambda change: "no such plan"
    refused = trial(shop, code=1)
    assert (refused["status"], refused["requests"][0]["status"]) == ("rejected", 400)
    assert "no such plan" in refused["error"]
    assert shop.audit("*", "_retl_records") == state
    receiver.refuse = lambda change: None

    shop.rows(A, B)
    shop.build()
    assert trial(shop)["op"] == "update"
    assert len(receiver.values()) == 3
    assert trial(shop, "--key", "3")["effect"] == "deleted"
    assert sorted(receiver.values()) == ["a@example.com", "b@example.com"]
    receiver.take()
    assert shop.deliver() == []


def test_it_reads_the_record_back_and_says_whether_it_matched(pg_shop):
    shop = pg_shop
    shop.sync(object="Contact", match={"column": "email", "field": "Email"}, fields={"LastName": "plan"})
    shop.build()
    with FakeSalesforce() as org:
        shop.destination("salesforce", **org.settings)
        planted = org.plant("Contact", Email="a@example.com", LastName="old")

        matched = trial(shop, "--key", "1")
        assert (matched["effect"], matched["warnings"]) == ("updated", [])
        assert matched["read_back"] == [{"id": planted, "fields": {"Email": "a@example.com", "LastName": "free"}}]
        assert [request["method"] for request in matched["requests"]] == ["PATCH"]

        created = shop.retl("test", "contacts", "--key", "2")
        assert "It created a record." in created
        assert "Warning" not in created
        assert not any(secret in created for secret in (*org.tokens, org.CLIENT_SECRET, "oauth2", "Bearer"))

        contacts = org.org.table("Contact")
        contacts.update(contacts.parse({"Id": org.records("Contact")[1]["Id"], "Email": "edited@example.com"}))
        assert "An update was expected, and a record was created" in shop.retl("test", "contacts", "--key", "2")
        assert len(org.records("Contact")) == 3

        org.plant("Contact", Email=C[1], LastName=C[2])
        right = shop.retl("test", "contacts", "--key", "3")
        assert "already right, so it wrote nothing" in right
        assert "PATCH" not in right

        shop.run()
        shop.rows((1, "new@example.com", "free"), B, C, (4, "d@example.com", "pro"))
        shop.build()
        renamed = trial(shop)
        assert (renamed["primary_key"], renamed["effect"], renamed["warnings"]) == ("1", "updated", [])
        assert renamed["read_back"][0] == {"id": planted, "fields": {"Email": "new@example.com", "LastName": "free"}}


def test_what_a_test_could_harm_is_refused(pg_shop, receiver):
    shop = pg_shop
    modes = {"mirrored": "mirror", "kept": "upsert", "events": "append_only", "whole": "full_refresh"}
    blocks = [BLOCK | {"name": name, "object": name, "mode": mode} for name, mode in modes.items()]
    shop.sync(blocks=[*blocks, BLOCK | {"name": "off", "enabled": False}])
    shop.rows(*people(30))
    shop.build()

    assert "Name one of" in shop.retl("test", "contacts", code=2)
    assert "would drop all the others" in shop.retl("test", "whole", code=2)
    assert "`enabled: false`" in shop.retl("test", "off", code=2)
    assert receiver.requests == []

    assert trial(shop, "--key", "7", sync="events")["effect"] == "created"
    assert "sends no row twice" in shop.retl("test", "events", "--key", "7", code=2)
    assert "held" in shop.run("-s", "events", code=1)
    assert receiver.sent() == [("insert", "user7@example.com")]

    shop.run("-s", "mirrored", "kept")
    receiver.take()
    shop.rows(people(30)[-1])
    shop.build()
    assert "sends no delete of a held plan" in shop.retl("test", "mirrored", "--key", "1", code=1)
    trial(shop, sync="kept")
    assert receiver.sent() == [("update", "user30@example.com")]

    arrived, release = threading.Event(), threading.Event()
    receiver.before = lambda request: (arrived.set(), release.wait(60))
    first = shop.start("dbt-retl", "test", "kept")
    assert arrived.wait(60)
    assert trial(shop, sync="kept", code=1)["status"] == "busy"
    release.set()
    first.wait(0)
    assert len(receiver.take()) == 1

    shop.destination(base_url=f"{receiver.url}/elsewhere")
    assert "another account" in trial(shop, sync="kept", code=1)["error"]
    shop.destination()
    shop.dbt("run", "-s", "contacts", "--empty")
    assert trial(shop, "--key", "30", sync="kept", code=1)["status"] == "blocked"
    assert receiver.sent() == []


def test_keys_can_be_hashed_or_composite_and_secrets_stay_hidden(pg_shop, receiver):
    shop = pg_shop
    match = {"column": "email", "field": "digest", "hash": "sha256"}
    shop.sync(
        blocks=[
            BLOCK | {"name": "hashed", "primary_key": "email", "match": match},
            BLOCK | {"name": "both", "primary_key": ["id", "email"], "match": match},
        ]
    )
    shop.destination(base_url=f"{receiver.url}/hook/abc?key=xyz", headers={"X-Key": "header-secret"})
    shop.build()
    digest = hashlib.sha256(b"b@example.com").hexdigest()

    receiver.fail(Response(200, {"echo": "header-secret"}), after_handling=True)
    shown = shop.retl("test", "hashed", "--key", "b@example.com")
    assert receiver.sent() == [("insert", digest)]
    assert f"POST {receiver.url}/***/contacts?***" in shown
    assert '"echo": "***"' in shown
    assert not any(secret in shown for secret in ("b@example.com", "header-secret", "abc", "xyz"))

    assert trial(shop, "--key", '[2, "b@example.com"]', sync="both")["primary_key"] == f'[2,"{digest}"]'
    assert trial(shop, "--key", f'[2,"{digest}"]', sync="both")["repeat"]
    assert receiver.sent() == [("insert", digest), ("update", digest)]


def test_a_row_that_where_has_ruled_out_is_never_the_sample(pg_shop, receiver):
    pg_shop.sync(where="plan = 'free'")
    pg_shop.deliver()
    pg_shop.deliver((1, A[1], "opted out"), B)
    trial(pg_shop)
    assert receiver.sent() == [("update", B[1])]

    pg_shop.deliver((1, A[1], "opted out"), (2, B[1], "opted out"))
    assert "no row to send was found" in pg_shop.retl("test", "contacts", code=2)
    assert receiver.sent() == []
