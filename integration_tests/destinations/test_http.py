import base64
import hmac
import logging
from decimal import Decimal
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.builtin.http import Http
from dbt_retl.destinations.changes import Fatal
from dbt_retl.destinations.contract import SyncInfo
from dbt_retl.errors import ConfigError
from dbt_retl.testing.conformance import AWKWARD, Conformance, Rig
from dbt_retl.testing.driver import Driver
from dbt_retl.testing.rig import SAMPLES
from integration_tests.fakes.rest import BAD_PLAN, BY_ID, CLIENT, FIND, IN_BULK, JOB, ONE_BY_ONE, RestApi, bulk
from integration_tests.fakes.server import DROP, Response

FIELDS = {"email": "text", "plan": "text", "seats": "number"}
KEYED = {"idempotency_header": "Idempotency-Key"}
NO_CONTACT = {"missing": {"message": "no such contact"}}
VOUCHED = ONE_BY_ONE | {
    name: {"method": method, "path": "contacts/{email}", "results": NO_CONTACT}
    for name, method in (("update", "PATCH"), ("delete", "DELETE"))
}
AS_JOBS = IN_BULK | {
    name: IN_BULK[name] | {"path": f"jobs/{name}", "job": JOB} for name in ("upsert", "update", "delete")
}


@pytest.fixture
def api():
    with RestApi() as api:
        yield api


def driver(api, options=None, mode="mirror", object="changes", **more):
    return Driver(Http, api.settings(**more), SyncInfo("contacts", object, mode, ("email",), FIELDS), options)


def contact(driver, name, plan="free", op="insert", former=(), **flags):
    former = [{"email": old} for old in former]
    return driver.change(op, {"email": name, "plan": plan}, former=former, **flags)


def send(driver, *changes):
    return driver.run(changes).statuses(changes)


def held(api):
    return sorted((record["email"], record.get("plan")) for record in api.records.values())


class ApiRig(Rig):
    bad_value = BAD_PLAN

    def __init__(self, api, options):
        self.api, self.options = api, options
        # The default request of this API answers "ok" to any delete.
        self.tells_missing = "delete" in options

    def driver(self, mode):
        return driver(self.api, self.options, mode, **KEYED)

    def landed(self):
        return held(self.api)

    def plant(self, key, value):
        self.api.add({"email": key, "plan": value})

    def lose_next_write_reply(self):
        self.api.fail(DROP, when=lambda request: request.method == "POST", after_handling=True)
        return True

    def go_down(self):
        self.api.fail(Response(503), times=float("inf"))
        return True

    def answer_next_write(self, content_type, body):
        reply = Response(200, body, {"Content-Type": content_type})
        self.api.fail(reply, when=lambda request: request.method != "GET")
        # To a single request, any JSON that reports no failure is a reply.
        return self.options not in (VOUCHED, BY_ID)

    def typed_driver(self):
        fields = {"email": "text"} | {kind: kind for kind in SAMPLES}
        info = SyncInfo("contacts", "changes", "upsert", ("email",), fields)
        return Driver(Http, self.api.settings(), info, self.options) if "find" in self.options else None

    def edit_key(self, old, new):
        self.api.records[self.api.find(old)]["email"] = new
        return "get" in self.options

    def jobs_started(self):
        return len(self.api.jobs) if self.options is AS_JOBS else None


class TestHttp(Conformance):
    destination = Http

    @pytest.fixture(params=["default", "one by one", "in bulk", "by id", "as jobs"])
    def rig(self, request, api):
        results = {"key": "change_id", "success": {"status": "ok"}, "missing": {"status": "not_found"}}
        default = {"clear": "DELETE contacts", "results": results, "find": FIND}
        styles = {"default": default, "one by one": VOUCHED, "in bulk": IN_BULK, "by id": BY_ID, "as jobs": AS_JOBS}
        return ApiRig(api, styles[request.param])


