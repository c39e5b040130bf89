"""Secrets and hashed values show nowhere, and no server can make a run hang."""

import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from integration_tests.fakes.server import Response
from integration_tests.processes import WITH_LOG_FILE
from integration_tests.shop import people

TOKEN = "AbCd/EfGh+IjKl"
PHONE = "4155550123"
ECHOES = [
    r'{"error": "bad token AbCd\/EfGh+IjKl"}',
    r'{"error": "bad token AbCd\u002fEfGh\u002BIjKl"}',
    r'{"error": "{\"token\": \"AbCd\\\/EfGh+IjKl\"}"}',
    "bad token AbCd%2fEfGh%2bIjKl",
    "<p>bad token AbCd&#x2F;EfGh&#43;IjKl</p>",
]


def whole_audit(shop):
    return str([shop.audit("*", f"retl_{name}") for name in ("plans", "runs", "changelog", "records")])


def test_a_token_is_hidden_in_whatever_escaping_it_comes_back(pg_shop, receiver):
    pg_shop.env["TOKEN"] = TOKEN
    pg_shop.destination(auth={"type": "bearer", "token": "{{ env_var('TOKEN') }}"})
    pg_shop.sync(options={"batch_size": 1})
    pg_shop.rows(*people(len(ECHOES)))
    for echo in ECHOES:
        receiver.fail(Response(400, echo))
    pg_shop.build()
    shown = pg_shop.run("--debug", code=1).text + whole_audit(pg_shop)
    assert receiver.requests[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert "bad token" in shown
    assert [part for part in ("AbCd", "EfGh", "IjKl") if part in shown] == []


@pytest.mark.parametrize("failing", ["phone::int", "phone::uuid"], ids=["out_of_range", "bad_syntax"])
def test_a_hashed_value_that_a_view_cannot_cast_shows_nowhere(shop, receiver, failing):
    shop.sql(f"create table raw.phones as select 1 as id, 'a@example.com' as email, '{PHONE}' as phone")
    view = f"{{{{ config(materialized='view') }}}} select id, email, {failing} as phone from raw.phones"
    shop.write("models/contacts.sql", view)
    shop.sync(fields=["phone"], hash=["phone"])
    shop.env |= WITH_LOG_FILE
    shown = {"dbt": shop.build().text, "the runner": shop.run(code=1).text, "the audit": whole_audit(shop)}
    for path in [*shop.folder.glob("logs/*"), *shop.folder.glob("target/*.json")]:
        shown[path.name] = path.read_text()
    assert "_retl_plan_changes" in shown["dbt.log"]
    if shop.house.name == "duckdb":
        # dbt itself writes every error of DuckDB's to its log file, before a hook hears of it.
        del shown["dbt.log"]
    assert shop.newest_plan("status") == ("blocked",)
    assert [place for place, text in shown.items() if PHONE in text] == []


@contextmanager
def trickling(start, again):
    """A server that begins a reply with `start` and never ends it."""
    ended = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.recv(65536)
                self.request.sendall(start)
                while not ended.wait(0.1):
                    self.request.sendall(again)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            ended.set()
            server.shutdown()


@pytest.mark.parametrize(
    ("start", "again"),
    [(b"", b"HTTP/1.1 102 Processing\r\n\r\n"), (b"HTTP/1.1 200 OK\r\nX-Padding: ", b"x")],
    ids=["processing", "header_bytes"],
)
def test_the_timeout_ends_a_reply_that_never_does(pg_shop, start, again):
    pg_shop.build()
    with trickling(start, again) as url:
        pg_shop.destination(base_url=url, timeout=1, retry_for=0)
        pg_shop.start("dbt-retl", "run").wait(1, timeout=40)
    assert pg_shop.audit("status, pending", "retl_runs") == [("failed", 3)]


def test_a_retry_after_beyond_the_calendar_is_the_usual_stop(pg_shop, receiver):
    receiver.fail(Response(429, headers={"Retry-After": "Fri, 31 Dec 99999 23:59:59 GMT"}), times=float("inf"))
    pg_shop.build()
    result = pg_shop.run(code=1)
    assert "429" in result and "ValueError" not in result
    assert pg_shop.audit("status, pending", "retl_runs") == [("failed", 3)]
