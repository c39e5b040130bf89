"""The lease and the rest of what Snowflake and BigQuery share, with real Postgres in their place."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg2
import pytest

from dbt_retl.errors import WarehouseError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.store import Store
from dbt_retl.sync.options import RunOptions
from dbt_retl.sync.run import RunContext
from dbt_retl.sync.run_many import run_syncs
from dbt_retl.warehouses.base import Busy
from dbt_retl.warehouses.cloud import CloudWarehouse
from dbt_retl.warehouses.postgres import Postgres
from integration_tests.fakes.server import Response
from integration_tests.processes import until
from integration_tests.shop import PostgresHouse

COLUMNS = "name text, token text, holder text, seconds bigint, renewed_at timestamptz"


class Leased(CloudWarehouse):
    collisions = ("concurrent update",)

    def __init__(self, house):
        super().__init__("test")
        self._house = house
        self._postgres = Postgres("test", house.output())

    def branch(self):
        return type(self)(self._house)

    def close(self):
        self._postgres.close()

    def _fetch(self, *args):
        return self._postgres.fetch(*args)

    def _stream(self, *args):
        return iter(list(self._postgres.stream(*args)))

    def _append(self, *args):
        self._postgres.append(*args)


class Brief(Leased):
    lease_seconds = 4


@pytest.fixture
def house(postgres):
    house = PostgresHouse(postgres)
    house.query(f"create table public._retl_leases ({COLUMNS})")
    return house


@contextmanager
def blocked(house, table):
    """Every statement on the table hangs."""
    with closing(psycopg2.connect(**house.server.credentials(house.database))) as connection:
        connection.cursor().execute(f"lock table {table}")
        yield


def test_a_second_runner_is_told_who_holds_the_sync_until_it_is_released(house):
    with Leased(house) as first, Leased(house) as second:
        with first.lock("public", "contacts") as lock:
            with pytest.raises(Busy, match=r"dbt-retl pid \d+ on .* ends in \d+ s"), second.lock("public", "contacts"):
                pass
            with second.lock("public", "orders"):
                lock.confirm()
        with second.lock("public", "contacts"):
            pass
    assert house.query("select * from _retl_leases") == []


def test_a_dead_runners_claim_lapses_by_the_warehouses_clock(house):
    house.query("insert into _retl_leases values ('contacts', 'old', 'the dead one', 600, now() - interval '400 s')")
    with Leased(house) as warehouse:
        with pytest.raises(Busy, match="the dead one"), warehouse.lock("public", "contacts"):
            pass
        house.query("update _retl_leases set renewed_at = now() - interval '601 s'")
        with warehouse.lock("public", "contacts") as lock:
            lock.confirm()
    assert house.query("select * from _retl_leases") == []


def test_of_runners_that_start_together_exactly_one_runs(house):
    runners = 5

    def compete(name, start, decided):
        with Leased(house) as warehouse:
            start.wait()
            try:
                with warehouse.lock("public", name):
                    decided.wait()
                    return True
            except Busy:
                decided.wait()
                return False

    with ThreadPoolExecutor(runners) as pool:
        for name in "abc":
            barriers = threading.Barrier(runners, timeout=60), threading.Barrier(runners, timeout=60)
            races = [pool.submit(compete, name, *barriers) for _ in range(runners)]
            assert sum(race.result() for race in races) == 1


def test_one_claim_takes_the_syncs_that_are_free_and_leaves_the_others(house):
    with Leased(house) as first, Leased(house) as second, first.lock("public", "b"):
        with second.locks("public", "abc") as hold, hold("a"), hold("c"):
            with pytest.raises(Busy), hold("b"):
                pass
            assert house.query("select name, count(*) from _retl_leases group by 1 order by 1") == [
                (n, 1) for n in "abc"
            ]
        assert house.query("select name from _retl_leases") == [("b",)]


def is_lost(lock):
    try:
        lock.confirm()
    except WarehouseError as error:
        return str(error)


def test_the_heartbeat_keeps_a_lease_and_a_failing_one_loses_it_for_good(house):
    with Brief(house) as warehouse, Brief(house) as rival, warehouse.lock("public", "contacts") as lock:
        until(lambda: house.query("select now() - min(renewed_at) > interval '4 s' from _retl_leases")[0][0])
        lock.confirm()
        with pytest.raises(Busy), rival.lock("public", "contacts"):
            pass
        house.query("alter table _retl_leases add constraint outage check (false) not valid")
        until(lambda: is_lost(lock))
        house.query("alter table _retl_leases drop constraint outage")
        assert re.search(r"could not be renewed .*outage.* another runner may hold it", is_lost(lock))


def test_a_write_that_collides_is_made_again_and_no_other_is(house):
    house.query("create sequence tries; create table written (x int)")
    collide = "do $$ begin if nextval('tries') = 1 then "
    collide += "raise sqlstate '40001' using message = 'concurrent update'; end if; end $$"
    with Leased(house) as warehouse:
        warehouse.execute(f"insert into written values (1); {collide}")
        with pytest.raises(WarehouseError, match="division by zero"):
            warehouse.execute("select nextval('tries') / 0")
    assert house.query("select x, (select last_value from tries) from written") == [(1, 3)]


def test_a_runner_whose_heartbeat_hangs_stops_sending(pg_shop, receiver):
    shop, events = pg_shop, []
    shop.sync(options={"batch_size": 1})
    shop.destination(concurrency=1, retry_for=600)
    shop.build()
    project = ProjectFiles(shop.folder)
    receiver.fail(Response(503), when=lambda _: bool(receiver.applied), times=float("inf"))
    with Brief(shop.house) as warehouse, ThreadPoolExecutor(1) as pool:
        context = RunContext(project, Store(warehouse, project.manifest.home), RunOptions())
        running = pool.submit(run_syncs, context, project.manifest.syncs, events.append)
        until(lambda: receiver.applied or running.done())
        with blocked(shop.house, "shop_retl._retl_leases"):
            until(lambda: events[-1:] and events[-1].kind == "finished")
            receiver.recover()
        [result] = running.result()
    assert result.status == "failed"
    assert "the lease on contacts could not be renewed" in result.error
    assert len(receiver.applied) == 1
    assert shop.audit("status", "retl_runs") == [("running",)]

    shop.run()
    assert len(receiver.values()) == 3
    assert len({change["change_id"] for change in receiver.applied}) == 3