class TestDefaultRequest:
    def test_its_shape(self, api):
        sync = driver(api)
        delete = contact(sync, "gone", op="delete")
        rename = contact(sync, "new", None, "update", former=["old"])
        cautious = contact(sync, "c", AWKWARD, "update", must_exist=True)
        assert send(sync, delete, rename, cautious) == ["succeeded"] * 3
        assert [request.json() for request in api.requests] == [
            [{"change_id": delete.change_id, "op": "delete", "match": {"email": "gone"}}],
            [
                {
                    "change_id": rename.change_id,
                    "op": "update",
                    "match": {"email": "old"},
                    "fields": {"email": "new", "plan": None},
                },
                {
                    "change_id": cautious.change_id,
                    "op": "update",
                    "match": {"email": "c"},
                    "fields": {"email": "c", "plan": AWKWARD},
                    "create": False,
                },
            ],
        ]

    def test_the_warehouses_text_goes_as_it_is(self, api):
        sync = driver(api)
        text = '{"email" : "a", "seats": 12345678901234567890.1234567890, "plan": "\\u00e9"}'
        send(sync, contact(sync, "a")._replace(payload=text))
        assert text.encode() in api.requests[0].body

    @pytest.mark.parametrize(
        ("base", "object", "target"),
        [
            ("/changes", "", "/changes"),
            ("/changes/", "", "/changes/"),
            ("/", "/changes", "/changes"),
            ("/v1/?key=k", "changes?dry=0", "/v1/changes?key=k&dry=0"),
        ],
    )
    def test_its_address(self, api, base, object, target):
        sync = driver(api, object=object, base_url=api.url + base)
        send(sync, contact(sync, "a"))
        assert [request.target for request in api.requests] == [target]

    def test_a_repeat_has_the_same_ids_and_every_former_value_has_its_own(self, api):
        api.add({"email": "second", "plan": "free"})
        api.fail(DROP, after_handling=True)
        sync = driver(api, **KEYED)
        assert send(sync, contact(sync, "third", "pro", "update", former=["first", "second"])) == ["succeeded"]
        first, repeat = api.requests
        assert first.body == repeat.body
        assert first.headers["idempotency-key"] == repeat.headers["idempotency-key"]
        assert [item["match"]["email"] for item in first.json()] == ["first", "second"]
        assert len({item["change_id"] for item in first.json()}) == 2

    def test_two_bad_rows_in_a_thousand_fail_alone(self, api):
        sync = driver(api)
        changes = [contact(sync, f"u{n}", BAD_PLAN if n in (7, 512) else "free") for n in range(1000)]
        delivered = sync.run(changes)
        assert len(api.records) == delivered.statuses(changes).count("succeeded") == 998
        assert all(f"unknown plan for u{n}" in delivered[changes[n]].error for n in (7, 512))

    @pytest.mark.parametrize("status", [404, 405, 403])
    def test_a_wrong_address_blames_no_row(self, api, status):
        api.fail(Response(status))
        sync = driver(api)
        delivered = sync.run([contact(sync, "a", op="delete"), contact(sync, "b", op="delete")])
        assert f"HTTP {status}" in str(delivered.error)
        assert (delivered.outcomes, len(api.requests)) == ({}, 1)


@pytest.mark.parametrize("options", [None, pytest.param(ONE_BY_ONE, marks=pytest.mark.slow)])
def test_a_sync_whose_every_row_is_refused_stops_early(api, options):
    sync = driver(api, options)
    delivered = sync.run([contact(sync, f"u{n}", BAD_PLAN) for n in range(20_000 if not options else 2000)])
    assert "refuses every row" in str(delivered.error)
    assert "unknown plan" in str(delivered.error)
    assert len(api.requests) < 1000


@pytest.mark.parametrize("options", [None, ONE_BY_ONE, IN_BULK])
def test_a_delete_in_doubt_covers_every_value(api, options):
    for name in ("old", "new", "other"):
        api.add({"email": name, "plan": "free"})
    sync = driver(api, options)
    assert send(sync, contact(sync, "new", op="delete", former=["never", "old"])) == ["succeeded"]
    assert held(api) == [("other", "free")]


