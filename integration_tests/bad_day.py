"""A project on a bad day, for the tests of the report, `status` and alerts."""

from integration_tests.fakes.receiver import READS
from integration_tests.shop import BLOCK, people

EXACT = "12345678901234567890.123456789"
MARKUP = "</td></script><script>window.ran=1</script><img src=x onerror=window.ran=1>{{7*7}}"
REFUSAL = "`plan` must be free or pro, says the rule `tiers"
LONG = "word " * 60
OLD_ADDRESS, NEW_ADDRESS = "user50@example.com", "o'neil@example.com"


def bad_day(shop, receiver):
    """Four syncs of 400 people, built once more since their last run.

    contacts   40 updates are rejected for one cause, and a rename for another. One row has lost its address.
    audience   is held for 250 deletes.
    billing    is a first contact, and would overwrite 30 records.
    accounts   is in sync, but two records were edited at the destination and one was removed.
    """
    shop.write("models/contacts.sql", f"select *, cast('{EXACT}' as decimal(38, 9)) as total from raw.contacts")
    everyone = "select id, 'user' || id || '@example.com' as email, 'free' as plan from raw.contacts"
    shop.write("models/accounts.sql", everyone)
    shop.write("models/audience.sql", everyone)
    shop.sync(fields=["plan", "total"])
    shop.sync("audience", object="audience", mode="mirror")
    shop.sync("accounts", blocks=[BLOCK | {"name": n, "object": n, "options": READS} for n in ("accounts", "billing")])
    receiver.tables["billing"] = [{"email": email, "plan": plan} for _, email, plan in people(30, "typed by hand")]
    rows = {id: [id, email, plan] for id, email, plan in people(400)}
    rows[60][2] = f"{LONG}before"
    shop.deliver(*rows.values(), code=1)

    def refuse(change):
        fields = change.get("fields", {})
        return REFUSAL if fields.get("plan") == "gold" else fields.get("email") == NEW_ADDRESS and MARKUP

    receiver.refuse = refuse
    for id in range(101, 141):
        rows[id][2] = "gold"
    rows[50][1], rows[51][1] = NEW_ADDRESS, None
    shop.write("models/audience.sql", f"{everyone} where id > 250")
    shop.deliver(*rows.values(), code=1)

    accounts = {record["email"]: record for record in receiver.tables["accounts"]}
    accounts["user1@example.com"]["plan"] = accounts["user2@example.com"]["plan"] = "edited by hand"
    receiver.tables["accounts"].remove(accounts["user3@example.com"])
    shop.retl("drift", "sync:accounts", code=1)

    rows[60][2], rows[61][2] = f"{LONG}after", MARKUP
    shop.rows(*rows.values())
    shop.build()
    receiver.take()
