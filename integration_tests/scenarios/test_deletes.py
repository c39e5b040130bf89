"""What `mirror` deletes, and the brakes."""

import hashlib
import re

from integration_tests.shop import BLOCK, A, B, C, people


def approval(result):
    return re.search(r"--approve (\w+)", result.text)[1]


def test_an_empty_build_or_source_deletes_nothing(shop, receiver):
    shop.sync(mode="mirror")
    shop.deliver()
    shop.build("--empty")
    assert "--empty" in shop.run(code=1)
    shop.rows()
    assert "is held" in shop.build()
    assert "delete all 3 records" in shop.run(code=1)
    assert shop.newest_plan("status") == ("held",)
    assert receiver.sent() == []
    assert shop.deliver(A, B, C) == []

    shop.sync(mode="mirror", max_deletes=0)
    shop.rows(A)
    shop.build()
    for_two = approval(shop.run(code=1))
    shop.rows()
    shop.build()
    result = shop.run("--approve", for_two, code=1)
    assert "approved nothing" in result
    shop.build()
    assert "approved nothing" not in shop.run("--approve", approval(result), "--limit", "1")
    shop.run()
    assert receiver.records() == []


def test_only_synced_records_are_deleted_and_by_the_value_that_was_sent(shop, receiver):
    def digest(email):
        return hashlib.sha256(email.encode()).hexdigest()

    receiver.tables["contacts"].append({"email": "by hand", "plan": None})
    shop.sync(mode="mirror", match={"column": "email", "hash": "sha256"})
    shop.deliver()
    assert shop.deliver(A, C) == [("delete", digest(B[1]))]
    assert set(receiver.values()) == {"by hand", digest(A[1]), digest(C[1])}


def test_a_rejected_create_that_leaves_and_a_rejected_delete_that_returns_delete_nothing(shop, receiver):
    shop.sync(mode="mirror")
    receiver.refuse = lambda change: change["match"]["email"] == B[1] and "no"
    shop.deliver(code=1)
    receiver.refuse = lambda change: change["op"] == "delete" and "no"
    receiver.requests.clear()
    shop.deliver(A, code=1)
    assert [change["match"] for request in receiver.requests for change in request.json()] == [{"email": C[1]}]
    receiver.refuse = lambda change: None
    assert ("delete", C[1]) not in shop.deliver(A, C)
    assert set(receiver.values()) == {A[1], C[1]}
    assert shop.audit("primary_key, status", "retl_records") == [("1", "succeeded"), ("3", "succeeded")]


def test_each_brake_holds_the_whole_plan(shop, receiver):
    limits = {"plain": None, "none": 0, "generous": "50%"}
    blocks = [
        BLOCK | {"name": f"up_to_{n}", "object": n, "mode": "mirror", "max_deletes": m} for n, m in limits.items()
    ]
    blocks += [BLOCK | {"name": "clearing", "on_remove": "clear"}]
    blocks += [
        BLOCK | {"name": "refresh", "object": "copy", "mode": "full_refresh", "options": {"clear": "DELETE copy"}}
    ]
    shop.sync(blocks=blocks)
    shop.deliver(*people(60))

    def held(*rows):
        shop.rows(*rows)
        shop.build()
        return {block["name"] for block in blocks if shop.newest_plan("status", block["name"]) == ("held",)}

    assert held(*people(48)) == {"up_to_none"}
    assert held(*people(47)) == {"up_to_none", "up_to_plain", "clearing", "refresh"}
    assert held(*people(29)) == {block["name"] for block in blocks}
    assert held(*people(12, None), *people(60)[12:]) == set()
    assert held(*people(13, ""), *people(60)[13:]) == {block["name"] for block in blocks}
    assert "blank the field 'plan' in 13 of 60" in shop.run(code=1)
    assert receiver.sent() == []


def test_over_ten_thousand_deletes_are_held_however_small_the_share(pg_shop):
    pg_shop.sync(mode="mirror")
    pg_shop.sql("insert into raw.contacts select n, n || '@example.com', 'x' from generate_series(4, 60000) as n")
    pg_shop.build()
    pg_shop.retl("reset", "contacts", "--baseline")
    for deletes, status in ((10_000, "ready"), (10_001, "held")):
        pg_shop.sql(f"delete from raw.contacts where id <= {deletes}")
        pg_shop.build()
        assert pg_shop.newest_plan("status, deletes") == (status, deletes)


def test_an_approval_of_a_hold_with_no_rows_outlasts_a_build(pg_shop, receiver):
    receiver.tables["contacts"].append({"email": "old@example.com", "plan": None})
    pg_shop.sync(mode="full_refresh", options={"clear": "DELETE contacts"})
    pg_shop.build()
    [with_rows] = pg_shop.newest_plan("plan_id")
    pg_shop.rows()
    pg_shop.build()
    to_empty = approval(pg_shop.run("--approve", with_rows, code=1))
    pg_shop.build()
    pg_shop.run("--approve", to_empty)
    assert receiver.values() == {}

    pg_shop.deliver(A)
    pg_shop.rows()
    pg_shop.build()
    pg_shop.run("--approve", to_empty, code=1)
    assert receiver.values() == {A[1]: "free"}


def test_an_approval_to_start_afresh_with_nothing_to_send_outlasts_a_build(pg_shop, receiver):
    pg_shop.sync(mode="delete_only")
    pg_shop.deliver()
    pg_shop.sync(mode="delete_only", name="leavers")
    pg_shop.build()
    to_start = approval(pg_shop.run(code=1))
    pg_shop.build()
    pg_shop.run("--approve", to_start)
    assert pg_shop.deliver(A, B) == [("delete", C[1])]


def test_an_approval_to_blank_a_field_covers_those_records_alone(pg_shop, receiver):
    """A JSON value holds the field's name too, and there the third record is blank from the start."""
    trial = "json_build_object('plan', case when id < 3 then 'free' end)::text"
    pg_shop.write("models/contacts.sql", f"select *, replace({trial}, ' ', '')::json as trial from raw.contacts")
    pg_shop.sync(max_blanks=0, fields=["plan", "trial"])
    pg_shop.deliver()
    pg_shop.rows((1, A[1], None), (2, B[1], None), C)
    pg_shop.build()
    for_two = approval(pg_shop.run(code=1))

    pg_shop.rows((1, A[1], None), B, (3, C[1], None))
    pg_shop.build()
    pg_shop.run("--approve", for_two, code=1)
    assert receiver.sent() == []

    pg_shop.rows((1, A[1], ""), B, C)
    pg_shop.build()
    pg_shop.run("--approve", for_two)
    assert receiver.sent() == [("update", A[1])]


def test_an_approval_to_blank_a_field_does_not_cover_a_value_that_moves_to_its_namesake(pg_shop, receiver):
    trial = "case when plan is null and id = 2 then 'free' end as trial"
    pg_shop.write("models/contacts.sql", f"select *, {trial} from raw.contacts")
    pg_shop.sync(max_blanks=0, fields={"catégorie": "plan", "trial": {"object": {"catégorie": "trial"}}})
    pg_shop.deliver()
    pg_shop.rows((1, A[1], None), B, C)
    pg_shop.build()
    for_one = approval(pg_shop.run(code=1))

    pg_shop.rows((1, A[1], None), (2, B[1], None), C)
    pg_shop.build()
    pg_shop.run("--approve", for_one, code=1)
    assert receiver.sent() == []

    pg_shop.rows((1, A[1], None), B, C)
    pg_shop.build()
    pg_shop.run("--approve", for_one)
    assert receiver.sent() == [("update", A[1])]