class TestSingleRequests:
    def test_an_update_falls_back_to_create_and_the_id_is_read(self, api):
        sync = driver(api, {**ONE_BY_ONE, "create": {"path": "contacts", "results": {"id": "id"}}}, **KEYED)
        change = contact(sync, "a")
        assert sync.run([change])[change].destination_id == "c1"
        assert [(r.method, r.path) for r in api.requests] == [
            ("PATCH", "/contacts/a"),
            ("POST", "/contacts"),
            ("PATCH", "/contacts/a"),
        ]
        assert api.requests[1].headers["idempotency-key"] == change.change_id

    def test_a_lost_reply_makes_no_second_record_without_an_idempotency_key(self, api):
        api.fail(DROP, when=lambda request: request.method == "POST", after_handling=True)
        sync = driver(api, ONE_BY_ONE)
        assert send(sync, contact(sync, "a")) == ["succeeded"]
        assert held(api) == [("a", "free")]

    def test_a_rename_tries_each_former_value(self, api):
        id = api.add({"email": "second"})
        sync = driver(api, {"upsert": "PUT contacts/{email}", "update": "PATCH contacts/{email}"}, "upsert")
        send(sync, contact(sync, "third", "pro", "update", former=["first", "second"]))
        assert api.records == {id: {"email": "third", "plan": "pro"}}

    def test_a_rename_that_no_request_can_express_is_not_a_silent_copy(self, api):
        api.add({"email": "old", "plan": "free"})
        for keep, status, emails in [(False, "invalid", ["old"]), (True, "succeeded", ["new", "old"])]:
            sync = driver(api, {"upsert": "PUT contacts/{email}", "keep_old_on_rename": keep}, "upsert")
            assert send(sync, contact(sync, "new", op="update", former=["old"])) == [status]
            assert [email for email, _ in held(api)] == emails

    @pytest.mark.parametrize("value", [".", "..", "", " ", None, "x" * 9000], ids=lambda v: repr(v)[:8])
    def test_a_value_that_would_change_the_path_is_not_sent(self, api, value):
        sync = driver(api, ONE_BY_ONE)
        assert send(sync, contact(sync, value, op="delete"), contact(sync, value)) == ["invalid"] * 2
        assert not api.requests

    def test_any_other_value_stays_one_segment(self, api):
        sync = driver(api, {"delete": "DELETE contacts/{email}?by={email}"}, "delete_only")

        @settings(derandomize=True, deadline=None, max_examples=60, database=None)
        @given(st.text("./%?#&=+ \\\n{}é2eE", min_size=1).filter(lambda v: v.strip() not in ("", ".", "..")))
        def check(value):
            api.add({"email": value})
            send(sync, contact(sync, value, op="delete"))
            request = api.requests[-1]
            assert [unquote(part) for part in request.path.split("/")] == ["", "contacts", value]
            assert (request.query, api.records) == ({"by": value}, {})

        check()

    def test_a_body_template_keeps_types_and_leaves_out_absent_fields(self, api):
        body = {
            "email": "{email}",
            "in": {"n": ["{seats}", 1]},
            "note": "{seats} for {email}",
            "plan": "{plan}",
        }
        sync = driver(api, {"create": {"path": "contacts", "body": {**body, "q": "{ id }"}}}, "append_only")
        seats = Decimal("1234567890123456.78")
        send(sync, sync.change("insert", {"email": '"{seats}', "seats": seats}))
        assert api.records["c1"] == {
            "email": '"{seats}',
            "in": {"n": [seats, 1]},
            "note": '1234567890123456.78 for "{seats}',
            "q": "{ id }",
        }

    def test_a_path_takes_a_field_that_did_not_change(self, api):
        sync = driver(api, {"update": "PATCH contacts/{email}?plan={plan}"}, "update_only")
        change = contact(sync, "a", op="update", previous_json='{"email":"a","plan":"free"}')
        sync.run([change], Shape(only_changed=True))
        assert (api.requests[0].query, api.requests[0].json()) == ({"plan": "free"}, {"email": "a"})

    def test_a_form_and_headers_of_its_own(self, api):
        body = {"to": "{email}", "meta": {"seats": "{seats}", "plan": "{plan}"}, "tags[]": ["a&b", True]}
        request = {"body": body, "format": "form", "headers": {"X-Row": "row {email}", "x-api": "2"}}
        sync = driver(api, {"create": request}, "append_only", headers={"X-Api": "1", "X-Key": "the-api-key"})
        api.fail(Response(200, "OK"))
        rows = [{"email": email, "seats": Decimal("1.50"), "plan": None} for email in ("a+b=c", "a\r\nX-Key: b", "é")]
        assert send(sync, *(sync.change("insert", row) for row in rows)) == ["succeeded", "invalid", "invalid"]
        (sent,) = api.requests
        assert sent.body == b"to=a%2Bb%3Dc&meta%5Bseats%5D=1.50&meta%5Bplan%5D=&tags%5B%5D=a%26b&tags%5B%5D=true"
        assert [sent.headers.get_all(name) for name in ("content-type", "x-row", "x-api", "x-key")] == [
            ["application/x-www-form-urlencoded"],
            ["row a+b=c"],
            ["2"],
            ["the-api-key"],
        ]

    def test_a_404_page_is_a_404_like_any_other(self, api):
        api.fail(Response(404, "<html>Not found</html>", {"Content-Type": "text/html"}))
        sync = driver(api, {"delete": {"path": "{email}", "results": {"missing": {"@status": 404}}}}, "archive")
        assert send(sync, contact(sync, "a", op="delete")) == ["succeeded"]

    def test_a_former_value_that_no_path_can_hold_does_not_stop_a_delete(self, api):
        api.add({"email": "a"})
        sync = driver(api, VOUCHED)
        assert send(sync, contact(sync, "", op="delete", former=["..", "a"])) == ["succeeded"]
        assert not api.records


