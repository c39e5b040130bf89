"""The kit's limits, paging, sign-in and errors, over real HTTP."""

from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import current_thread, main_thread

import httpx
import pytest

from dbt_retl.destinations.contract import SyncInfo
from dbt_retl.destinations.kit import (
    BatchRefused,
    Client,
    Key,
    Limit,
    Limits,
    Resource,
    ResourceDestination,
    Row,
    Settings,
    Throttled,
    Unauthorized,
    UnexpectedReply,
    Values,
    all_succeeded,
    basic,
    bearer,
    by_position,
    limit,
    oauth,
)
from dbt_retl.testing.driver import Driver, StillClock
from integration_tests.fakes.server import FakeServer, Response


class Scripted(FakeServer):
    def answer(self, request):
        return {}

    def handle(self, request):
        answer = self.answer(request)
        return answer if isinstance(answer, Response) else Response(200, answer)


@pytest.fixture
def server():
    with Scripted() as server:
        yield server


def post(self, rows):
    self.http.post("rows", json=[row.fields for row in rows])
    return all_succeeded(rows)


def connect(server, resource=None, fields=("email", "plan"), object="people", mode="upsert", **members):
    people = type("People", (Resource,), {"upsert": post, **(resource or {})})
    members = {
        "settings_model": Settings,
        "limits": Limits(rows=100, concurrency=1),
        "resources": {"people": people},
        "base_url": lambda self: f"{server.url}/v1",
        "account": lambda self: self.http.get("me").json()["id"],
        **members,
    }
    sync = SyncInfo("s", object, mode, ("email",), dict.fromkeys(fields, "text"))
    return Driver(type("Api", (ResourceDestination,), members), {}, sync, clock=StillClock())


def send(driver, *plans):
    changes = [driver.change("insert", {"email": f"{n}@x", "plan": plan}) for n, plan in enumerate(plans)]
    delivered = driver.run(changes)
    return delivered, [delivered.outcomes.get(change.seq) for change in changes]


def test_an_endpoint_keeps_its_own_rate_and_others_do_not_wait_for_it(server):
    driver = connect(server, {"upsert": limit(rows=1, rate="2/min")(post)})
    times = []
    server.before = lambda request: times.append(driver.clock.now())
    http = driver.destination.http
    for _ in range(2):
        http.get("me")
    send(driver, *"abc")
    assert [later - earlier for earlier, later in pairwise(times)] == [0, 0, 30, 30]


def test_no_request_is_over_its_bytes_and_a_row_that_cannot_fit_is_invalid(server):
    def padded(self, rows):
        self.http.post("rows", json=[[row.fields] * 3 for row in rows])
        return all_succeeded(rows)

    _, outcomes = send(connect(server, {"upsert": limit(bytes=500)(padded)}), *["é" * 5] * 20, "é" * 100)
    assert [outcome.status for outcome in outcomes] == ["succeeded"] * 20 + ["invalid"]
    assert "the limit is 500" in outcomes[-1].error
    assert max(len(request.body) for request in server.requests) <= 500
    assert [row[0]["email"] for request in server.requests for row in request.json()] == [f"{n}@x" for n in range(20)]


def test_rows_that_a_refusal_names_are_dropped_without_splitting(server):
    def upsert(self, rows):
        reply = self.http.post("rows", json=[row.fields["plan"] for row in rows], accept=[400])
        if reply.status == 400:
            yield rows[reply.json()["index"]].rejected("bad")
            raise BatchRefused(reply.summary())
        yield all_succeeded(rows)

    server.answer = lambda r: Response(400, {"index": r.json().index("bad")}) if "bad" in r.json() else {}
    _, outcomes = send(connect(server, {"upsert": upsert}), *["ok"] * 60, "bad", *["ok"] * 30)
    assert [n for n, outcome in enumerate(outcomes) if outcome.status != "succeeded"] == [60]
    assert len(server.requests) == 2


@pytest.mark.parametrize("results", [[{"id": 1}, {}], [{"id": 1}], {"0": 1, "1": 2}, None])
def test_a_reply_that_goes_wrong_halfway_confirms_nothing(server, results):
    def upsert(self, rows):
        for row, result in by_position(rows, self.http.post("rows", json=[]).json()["results"]):
            yield row.succeeded(result["id"])

    server.answer = lambda request: {"results": results}
    delivered, outcomes = send(connect(server, {"upsert": upsert}), "a", "b")
    assert isinstance(delivered.error, UnexpectedReply) and '{"results"' in str(delivered.error)
    assert [(outcome.status, outcome.in_doubt) for outcome in outcomes] == [("unanswered", True)] * 2


