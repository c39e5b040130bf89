"""What only a real engine on many machines, with no transactions, can show. test_environments.py runs this file."""

import threading
from contextlib import contextmanager, suppress

import yaml

from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.store import open_store
from integration_tests.processes import PATIENCE, until
from integration_tests.shop import BLOCK, A, B, C


def test_of_two_runners_that_start_together_one_sends(shop, receiver):
    shop.dbt("build")
    turned_away = threading.Event()
    receiver.before = lambda request: turned_away.wait(PATIENCE)
    runners = [shop.start("dbt-retl", "run") for _ in range(2)]
    loser = until(lambda: next((runner for runner in runners if not runner.running()), None))
    turned_away.set()
    assert "its lease ends in" in loser.wait(1)
    runners.remove(loser)
    runners[0].wait(0)
    assert receiver.sent() == [("insert", row[1]) for row in (A, B, C)]
    assert shop.audit("*", "_retl_leases") == []


@contextmanager
def rival_writer(shop, table, row):
    """Appends to the table until that has made a delete from it fail. Yields the means to ask whether it has."""

    def collisions():
        failed = f"state = 'FAILED' and query like '%delete from %_retl_{table} %' and user = '{shop.house.user}'"
        return shop.sql(f"select count(*) from system.runtime.queries where {failed}")[0][0]

    def write():
        while not ended.is_set():
            with suppress(Exception):
                shop.sql(f"insert into shop_retl._retl_{table} {row}")

    def watch():
        while not ended.wait(0.5):
            if collisions():
                ended.set()

    ended = threading.Event()
    threads = [threading.Thread(target=target) for target in (write, write, watch)]
    for thread in threads:
        thread.start()
    try:
        yield ended.is_set
    finally:
        ended.set()
        for thread in threads:
            thread.join()


def test_commits_that_collide_are_made_again(shop, receiver):
    shop.deliver()
    shop.rows((1, A[1], "pro"), B, C)
    with rival_writer(shop, "builds", "(target, node_id) values ('other', 'model.other')") as has_collided:
        shop.dbt("build")
        assert has_collided()
    with rival_writer(shop, "run_outcomes", "(state_id) values ('other')") as has_collided:
        shop.run()
        shop.retl("prune", "--days", "0")
        assert has_collided()
    assert receiver.sent() == [("update", A[1])]
    assert shop.audit("op", "retl_changelog") == [("update",)]


def test_a_large_plan_is_numbered_in_buckets_without_a_gap(shop):
    def model(first, plan):
        ids = f"select a * 1000 + b + {first} as id from unnest(sequence(0, 209)) as a (a)"
        ids += ", unnest(sequence(0, 999)) as b (b)"
        shop.write(
            "models/contacts.sql", f"select id, format('u%s@example.com', id) as email, '{plan}' as plan from ({ids})"
        )

    def numbers():
        plan = f"plan_id = '{shop.newest_plan('plan_id')[0]}' group by op"
        return shop.audit("op, min(seq), max(seq), count(distinct seq), count(*)", "_retl_plan_changes", plan)

    shop.sync(mode="mirror")
    model(0, "free")
    shop.dbt("build")
    assert numbers() == [("insert", 1, 210_000, 210_000, 210_000)]
    shop.retl("reset", "-s", "contacts", "--baseline")
    model(10, "pro")
    shop.dbt("build")
    assert numbers() == [
        ("delete", 1, 10, 10, 10),
        ("insert", 210_001, 210_010, 10, 10),
        ("update", 11, 210_000, 209_990, 209_990),
    ]


def test_the_largest_statements_stay_within_trinos_limit_on_stages(shop, receiver):
    """A diff with a cursor, two keys, unmerged runs and an open one; and a delete beside another sync."""
    mirror = BLOCK | {"mode": "mirror", "cursor": "id"}
    shop.sync(blocks=[mirror, BLOCK | {"name": "other", "fields": ["id"]}])
    shop.deliver()
    shop.deliver(A, B, (3, C[1], "team"))
    shop.sql("update shop_retl._retl_run_events set is_open = true where sync_name = 'contacts'")
    assert shop.deliver(A, (3, "z@example.com", "team"))
    assert receiver.values() == {A[1]: "free", "z@example.com": "team"}


def test_a_wide_model_and_awkward_text_are_planned(shop, receiver):
    columns = {f"c{number}": f"{number}" for number in range(300)}
    selected = ", ".join(f"'{value}' as {name}" for name, value in columns.items())
    shop.write("models/contacts.sql", f"select id, email, {selected} from raw.contacts where id = 1")
    constants = {"a": {"value": "ends in \\"}, "b": {"value": "one; two -- 'three'"}}
    shop.sync(blocks=[BLOCK | {"fields": "all"}, BLOCK | {"name": "odd", "object": "odd", "fields": constants}])
    shop.deliver()
    assert receiver.records() == [{"id": 1, "email": A[1], **columns}]
    assert receiver.tables["odd"] == [{"email": A[1], "a": "ends in \\", "b": "one; two -- 'three'"}]


def test_small_files_old_versions_and_scratch_tables_do_not_pile_up(shop):
    def count(what):
        return shop.sql(f'select count(*) from shop_retl."_retl_run_events${what}"')[0][0]

    shop.deliver()
    shop.run()
    assert count("files") >= 3
    shop.age(30)
    shop.sql("create table shop_retl._retl_scratch_2001010000000123456789 as select 1 as one")
    shop.deliver((1, A[1], "pro"), B, C)
    assert count("files") == 1
    assert not shop.sql("show tables from shop_retl like '%scratch%'")

    # A test cannot wait for seven days.
    profiles = yaml.safe_load((shop.folder / "profiles.yml").read_text())
    least = {f"lake.{name}_min_retention": "0s" for name in ("expire_snapshots", "remove_orphan_files")}
    profiles["shop"]["outputs"]["prod"]["session_properties"] = least
    shop.write("profiles.yml", profiles)
    before = shop.audit("*", "retl_runs")
    assert count("snapshots") > 3
    with open_store(ProjectFiles(shop.folder)) as store:
        store.warehouse.versions_kept = "0s"
        store.warehouse.compact(store.table("run_events"))
    assert count("snapshots") == 1
    assert shop.audit("*", "retl_runs") == before