def test_a_batch_goes_in_a_form_as_json(api):
    api.fail(Response(200, "1"))
    sync = driver(api, {"create": {"format": "form", "batch": {"data": "{@rows}", "v": 2}}}, "append_only")
    assert send(sync, contact(sync, "a")) == ["succeeded"]
    assert api.requests[0].form() == {"data": '[{"email":"a","plan":"free"}]', "v": "2"}


class TestJobs:
    def sync(self, api, mode="upsert", job=JOB, **results):
        request = bulk("jobs/upsert", {"properties": "{@fields}"}, id="id", **results) | {"job": job}
        return driver(api, {"upsert": request, "clear": "DELETE contacts"}, mode)

    @pytest.mark.parametrize("results", [{}, {"key": "email"}], ids=str)
    def test_after_a_crash_some_of_its_rows_get_their_own_results(self, api, results):
        sync = self.sync(api, **results)
        changes = [contact(sync, "a"), contact(sync, "b", BAD_PLAN), contact(sync, "c")]
        sync.crash(changes)
        later = [change._replace(in_doubt=True) for change in (changes[2], changes[1])]
        delivered = sync.run(later)
        assert (delivered[later[0]].destination_id, delivered[later[1]].error) == (api.find("c"), "unknown plan for b")
        assert len(api.jobs) == 1

    def test_a_failed_job_confirms_nothing_and_is_sent_again(self, api):
        sync = self.sync(api, job=JOB | {"results_at": None})
        api.fail(Response(200, {"state": "failed"}), when=lambda request: request.method == "GET")
        delivered = sync.run([change := contact(sync, "a")])
        assert (delivered[change].status, sync.memo) == ("unanswered", {})
        assert "failed" in str(delivered.error)

    def test_a_wrong_path_loses_no_job_and_a_forgotten_one_is_sent_again(self, api):
        sync = self.sync(api, job=JOB | {"path": "imports/{@job}"})
        change = contact(sync, "a", in_doubt=True)
        for _ in range(2):
            assert "options.upsert.job.missing" in str(sync.run([change]).error)
        assert len(api.jobs) == 1
        mended = self.sync(api, job=JOB | {"missing": {"@status": 404}})
        mended.memo.update(sync.memo)
        api.fail(Response(404), when=lambda request: request.path == "/jobs/0", times=float("inf"))
        assert (send(mended, change), len(api.jobs)) == (["succeeded"], 2)

    def test_a_job_from_before_a_crash_ends_before_the_next_clear(self, api):
        sync = self.sync(api, "full_refresh")
        kept = contact(sync, "kept", in_doubt=True)
        sync.crash([kept, contact(sync, "gone")])
        assert send(sync, kept) == ["succeeded"]
        assert (held(api), api.jobs[0]["polls"]) == ([("kept", "free")], 2)

    def test_a_clear_is_waited_for(self, api):
        api.add({"email": "stale"})
        results = {"success": {"state": "done"}}
        clear = {"method": "POST", "path": "jobs/delete", "body": {"records": [{"where": {"email": "stale"}}]}}
        clear |= {"job": JOB | {"results_at": None}, "results": results}
        sync = driver(api, {"clear": clear}, "full_refresh")
        assert not list(sync.destination.problems())
        assert send(sync, contact(sync, "stale", "new")) == ["succeeded"]
        assert held(api) == [("stale", "new")]


