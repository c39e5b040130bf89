"""A name passes from one state to another: by a rename, an adoption, or a move to another schema."""

from integration_tests.fakes.receiver import READS
from integration_tests.shop import BLOCK, TIMES, A, B, C

PEOPLE = BLOCK | {"name": "people", "mode": "mirror"}
SUCCESSOR = BLOCK | {"name": "contacts", "object": "others"}


def hand_on_the_name(shop):
    """The sync `people` was `contacts`, with an update that is not merged yet. Then another sync takes that name."""
    shop.sync(mode="mirror")
    shop.deliver()
    shop.deliver((1, A[1], "pro"), B, C)
    shop.sync(blocks=[PEOPLE | {"renamed_from": "contacts"}])
    shop.deliver()
    shop.sync(blocks=[PEOPLE, SUCCESSOR])
    assert len(shop.deliver()) == 3


def run_under_a_new_name(shop, receiver):
    """The sync `people` overwrites an edit under a state of its own, while that of `contacts` is unclaimed."""
    shop.sync(mode="mirror", options=READS)
    shop.deliver()
    receiver.tables["contacts"][0]["plan"] = "by hand"
    shop.sync(mode="mirror", options=READS, name="people")
    shop.rows((1, A[1], "second"), B)
    shop.build()
    shop.run("--approve", shop.newest_plan("plan_id", "people")[0])
    shop.retl("prune", "people")
    receiver.take()


def adopt_after_a_run(shop, receiver):
    run_under_a_new_name(shop, receiver)
    shop.retl("reset", "people", "--renamed-from", "contacts")


def move_the_schema(shop):
    shop.configure(models={"shop": {"+materialized": "table"}, "dbt_retl": {"+schema": "moved"}})
    shop.dbt("build")


def audit_of(shop, schema):
    return [sorted(shop.sql(f"select * from {schema}.retl_{view}"), key=str) for view in ("changelog", "records")]


def assert_people_is_whole(shop):
    assert shop.audit("primary_key", "retl_records", "sync_name = 'people' and fields like '%pro%'") == [("1",), ("3",)]
    shop.sync(blocks=[PEOPLE])
    assert shop.deliver((1, A[1], "pro"), C) == [("delete", B[1])]


def test_forgetting_a_sync_spares_the_one_that_had_its_name(pg_shop):
    hand_on_the_name(pg_shop)
    history = pg_shop.audit("*", "retl_changelog", "sync_name = 'people'")
    pg_shop.sync(blocks=[PEOPLE])
    pg_shop.build()
    pg_shop.retl("prune", "--forget", "contacts")
    assert pg_shop.audit("*", "retl_changelog") == history != []
    assert_people_is_whole(pg_shop)


def test_trimming_a_sync_spares_the_one_that_had_its_name(pg_shop):
    hand_on_the_name(pg_shop)
    history = pg_shop.audit("*", "retl_changelog", "sync_name = 'people'")
    pg_shop.retl("prune", "--exclude", "people", "--days", "0")
    assert pg_shop.audit("*", "retl_changelog", "sync_name = 'people'") == history != []
    assert_people_is_whole(pg_shop)


def test_the_plans_of_a_sync_that_is_gone_go_without_those_of_the_one_that_had_its_name(pg_shop):
    hand_on_the_name(pg_shop)
    pg_shop.sync(blocks=[PEOPLE | {"enabled": False}, BLOCK | {"name": "third", "object": "x"}])
    pg_shop.age(31 * 24)
    pg_shop.deliver()
    assert pg_shop.audit("distinct sync_name", "retl_changelog") == [("people",), ("third",)]
    assert_people_is_whole(pg_shop)


def test_syncs_move_to_another_schema_each_with_its_own_history(pg_shop, receiver):
    hand_on_the_name(pg_shop)
    before = audit_of(pg_shop, "shop_retl")
    move_the_schema(pg_shop)
    assert "dbt-retl reset -s contacts people --moved-from shop_retl" in " ".join(pg_shop.run(code=1).text.split())
    for name in ("contacts", "people"):
        pg_shop.retl("reset", name, "--moved-from", "shop_retl")
    assert audit_of(pg_shop, "shop_moved") == before
    assert pg_shop.deliver((1, A[1], "pro"), C) == [("delete", B[1])]


def test_a_sync_that_has_adopted_a_state_moves_whole(shop, receiver):
    adopt_after_a_run(shop, receiver)
    before = audit_of(shop, "shop_retl")
    move_the_schema(shop)
    shop.retl("reset", "people", "--moved-from", "shop_retl")
    assert audit_of(shop, "shop_moved") == before
    assert {table for table in TIMES if shop.audit("*", f"_retl_{table}")} <= {"builds", "notes"}
    assert shop.deliver() == [("delete", C[1])]


def test_what_a_sync_stored_before_it_adopted_a_state_is_trimmed_like_the_rest(pg_shop, receiver):
    adopt_after_a_run(pg_shop, receiver)
    assert "by hand" in str(pg_shop.audit("previous_fields", "retl_changelog"))
    pg_shop.deliver((1, A[1], "third"), B)
    pg_shop.deliver((1, A[1], "fourth"), B)
    pg_shop.retl("prune", "--days", "0")
    stored = pg_shop.stored()
    assert [word for word in ("second", "by hand") if word in str(stored)] == []
    assert pg_shop.audit("count(distinct state_id)", "_retl_run_outcomes") == [(1,)]


def test_the_records_that_an_adoption_cut_short_leaves_behind_go_with_the_next_run(pg_shop, receiver):
    shop = pg_shop
    run_under_a_new_name(shop, receiver)
    [(replaced,)] = shop.audit("state_id", "_retl_sync_states", "sync_name = 'people'")
    shop.sql("create function cut() returns trigger language plpgsql as $$ begin raise 'cut short'; end $$")
    shop.sql(
        "create trigger cut before delete on shop_retl._retl_merged_records "
        f"for each row when (old.state_id = '{replaced}') execute function cut()"
    )
    assert "cut short" in shop.retl("reset", "people", "--renamed-from", "contacts", code=1)
    shop.sql("drop function cut cascade")
    assert len(shop.audit("*", "_retl_merged_records", f"state_id = '{replaced}'")) == 2

    assert shop.deliver() == [("delete", C[1])]
    assert shop.audit("*", "_retl_merged_records", f"state_id = '{replaced}'") == []
    assert shop.audit("primary_key", "retl_records", "status = 'succeeded'") == [("1",), ("2",)]


def test_a_move_that_was_cut_short_is_finished_by_the_same_command(pg_shop):
    shop = pg_shop
    shop.sync(mode="mirror")
    shop.deliver()
    before = audit_of(shop, "shop_retl")
    move_the_schema(shop)
    for step in ("insert on shop_moved", "delete on shop_retl"):
        shop.sql("create function cut() returns trigger language plpgsql as $$ begin raise 'cut short'; end $$")
        shop.sql(f"create trigger cut before {step}._retl_run_events execute function cut()")
        assert "cut short" in shop.retl("reset", "contacts", "--moved-from", "shop_retl", code=1)
        shop.sql("drop function cut cascade")
    shop.retl("reset", "contacts", "--moved-from", "shop_retl")
    assert audit_of(shop, "shop_moved") == before
    assert shop.audit("*", "_retl_run_events") == []
    assert shop.deliver(A, C) == [("delete", B[1])]
