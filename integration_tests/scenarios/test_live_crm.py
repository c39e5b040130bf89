"""A sync meets a destination that holds data of its own, and where other people and other syncs work too."""

import re

import pytest

from integration_tests.crms import KINDS, opened_crm
from integration_tests.shop import people


@pytest.fixture(params=[kind if kind == "hubspot" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS])
def crm(request, pg_shop):
    with opened_crm(request.param, pg_shop, request) as crm:
        yield crm


def plans(rows):
    return {email: plan for _, email, plan in rows}


def approve(shop, held):
    """Runs the command that the message gives, and returns that run's ID."""
    command = re.search(r"`dbt-retl (run -s \S+ --approve \w+)`", held.text)[1]
    return shop.retl(*command.split(), "--output", "json").json()["run_id"]


def test_a_first_sync_that_would_erase_values_is_held_and_can_be_taken_back(pg_shop, crm):
    shop, theirs = pg_shop, people(12, "gold")
    crm.add(theirs, note="called in May")
    ids = crm.ids()
    shop.sync(blocks=crm.block())
    shop.rows(*people(14, None))
    shop.build()

    held = shop.run(code=1)
    assert "12 found, 2 created, 0 already right. Blanked: " in held and '"gold"' in held
    assert "gold" not in str(shop.stored()["run_events"])
    assert crm.values() == plans(theirs)

    run_id = approve(shop, held)
    assert crm.values() == plans(people(14, None))
    assert len(shop.audit("1", "retl_changelog", "previous_fields like '%gold%'")) == 12

    crm.edit(theirs[0][1], plan="edited since")
    asked = shop.retl("undo", run_id, code=1)
    assert "12 records to get their earlier values back" in asked and "Pass --yes" in asked
    assert "1 records were left" in shop.retl("undo", run_id, "--yes", "--delete-created")
    assert crm.values() == plans(theirs) | {theirs[0][1]: "edited since"}
    assert crm.ids() == ids and set(crm.values("note").values()) == {"called in May"}

    shop.build()
    assert "was undone" in shop.run(code=1)
    assert crm.values()[theirs[1][1]] == "gold"


def test_a_move_from_another_tool_passes_and_an_empty_new_column_does_not(pg_shop, crm):
    shop, rows = pg_shop, people(12)
    crm.add(rows, note="called in May")
    before = crm.records()
    shop.sync(blocks=crm.block())
    shop.rows(*rows)
    shop.build()
    assert "12 already right, so not written" in shop.run()

    shop.sync(blocks=crm.block("plan", "note"))
    shop.build()
    assert f"Blanked: {crm.names['note']} in 12" in shop.retl("plan", "--live", code=1)
    assert f"the first write of {crm.names['note']}" in shop.run(code=1)
    assert crm.records() == before

    shop.sync(blocks=crm.block(match="handle"))
    shop.build()
    shop.retl("reset", "-s", "contacts", "--accept")
    shop.build()
    assert "would create 12 records, which may be duplicates" in shop.run(code=1)
    assert crm.records() == before


def test_mass_renames_blanks_and_deletes_are_held_and_can_be_taken_back(pg_shop, crm):
    shop, rows = pg_shop, people(30)
    shop.sync(blocks=crm.block(mode="mirror"))
    shop.deliver(*rows)
    ids = crm.ids()

    renamed = [(id, email + ".au", plan) for id, email, plan in rows[:13]]
    shop.rows(*renamed, *((id, email, None) for id, email, _ in rows[13:26]), *rows[26:28])
    shop.build()
    held = shop.run(code=1)
    assert "max_renames" in held and "max_blanks" in held
    assert crm.values() == plans(rows)

    run_id = approve(shop, held)
    assert len(crm.values()) == 28 and crm.ids()[renamed[0][1]] == ids[rows[0][1]]
    shop.retl("undo", run_id, "--yes")
    assert crm.values() == plans(rows)
    assert {email: ids[email] for _, email, _ in rows[:28]}.items() <= crm.ids().items()

    shop.rows(*rows)
    shop.build()
    assert "nothing to send" in shop.run()
    assert "in sync, 30 records read" in shop.retl("drift")


def test_drift_is_found_and_repaired_and_an_edited_record_keeps_its_identity(pg_shop, crm):
    shop, rows = pg_shop, people(5)
    emails = [email for _, email, _ in rows]
    shop.sync(blocks=crm.block(mode="mirror"))
    shop.deliver(*rows)
    ids = crm.ids()
    crm.edit(emails[0], plan="by hand")
    crm.remove(emails[1])
    crm.edit(emails[2], email="moved@example.com")

    assert "2 edited and 1 missing of 5 records read" in shop.retl("drift", code=1)
    assert shop.audit("primary_key, field, found", "retl_drift") == [
        ("1", crm.names["plan"], '"by hand"'),
        ("2", None, None),
        ("3", crm.names["email"], '"moved@example.com"'),
    ]
    shop.retl("drift", "--repair")
    assert crm.values() == plans(rows) and crm.ids()[emails[2]] == ids[emails[2]]
    assert "2 records read" in shop.retl("drift", "--sample", "2")
    assert shop.audit("*", "retl_drift") == []

    crm.edit(emails[3], email="erase-me@example.com")
    crm.edit(emails[4], email="update-me@example.com")
    shop.deliver(*rows[:3], (5, emails[4], "pro"))
    assert len(crm.records()) == 4 and crm.records()[ids[emails[4]]][crm.names["plan"]] == "pro"


def test_two_mirrors_of_one_object_leave_each_others_records(pg_shop, crm):
    shop, rows = pg_shop, people(4)
    shop.write("models/contacts.sql", "select * from raw.contacts where plan <> 'lead'")
    shop.write("models/leads.sql", "select * from raw.contacts where plan <> 'free'")
    shop.sync(blocks=crm.block(mode="mirror"))
    shop.sync("leads", blocks=crm.block(mode="mirror"))

    def as_plans(*names):
        return [(id, email, plan) for (id, email, _), plan in zip(rows, names, strict=False)]

    shop.deliver(*as_plans("free", "lead", "both", "both"))
    ids = crm.ids()
    assert "the sync leads also writes" in shop.retl("check")

    shop.rows(*(moved := as_plans("lead", "free", "free")))
    shop.build()
    for name in ("contacts", "leads"):
        shop.run("-s", name)
    assert crm.values() == plans(moved) and crm.ids().items() <= ids.items()

    shop.deliver(*moved[:2])
    assert crm.values() == plans(moved[:2])


def test_an_erasure_finds_the_record_by_the_id_that_another_sync_has(pg_shop, crm):
    shop, rows = pg_shop, people(2)
    shop.write("models/erasures.sql", "select * from raw.contacts where plan = 'erase'")
    shop.sync(blocks=crm.block())
    shop.sync("erasures", blocks={key: value for key, value in crm.block(mode="archive").items() if key != "fields"})
    shop.deliver(*rows)
    crm.edit(rows[0][1], email="edited@example.com")
    shop.rows((*rows[0][:2], "erase"), rows[1])
    shop.build()
    shop.run("-s", "erasures")
    assert crm.values() == plans(rows[1:])