class TestResults:
    def sync(self, api, **results):
        return driver(api, {"upsert": bulk("bulk/upsert", {"properties": "{@fields}"}, **results)}, "upsert")

    def test_shuffled_and_lower_cased_results_land_on_their_own_rows(self, api):
        api.edit_results = lambda results: [{**r, "email": r["email"].lower()} for r in reversed(results)]
        sync = self.sync(api, key="email", id="id")
        changes = [contact(sync, "Ana"), contact(sync, "Bo", BAD_PLAN), contact(sync, "cy")]
        delivered = sync.run(changes)
        assert delivered.statuses(changes) == ["succeeded", "rejected", "succeeded"]
        assert [delivered[c].destination_id for c in changes] == [api.find("Ana"), None, api.find("cy")]
        assert delivered[changes[1]].error == "unknown plan for Bo"

    def test_results_that_cannot_be_told_apart_confirm_nothing(self, api):
        api.edit_results = lambda results: [{**r, "email": r["email"].lower()} for r in results]
        sync = self.sync(api, key="email")
        assert send(sync, contact(sync, "Ana"), contact(sync, "ana", BAD_PLAN)) == ["rejected"] * 2

    @pytest.mark.parametrize(("results", "first"), [({"key": "email"}, "succeeded"), ({}, "rejected")])
    def test_a_row_without_a_result_is_in_doubt(self, api, results, first):
        api.edit_results = lambda results: results[:1]
        sync = self.sync(api, **results)
        changes = [contact(sync, "a"), contact(sync, "b")]
        delivered = sync.run(changes)
        assert delivered.statuses(changes) == [first, "rejected"]
        assert delivered[changes[1]].in_doubt

    @pytest.mark.parametrize(
        "body",
        [
            {"data": {"results": [None]}},
            {"data": {"results": [{"status": "queued"}]}},
        ],
    )
    def test_a_200_alone_confirms_nothing(self, api, body):
        api.fail(Response(200, body))
        sync = self.sync(api)
        assert send(sync, contact(sync, "a")) == ["rejected"]


class TestRepliesWithNoResults:
    @pytest.mark.parametrize(
        "reply",
        [
            Response(207, []),
            Response(206, "OK"),
            Response(200, "<div>Welcome</div>", {"Content-Type": "text/html"}),
            *(
                Response(200, body)
                for body in [
                    "\n<!DOCTYPE html><title>Sign in</title>",
                    "<result><success>false</success></result>",
                    "invalid_token",
                    "ERROR: 2 rows failed",
                    '{"results": [{"id": 1',
                    '{"ok": true}\n{"ok": false}',
                    "false",
                    {"ok": False},
                    {"Success": "false"},
                    {"status": "error"},
                    {"status": "PARTIAL_SUCCESS"},
                    {"status": 0, "error": "no"},
                    {"code": 401},
                    {"message": "Invalid API key"},
                    {"errors": [{"index": 1}]},
                    {"errcode": 40001},
                    {"failed": 3},
                    {"summary": {"failedRecordCount": 1}},
                    {"accepted": 0},
                    {"data": {"save": {"userErrors": [{"field": "plan"}]}}},
                    {"items": [{"index": {"status": 409}}]},
                    [{"email": "a", "status": "not_found"}],
                    [{"email": "a", "result": {"error": "no"}}],
                    [True, False],
                ]
            ),
        ],
        ids=lambda reply: f"{reply.status} {reply.body}",
    )
    @pytest.mark.parametrize("options", [None, {"upsert": "PUT contacts/{email}"}], ids=["batch", "single"])
    def test_one_that_objects_confirms_nothing_and_blames_no_row(self, api, options, reply):
        api.fail(reply)
        sync = driver(api, options, "upsert")
        delivered = sync.run([change := contact(sync, "a")])
        assert "results how to read it" in str(delivered.error)
        assert (delivered[change].status, delivered[change].in_doubt) == ("unanswered", True)

    @pytest.mark.parametrize(
        "body",
        [
            "",
            "OK",
            "Accepted 1 row, 0 errors",
            "1",
            "null",
            {"ok": True, "error": None, "errors": [], "failed": 0, "accepted": 1},
            {"errcode": 0, "errmsg": "ok", "status": 200},
            {"error": {"code": 0, "message": ""}, "success": 1},
            {"accepted": 0, "duplicates": 1},
            {"id": 7, "email": "A", "error": "card declined", "status": "FAILED", "ok": False},
            {"data": [{"fields": {"email": "a", "error": "card declined", "job": {"failed": 2}}}]},
            {"email": "a", "code": 415, "failed_logins": 3, "last_payment": {"status": "failed"}},
        ],
        ids=str,
    )
    def test_a_plain_one_or_an_echo_confirms(self, api, body):
        api.fail(Response(200, body, {"Content-Type": "text/html"}))
        sync = driver(api, mode="upsert")
        row = {"email": "a", "error": "card declined", "status": "failed", "ok": False, "job": {"failed": 2}}
        assert send(sync, sync.change("insert", row)) == ["succeeded"]

    @pytest.mark.parametrize("body", [{"ok": False}, {"email": "a", "error": "another"}], ids=str)
    def test_a_field_of_the_same_name_excuses_no_failure(self, api, body):
        api.fail(Response(200, body))
        sync = driver(api, mode="upsert")
        assert send(sync, sync.change("insert", {"email": "a", "ok": False, "error": "ours"})) == ["unanswered"]

    def test_a_delete_that_touched_nothing_proves_nothing(self, api):
        api.fail(Response(200, {"deletedCount": 0}))
        sync = driver(api, ONE_BY_ONE)
        assert send(sync, contact(sync, "a", op="delete")) == ["unanswered"]
        assert not sync.memo

    def test_a_page_is_no_rows_fault_with_results_either(self, api):
        for options in (IN_BULK, {"upsert": {"path": "contacts", "results": {"id": "id"}}}):
            api.fail(Response(200, "<html>Sign in</html>"))
            sync = driver(api, options, "upsert")
            assert send(sync, contact(sync, "a")) == ["unanswered"]

    def test_results_that_only_name_the_row_do_not_confirm_its_failure(self, api):
        request = bulk("bulk/upsert", {"properties": "{@fields}"}) | {
            "results": {"path": "data.results", "key": "email"}
        }
        sync = driver(api, {"upsert": request}, "upsert")
        assert send(sync, contact(sync, "a"), contact(sync, "b", BAD_PLAN)) == ["succeeded", "rejected"]

    @pytest.mark.parametrize("success", [{"lost": 0}, {"@status": 200}])
    def test_results_can_describe_one_reply_for_a_whole_batch(self, api, success):
        sync = driver(api, {"upsert": {"batch": True, "results": {"per_row": False, "success": success}}}, "upsert")
        assert not list(sync.destination.warnings())
        for reply, status in (
            (Response(200, {"lost": 0, "skipped": 1}), "succeeded"),
            (Response(202, {}), "unanswered"),
        ):
            api.fail(reply)
            assert send(sync, contact(sync, "a"), contact(sync, "b")) == [status] * 2

    def test_nothing_is_written_after_a_clear_that_objects(self, api):
        api.fail(Response(200, {"success": False}))
        sync = driver(api, ONE_BY_ONE, "full_refresh")
        assert "options.clear.results" in str(sync.run([contact(sync, "a")]).error)
        assert not api.records

    def test_an_event_must_be_confirmed_too(self, api):
        event = {"event_id": "e1", "status": "failed", "rejected": 3}
        with driver(api, **KEYED) as sync:
            for body in ("ok", event):
                api.fail(Response(200, body))
                sync.destination.post_event("hooks", event, "e1")
            sent = api.requests[0]
            assert (sent.path, sent.json(), sent.headers["idempotency-key"]) == ("/hooks", event, "e1")
            for reply in (Response(200, "<html>"), Response(200, {"ok": False}), Response(404)):
                api.fail(reply)
                with pytest.raises(Fatal, match="and the path"):
                    sync.destination.post_event("hooks", event, "e1")