def test_an_account_of_the_wrong_shape_is_a_clear_error(server):
    with connect(server) as driver, pytest.raises(UnexpectedReply, match="no 'id'"):
        driver.destination.account()


def test_an_echo_that_differs_rejects_the_row(server):
    def upsert(self, rows):
        echoes = self.http.post("rows", json=[row.fields for row in rows]).json()
        return [row.succeeded(7, echo=echo) for row, echo in by_position(rows, echoes)]

    server.answer = lambda request: [row | {"plan": (row["plan"] or "")[:3]} for row in request.json()]
    _, outcomes = send(connect(server, {"upsert": upsert}), "pro", None, "enterprise")
    assert [outcome.status for outcome in outcomes] == ["succeeded", "succeeded", "rejected"]
    assert outcomes[2].in_doubt and 'plan: the destination took the row but holds "ent"' in outcomes[2].error


def test_errors_inside_a_200_refresh_the_token_and_pause(server):
    def judge(self, reply):
        if code := reply.json().get("code"):
            raise {"expired": Unauthorized, "slow": Throttled}[code](reply.summary())

    def auth(self):
        return self.sign_in(oauth(f"{server.url}/token", {"grant_type": "refresh_token", "refresh_token": "refresh-0"}))

    def answer(request):
        count = len(server.requests)
        if request.path == "/token":
            return {"access_token": f"access-{count}", "refresh_token": f"refresh-{count}", "expires_in": "3600"}
        return {"code": {2: "expired", 4: "slow"}.get(count)}

    server.answer = answer
    _, [outcome] = send(connect(server, judge=judge, auth=auth), "a")
    assert outcome.status == "succeeded"
    assert [r.headers["authorization"] or r.form()["refresh_token"] for r in server.requests] == [
        *("refresh-0", "Bearer access-1", "refresh-1", "Bearer access-3", "Bearer access-3")
    ]


