import pytest

from integration_tests.emulators import HOUSES, WAREHOUSE
from integration_tests.fakes.receiver import Receiver
from integration_tests.pgbouncer import PgBouncer
from integration_tests.postgres_server import PostgresServer
from integration_tests.rest_servers import datasette, datasette_server, kinto, kinto_url  # noqa: F401
from integration_tests.shop import DuckDBHouse, PostgresHouse, Shop

ALWAYS_ON_DUCKDB = {"main_job", "warehouses", "types", "normalize"}


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def pgbouncer(postgres):
    """A pooler in transaction mode before `postgres`. Each test gets its own, so the pool starts empty."""
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def pg_shop(tmp_path, postgres, receiver):
    """A project on Postgres, for what does not depend on the warehouse or needs two processes at once."""
    return Shop(tmp_path, PostgresHouse(postgres), receiver)


@pytest.fixture
def duckdb_shop(tmp_path, receiver):
    return Shop(tmp_path, DuckDBHouse(tmp_path), receiver)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    with HOUSES[WAREHOUSE].emulator(tmp_path_factory.mktemp("emulator")) as port:
        yield port


@pytest.fixture(scope="session")
def emulated_queries():
    queries = []
    yield queries
    HOUSES[WAREHOUSE].check(queries)


@pytest.fixture
def emulated_house(emulator, emulated_queries):
    with HOUSES[WAREHOUSE](emulator) as house:
        yield house
    emulated_queries += house.queries


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, as many tests spend some of their time waiting."""
    return (yield) + 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """To keep `make test` short, only `make test-all` repeats the other files on DuckDB."""
    for item in items:
        on_duckdb = getattr(item, "callspec", None) and item.callspec.params.get("shop") == "duckdb"
        if on_duckdb and item.path.stem.removeprefix("test_") not in ALWAYS_ON_DUCKDB:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=[WAREHOUSE] if WAREHOUSE else ["postgres", "duckdb"])
def shop(request, tmp_path, receiver):
    """A project on each warehouse in turn."""
    if WAREHOUSE:
        return Shop(tmp_path, request.getfixturevalue("emulated_house"), receiver)
    if request.param == "postgres":
        return request.getfixturevalue("pg_shop")
    return Shop(tmp_path, DuckDBHouse(tmp_path), receiver)