class TestBare404:
    def test_proof_outlives_the_run_but_not_a_change_of_the_request(self, api):
        api.add({"email": "there"})
        sync = driver(api, ONE_BY_ONE, concurrency=1)
        absent = contact(sync, "absent", op="delete")
        assert send(sync, absent, contact(sync, "there", op="delete")) == ["waiting", "succeeded"]
        assert sync.run([absent])[absent].not_found
        moved = driver(api, ONE_BY_ONE | {"delete": "DELETE people/{email}"})
        moved.memo.update(sync.memo)
        assert send(moved, absent) == ["waiting"]

    @pytest.mark.parametrize(
        ("path", "missing", "status"),
        [
            ("contacts", NO_CONTACT["missing"], "succeeded"),
            ("people", NO_CONTACT["missing"], "waiting"),
            ("contacts", {"@status": 404}, "succeeded"),
        ],
    )
    def test_results_missing_vouches_for_it(self, api, path, missing, status):
        sync = driver(api, {"delete": {"path": path + "/{email}", "results": {"missing": missing}}}, "archive")
        outcome = sync.run([change := contact(sync, "a", op="delete")])[change]
        assert (outcome.status, outcome.not_found) == (status, status == "succeeded")

    def test_a_first_load_proves_update_on_one_record(self, api):
        sync = driver(api, ONE_BY_ONE, **KEYED)
        assert set(send(sync, *(contact(sync, str(n)) for n in range(20)))) == {"succeeded"}
        assert (len(api.records), len(api.requests)) == (20, 41)

    def test_a_record_that_shows_late_proves_update_in_the_next_run(self, api):
        sync = driver(api, ONE_BY_ONE, concurrency=1)
        api.fail(Response(404), when=lambda request: request.method == "PATCH", times=2)
        changes = [contact(sync, "a"), contact(sync, "b")]
        assert send(sync, *changes) == ["waiting"] * 2
        assert send(sync, *changes) == ["succeeded"] * 2
        assert held(api) == [("a", "free"), ("b", "free")]

    def test_a_wrong_update_path_makes_no_copy_of_a_delivered_row_and_confirms_no_clear(self, api):
        sync = driver(api, ONE_BY_ONE | {"update": "PATCH people/{email}"})
        changes = [
            contact(sync, "a", op="update"),
            contact(sync, "b", op="update", former=["old"]),
            contact(sync, "c", None, "update", must_exist=True, clears=True),
        ]
        assert send(sync, *changes) == ["waiting"] * 3
        assert not api.records