def test_an_auth_of_several_requests_works(server):
    challenge = Response(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'})
    server.answer = lambda request: {} if request.headers["authorization"] else challenge
    _, [outcome] = send(connect(server, auth=lambda self: httpx.DigestAuth("ann", "pw")), "a")
    assert outcome.status == "succeeded" and 'username="ann"' in server.requests[1].headers["authorization"]


@pytest.fixture
def http(server):
    with connect(server) as driver:
        yield Client(driver.session, f"{server.url}/v1/", auth=bearer("token-for-tests\n"), headers={"X-Key": "k"})


def test_values_stay_text_in_paths_queries_and_forms(server, http):
    http.post("a/{}/{}/b", "x/y?z#{}", "..", params={"q": ["a&b", True], "none": None}, data={"f": {"k": "é+"}})
    http.post("upload", data={"format": "csv"}, files={"file": ("rows.csv", b"a,b")})
    request, upload = server.requests
    assert request.target == "/v1/a/x%2Fy%3Fz%23%7B%7D/%2E%2E/b?q=a%26b&q=true"
    assert request.form() == {"f": '{"k":"é+"}'}
    assert upload.headers.get_boundary().encode() in upload.body and b"a,b" in upload.body


def test_credentials_stay_with_their_host(server, http):
    with Scripted() as other:
        http.get(f"{other.url}/results")
        server.answer = lambda request: {"data": [], "next": f"{other.url}/page2"}
        with pytest.raises(UnexpectedReply, match="another host"):
            list(http.pages("people", items="data", next="next"))
    assert [(r.headers["authorization"], r.headers["x-key"]) for r in (*other.requests, *server.requests)] == [
        (None, None),
        ("Bearer token-for-tests", "k"),
    ]


@pytest.mark.parametrize(
    "paging",
    [
        {"next": "links.next", "more": "more", "params": {"size": 2}},
        {"next": "after", "cursor": "at"},
        {"next": "after", "cursor": "page.at", "method": "POST", "json": {"filter": 1}},
        {"offset": "at", "size": 2},
    ],
    ids=["link", "token", "token in a body", "offset"],
)
def test_paging(server, http, paging):
    def answer(request):
        at = int((request.json().get("page", {}) if request.body else request.query).get("at", 0))
        more = at + 2 < 5
        links = {"next": f"{server.url}/v1/people?at={at + 2}"}
        return {"data": list(range(5))[at : at + 2], "links": links, "more": more, "after": more and at + 2}

    server.answer = answer
    assert list(http.pages("people", items="data", **paging)) == [0, 1, 2, 3, 4]
    assert len(server.requests) == 3


@pytest.mark.parametrize("paging", [{"next": "after", "cursor": "at"}, {"offset": "at", "size": 1}])
def test_pages_that_repeat_are_an_error(server, http, paging):
    server.answer = lambda request: {"data": [1], "after": "same"}
    with pytest.raises(UnexpectedReply, match="never end"):
        list(http.pages("people", items="data", **paging))


def test_a_value_that_would_be_mangled_is_not_sent(server):
    _, outcomes = send(
        connect(server, {"values": Values(max_text=3), "required": ("plan",)}), "pro", "enterprise", None
    )
    assert [outcome.error and outcome.error[:32] for outcome in outcomes] == [
        *(None, "plan: the text has 10 characters", "plan: it is required, and the ro")
    ]
    assert [request.json() for request in server.requests] == [[{"email": "0@x", "plan": "pro"}]]


def test_numbers_keep_every_digit_and_half_a_character_stops_only_its_row(server):
    driver = connect(server)
    plans = ["[0.10,12345678901234567890.123456789,123456789012345678901234567890]", '{"cut":"\\ud83d"}']
    rows = [f'{{"email":"{n}","plan":{plan}}}' for n, plan in enumerate(plans)]
    changes = [driver.change("insert", {"email": str(n)})._replace(payload=row) for n, row in enumerate(rows)]
    delivered = driver.run(changes)
    whole, cut = (delivered[change] for change in changes)
    assert (whole.status, cut.status) == ("succeeded", "invalid") and "cut in half" in cut.error
    assert [request.body.decode() for request in server.requests] == [f"[{rows[0]}]"]


def test_a_cookie_that_the_server_sets_goes_back_to_it(server, http):
    server.answer = lambda request: Response(200, {}, {"Set-Cookie": "node=7"})
    http.get("first")
    http.get("second")
    assert [request.headers.get("cookie") for request in server.requests] == [None, "node=7"]


def test_a_member_needs_one_identifier_and_none_goes_in_the_clear(server):
    fields, digest = ("email", "phone", "name", "zip"), "a" * 64
    driver = connect(server, {"any_of": ("phone", ("name", "zip"))}, fields, hashed={"phone": "phone_e164"})
    rows = [(digest, None, None), (None, "ann", "94110"), (None, "ann", None), ("+14155550142", None, None)]
    changes = [driver.change("insert", dict(zip(fields, (str(n), *row), strict=True))) for n, row in enumerate(rows)]
    delivered = driver.run(changes)
    assert delivered.statuses(changes) == ["succeeded", "succeeded", "invalid", "invalid"]
    assert "0142" not in delivered[changes[3]].error and b"0142" not in server.requests[0].body


@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ({"object": "peeple"}, "Did you mean 'people'?"),
        ({"object": ""}, "set `object`"),
        ({"mode": "mirror"}, "people has no mode mirror. It has: upsert."),
        ({"resource": {"keys": (Key("id"),)}}, "Set `match` to one of: id."),
        ({"resource": {"required": ("name",)}}, "'name' is required"),
        ({"resource": {"any_of": ("phone", ("plan", "zip"))}}, "Map one of: phone; plan and zip."),
    ],
)
def test_problems_need_no_network(server, how, problem):
    [found] = connect(server, **how).destination.problems()
    assert problem in found and not server.requests


def test_an_object_can_be_a_pattern(server):
    destination = connect(server, object="Lists/VIP 2/3", resources={"lists/{name}": Resource}).destination
    assert destination.resource.params == {"name": "VIP 2/3"} and destination.objects() is None


def test_a_full_refresh_has_a_beginning_and_an_end(server):
    steps = {name: lambda self, name=name: self.http.post(name) and None for name in ("begin", "commit")}
    send(connect(server, {"refresh": post, **steps}, mode="full_refresh"), "a")
    assert [request.path for request in server.requests] == ["/v1/begin", "/v1/rows", "/v1/commit"]


def test_a_thread_that_asks_while_the_resource_is_being_built_gets_that_same_resource(server):
    got = []

    def build(self, destination, *args):
        Resource.__init__(self, destination, *args)
        if current_thread() is main_thread():
            with ThreadPoolExecutor(1) as pool:
                got.append(pool.submit(destination.resource_for, "people").result())

    assert [connect(server, {"__init__": build}).destination.resource_for("people")] == got


