"""Whatever goes wrong, and in whatever order, one clean plan and run put the destination right.

RETL_EXAMPLES and RETL_SEED widen the search, and RETL_MODES narrows it.
"""

import os
from contextlib import closing
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from dbt_retl.sync import upkeep
from integration_tests.convergence.bench import Bench
from integration_tests.convergence.destinations import Api, Table
from integration_tests.convergence.live_machine import LiveMachine
from integration_tests.convergence.machine import Machine
from integration_tests.processes import QUIET

# Each mode, whether rows that leave are cleared, and its share of the examples.
MODES = [
    ("mirror", False, 2),
    ("upsert", False, 1),
    ("mirror", True, 1),
    ("update_only", True, 1),
    ("append_only", False, 1),
    ("delete_only", False, 1),
    ("archive", False, 1),
    ("full_refresh", False, 1),
]


REPEATS = [pytest.param(each, marks=pytest.mark.slow) for each in (("duckdb_shop", "api"), ("pg_shop", "table"))]


@pytest.fixture(params=[("pg_shop", "api"), *REPEATS], ids="-".join)
def rig(request, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(upkeep, "MOST_UNMERGED_PLANS", upkeep.MOST_UNMERGED_PLANS)
    shop = request.getfixturevalue(request.param[0])
    destination = Api(shop) if request.param[1] == "api" else Table(shop, request.getfixturevalue("postgres"))
    with closing(Bench(shop, monkeypatch)) as bench:
        yield bench, destination


def search(request, label, machine, share, steps):
    chosen = settings(
        max_examples=int(os.environ.get("RETL_EXAMPLES", 1)) * share,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    number = f"{os.environ.get('RETL_SEED', 1)} {request.node.callspec.id} {label}"
    run_state_machine_as_test(seed(number)(lambda: machine()), settings=chosen)


def test_one_clean_plan_and_run_put_everything_right(request, rig):
    for place, (mode, clears, share) in enumerate(MODES):
        # A table cannot tell a repeated event from a new one.
        if mode in os.environ.get("RETL_MODES", mode) and not (mode == "append_only" and isinstance(rig[1], Table)):
            search(request, place, partial(Machine, *rig, mode, clears), share + 1, 10)


def test_repair_and_undo_hold_beside_a_stranger_and_a_second_sync(request, rig):
    search(request, "live", partial(LiveMachine, *rig), 3, 6)