class TestCredentials:
    def oauth(self, api, **more):
        api.tokens = []
        auth = {
            "type": "OAuth",
            "token_url": f"{api.url}/token",
            "client_id": CLIENT[0],
            "client_secret": CLIENT[1],
        }
        return driver(api, {"batch_size": 1}, auth=auth | more, concurrency=1)

    @pytest.mark.parametrize(
        ("more", "header"),
        [
            ({"auth": {"type": "bearer", "token": "bearer-token-1\n"}}, "Bearer bearer-token-1"),
            (
                {"auth": {"type": "basic", "username": "ana", "password": "pässword"}},
                "Basic YW5hOnDDpHNzd29yZA==",
            ),
            ({"headers": {"Authorization": "Token header-token-2"}}, "Token header-token-2"),
        ],
    )
    def test_fixed_credentials_are_sent_and_never_shown(self, api, more, header):
        api.authorization = header
        sync = driver(api, **more)
        assert send(sync, contact(sync, "a")) == ["succeeded"]
        api.fail(Response(401, f"{header.split()[1]} is revoked"))
        assert ": *** is revoked" in str(sync.run([contact(sync, "b")]).error)

    @pytest.mark.parametrize("client_auth", ["basic", "body"])
    def test_one_401_costs_one_new_token(self, api, client_auth):
        sync = self.oauth(api, client_auth=client_auth, scope="contacts.write")
        api.fail(Response(401), when=lambda request: b'"b"' in request.body)
        assert send(sync, *(contact(sync, name) for name in "abc")) == ["succeeded"] * 3
        assert len(api.tokens) == 2
        assert api.requests[0].form()["scope"] == "contacts.write"

    def test_a_lasting_401_blames_no_row(self, api):
        sync = self.oauth(api)
        api.fail(Response(401), when=lambda request: request.path == "/changes", times=float("inf"))
        delivered = sync.run([contact(sync, "a"), contact(sync, "b")])
        assert "credentials" in str(delivered.error)
        assert (delivered.outcomes, len(api.tokens)) == ({}, 2)

    def test_a_timestamped_signature(self, api):
        api.signing_key = "signing-key"
        sync = driver(api, signing={"secret": "signing-key", "prefix": "v1=", "timestamp_header": "X-Timestamp"})
        assert send(sync, contact(sync, "世界")) == ["succeeded"]

    def test_a_signature_of_the_body_alone(self, api):
        sync = driver(api, signing={"secret": "signing-key", "algorithm": "SHA512", "encoding": "base64"})
        send(sync, contact(sync, "a"))
        (request,) = api.requests
        assert base64.b64decode(request.headers["x-signature"]) == hmac.digest(b"signing-key", request.body, "sha512")

    def test_a_redirect_is_not_followed(self, api):
        with RestApi() as elsewhere:
            api.fail(Response(307, headers={"Location": f"{elsewhere.url}/changes"}))
            sync = driver(api, headers={"X-Api-Key": "redirected-key"})
            assert "Redirects are not followed" in str(sync.run([contact(sync, "a")]).error)
            assert not elsewhere.requests

    def test_a_token_in_the_url_is_in_no_error_and_no_log(self, api, caplog):
        caplog.set_level(logging.DEBUG)
        path = "/hooks/T0K3N-in-path?key=T0K3N-in-query"
        api.fail(Response(500, f"cannot serve {path}"), times=float("inf"))
        sync = driver(api, object="", base_url=api.url + path)
        delivered = sync.run([contact(sync, "a")])
        assert "HTTP 500" in str(delivered.error) and "HTTP 500" in caplog.text
        assert "T0K3N" not in f"{delivered!r} {delivered.error} {caplog.text}"