def statuses(outcomes):
    return [outcome and outcome.status for outcome in outcomes]


def test_a_stop_partway_keeps_what_was_settled_and_doubts_no_row_that_was_refused_or_not_sent(server):
    @limit(rows=2)
    def pairs(self, rows):
        for row in rows:
            if row.fields["plan"] == "odd":
                yield row.invalid("odd")
        yield post(self, [row for row in rows if row.fields["plan"] != "odd"])

    server.answer = lambda request: Response(403) if len(server.requests) == 2 else {}
    resource = {"upsert": lambda self, rows: self.pairs(rows), "pairs": pairs}
    delivered, outcomes = send(connect(server, resource), "a", "b", "odd", "d", "e")
    assert "HTTP 403" in str(delivered.error)
    assert statuses(outcomes) == ["succeeded", "succeeded", "invalid", None, None]


@pytest.mark.parametrize("writer", ["endpoint", "method"])
def test_a_stop_after_a_row_was_written_leaves_it_in_doubt(server, writer):
    @limit(rows=2)
    def pairs(self, rows):
        if writer == "method":
            post(self, rows)
        yield rows[0].succeeded()
        self.http.get("check")

    def upsert(self, rows):
        if writer == "endpoint":
            post(self, rows)
        yield from self.pairs(rows)

    server.answer = lambda request: Response(403) if request.method == "GET" else {}
    _, outcomes = send(connect(server, {"upsert": upsert, "pairs": pairs}), "a", "b")
    assert statuses(outcomes) == ["succeeded", "unanswered"]


def test_a_methods_limit_does_not_hold_for_its_caller(server):
    def upsert(self, rows):
        for outcome in self.pairs(rows):
            self.http.post("log", json="x" * 500)
            yield outcome

    _, outcomes = send(connect(server, {"upsert": upsert, "pairs": limit(bytes=200)(post)}), "a")
    assert statuses(outcomes) == ["succeeded"]


def test_a_resource_can_choose_its_limits_and_leave_rows_undecoded(server):
    def upsert(self, rows):
        self.http.post("rows", content=",".join(row.change.fields_json for row in rows).join("[]").encode())
        return all_succeeded(rows)

    resource = {
        "upsert": upsert,
        "values": Values(max_text=1),
        "endpoint_limit": lambda self, name: Limit(rows=2),
        "decode": lambda self, change: Row(self, change, {}),
    }
    send(connect(server, resource), "pro", "free", "team")
    assert [[row["plan"] for row in request.json()] for request in server.requests] == [["pro", "free"], ["team"]]


def test_only_requests_to_the_apis_own_host_are_signed(server):
    with Scripted() as other, connect(server, signer=lambda self: lambda body: {"X-Size": str(len(body))}) as driver:
        driver.destination.http.post("rows", content=b"[1]")
        driver.destination.http.post(f"{other.url}/upload", content=b"[1]")
    assert [request.headers["x-size"] for request in (*server.requests, *other.requests)] == ["3", None]


def test_a_web_page_is_refused_unless_its_status_is_accepted(server, http):
    server.answer = lambda request: Response(int(request.path[-3:]), "<html>No</html>", {"Content-Type": "text/html"})
    assert http.get("404", accept=[404]).status == 404
    with pytest.raises(UnexpectedReply, match="web page"):
        http.get("200", accept=[404])


def test_a_grant_can_have_headers(server):
    def auth(self):
        return self.sign_in(oauth(f"{server.url}/token", {}, headers={"authorization": "Basic abc"}))

    server.answer = lambda request: {"access_token": "access-for-tests"}
    send(connect(server, auth=auth), "a")
    assert [request.headers["authorization"] for request in server.requests] == ["Basic abc", "Bearer access-for-tests"]


def test_basic_credentials_that_an_api_echoes_are_hidden(server):
    server.answer = lambda request: Response(403, {"got": request.headers["authorization"]})
    delivered, _ = send(connect(server, auth=lambda self: basic("ann", "password-for-tests")), "a")
    sent = server.requests[0].headers["authorization"].removeprefix("Basic ")
    assert b64decode(sent) == b"ann:password-for-tests"
    assert "HTTP 403" in str(delivered.error) and sent not in str(delivered.error)
