"""After `forget`, the package's tables hold nothing of the person, and everyone else is as they were."""

from integration_tests.fakes.receiver import READS
from integration_tests.shop import BLOCK, A, B, C

PERSON = ("key-of-jo", "jo.old@example.com", "jo.new@example.com", "plan-of-jo", "jo's own note")
KEY = "case when id = 1 then 'key-of-jo' else 'k' || cast(id as {{ dbt.type_string() }}) end"
MODEL = f"select {KEY} as id, email, plan from raw.contacts"


def traces(shop):
    stored = {table: str(rows) for table, rows in shop.stored().items()}
    return {(table, value) for table, text in stored.items() for value in PERSON if value in text}


def test_a_person_leaves_every_table_of_every_sync(shop, receiver):
    mirror = BLOCK | {"name": "crm", "mode": "mirror", "options": READS}
    events = {"name": "events", "destination": "api", "object": "events", "primary_key": "id", "mode": "append_only"}
    by_key = BLOCK | {"name": "by_key", "object": "accounts", "match": "id"}
    events["fields"] = ["email", "plan"]
    shop.write("models/contacts.sql", MODEL)
    shop.write("models/logins.sql", "select 100 + id as id, email, plan from raw.contacts")
    shop.sync("logins", blocks=events)
    shop.sync(blocks=[mirror, by_key, BLOCK | {"name": "retired", "object": "old"}])
    receiver.tables["contacts"] = [{"email": PERSON[1], "plan": PERSON[4]}]
    shop.rows((1, PERSON[1], PERSON[3]), B, C)
    shop.build()
    shop.run()
    receiver.take()
    receiver.refuse = lambda change: change["fields"].get("email") == PERSON[2] and f"{PERSON[2]} is not welcome"
    shop.deliver((1, PERSON[2], PERSON[3]), B, C, code=1)
    receiver.refuse = lambda change: None
    shop.run()
    assert PERSON[2] in shop.retl("status", "-s", "sync:crm", "--key", PERSON[1].upper())

    shop.sync(blocks=[mirror, by_key])
    shop.rows(B, C)
    shop.build()
    before = traces(shop)
    assert PERSON[2] in shop.retl("forget", PERSON[1], code=1)
    assert traces(shop) == before

    assert "kept to remove it by" in shop.retl("forget", PERSON[1], "--yes")
    receiver.take()
    assert shop.deliver() == [("delete", PERSON[2])]
    shop.retl("forget", PERSON[2], "--yes")
    assert traces(shop) == set()
    assert "Nothing is stored" in shop.retl("forget", PERSON[0], "--yes")
    assert shop.deliver() == []

    again = shop.deliver((1, PERSON[2], PERSON[3]), B, C)
    assert again == [("insert", PERSON[2]), ("insert", PERSON[0])], "the event must not be replayed"


def test_without_being_asked_the_values_of_what_has_left_age_out(pg_shop, receiver):
    shop = pg_shop
    shop.sync(blocks=[BLOCK | {"name": "kept"}, BLOCK | {"name": "retired", "object": "old"}])
    shop.deliver((1, PERSON[1], PERSON[3]), B, C)
    shop.sync(blocks=[BLOCK | {"name": "kept"}])
    shop.deliver(B, C)
    for rows in ([B], [B, C]):
        shop.age(31 * 24)
        shop.deliver(*rows)
    assert PERSON[3] not in str(shop.stored()["plan_changes"])
    assert shop.audit("1", "retl_records", f"sync_name = 'kept' and fields like '%{PERSON[3]}%'") == []


def test_a_number_is_no_one_elses_and_every_trace_of_an_odd_address_goes(pg_shop, receiver):
    shop, old, new = pg_shop, "Zoë.o'neil%@example.com", 'zoë"new"@example.com'
    shop.write("models/contacts.sql", "select nullif(id, 9) as id, email, plan from raw.contacts")
    shop.write("models/firms.sql", "select id, 'firm' || id as email, email as plan from raw.contacts where id < 9")
    shop.write("models/logins.sql", "select md5(email) as id, email, plan from raw.contacts")
    shop.sync("firms", object="firms")
    shop.sync("logins", object="logins", mode="append_only", match=None, fields=["email"])
    shop.deliver((1, old, "free"), B)
    shop.deliver((1, new, "free"), B)
    shop.deliver((9, new, "free"), B, code=1)

    assert "as their models differ: contacts; firms" in shop.retl("forget", "1", "--yes", code=2)
    assert "firms: 1 other rows name the person in a field" in shop.retl("forget", new, "--yes")
    shop.retl("forget", "1", "-s", "firms", "--yes")
    assert "zoë" not in str(shop.stored()).lower()
    assert shop.deliver(B) == []


def test_a_person_whom_where_rules_out_has_left_the_model(pg_shop):
    pg_shop.sync(where="plan = 'free'")
    pg_shop.deliver()
    pg_shop.deliver((1, A[1], "opted out"), B)
    assert "still has the person" not in pg_shop.retl("forget", A[1], "--yes")
    assert "still has the person" in pg_shop.retl("forget", B[1], "--yes")