def test_nothing_is_written_if_the_dataset_was_not_cleared(api):
    sync = driver(api, {"clear": "DELETE nowhere"}, "full_refresh")
    assert "not cleared" in str(sync.run([contact(sync, "a")]).error)
    assert not api.records


@pytest.mark.parametrize(
    ("mode", "options", "problem"),
    [
        ("full_refresh", {}, "Add options.clear"),
        ("mirror", {"upsert": "PUT contacts/{email}"}, "Add options.delete"),
        ("upsert", {"create": "POST contacts"}, "both update and create"),
        ("update_only", {"upsert": "PUT contacts/{email}"}, "Add options.update"),
        ("update_only", {}, "options.results.missing"),
        ("update_only", {"update": {"batch": True}}, "options.update.results.missing"),
        ("update_only", {"upsert": {"body": "{@change}"}}, "options.upsert.results.missing"),
        ("update_only", {"results": {"missing": {"@status": 404}}}, "cannot say which record"),
        ("append_only", {"update": "PUT contacts/{email}"}, "Add options.create"),
        ("upsert", {"upsert": "PUT contacts/{emial}"}, "Did you mean 'email'?"),
        ("delete_only", {"delete": "DELETE contacts"}, "does not say which record"),
        ("delete_only", {"delete": "DELETE {plan}/{email}"}, "{plan} has no value"),
        ("upsert", {"upsert": {"path": "contacts/{email}", "batch": True}}, "cannot hold a row's value"),
        ("upsert", {"update": {"batch": True}, "create": "POST"}, "results.missing"),
        ("upsert", {"results": {"key": "plan"}}, "not a match field"),
        ("archive", {"delete": "DELETE ids/{@id}"}, "Add options.find"),
        ("mirror", BY_ID | {"create": "POST ids/{@id}"}, "{@id} has no value"),
        ("upsert", {"find": "contacts"}, "must hold {email}"),
        ("upsert", {"find": FIND, "get": "ids/{@id}"}, "an update that can rename"),
        ("upsert", {"lookups": {"plan": FIND}}, "has no `lookup`"),
        ("upsert", {"upsert": {"job": JOB, "results": {"id": "id"}}}, "Add `batch`"),
        ("upsert", {"upsert": {"batch": True, "headers": {"X-Row": "{email}"}}}, "cannot hold a row's value"),
        ("upsert", {"find": FIND, "upsert": {"body": {"tier": "{plan}", "seats": "{seats}"}}}, "sends 'plan' under"),
    ],
)
def test_requests_that_cannot_serve_the_mode_are_reported(api, mode, options, problem):
    (found,) = driver(api, options, mode).destination.problems()
    assert problem in found


@pytest.mark.parametrize(
    ("more", "options", "problem"),
    [
        ({"auth": {"type": "bearer", "token": ""}}, {}, "needs token"),
        ({"auth": {"type": "bearer", "token": " \n"}}, {}, "needs token"),
        ({"auth": {"type": "bearer", "token": "t", "scope": "s"}}, {}, "does not take scope"),
        ({"auth": {"type": "bearer", "token": "t"}, "headers": {"authorization": "x"}}, {}, "keep one"),
        ({"signing": {"secret": ""}}, {}, "signing.secret"),
        ({}, {"upsert": "GET contacts"}, "unknown value 'GET'"),
        ({}, {"upsert": "POST http://127.0.0.1/contacts"}, "Put the host in retl.yml"),
        ({}, {"upsert": {"batch": {"records": "rows"}}}, "{@rows}"),
        ({}, {"results": {"path": "data"}}, "Add `success`"),
        ({}, {"upsert": {"headers": {"Authorization": "x"}}}, "belong in retl.yml"),
        ({}, {"upsert": {"batch": True, "format": "form"}}, "a name for its rows"),
        ({}, {"upsert": {"batch": True, "job": JOB}}, "Add `results`"),
        ({}, {"find": {"body": {"email": "{email}"}}}, "`method: POST`"),
        ({}, {"find": {"path": "contacts/{email}", "list": "repeat"}}, "in the query"),
    ],
)
def test_faulty_settings_are_refused(api, more, options, problem):
    with pytest.raises(ConfigError) as error:
        driver(api, options, **more)
    assert problem in str(error.value)
