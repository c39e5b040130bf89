"""The suite that every destination passes. It needs pytest.

Subclass `Conformance` as `Test<Name>`, set `destination`, and give it a `rig` fixture.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import pytest

from dbt_retl.delivery.shaping import Shape
from dbt_retl.destinations.contract import Destination, Mode
from dbt_retl.destinations.kit import ResourceDestination
from dbt_retl.testing.rig import Rig, Sync, key, with_receipts

__all__ = ["AWKWARD", "Conformance", "Rig", "Sync", "key"]

AWKWARD = "=1+1 \"quoted\", 'single' \\ <b>&amp;</b> %s {x}\nsecond line; 世界 🚀"
WRITES = ("upsert", "mirror")
Test = TypeVar("Test", bound=Callable[..., None])


def _in_modes(*modes: str) -> Callable[[Test], Test]:
    def mark(test: Test) -> Test:
        vars(test)["modes"] = modes
        return test

    return mark


def _needs_reading(sync: Sync) -> None:
    if not sync.driver.destination.can_read():
        pytest.skip("this destination cannot be read")


class Conformance:
    destination: ClassVar[type[Destination[Any, Any]]]

    def __init_subclass__(cls) -> None:
        # A test of modes that the destination lacks is left out, not skipped.
        for name, test in vars(Conformance).items():
            if hasattr(test, "modes") and not set(test.modes) & set(cls.destination.modes):
                setattr(cls, name, None)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if modes := getattr(metafunc.function, "modes", None):
            metafunc.parametrize("mode", [mode for mode in modes if mode in self.destination.modes])

    @pytest.fixture
    def sync(self, rig: Rig, mode: Mode) -> Iterator[Sync]:
        with rig.driver(mode) as driver:
            assert not list(driver.destination.problems())
            yield Sync(rig, driver)

    @_in_modes(*WRITES, "append_only", "full_refresh")
    def test_new_rows_land_exactly(self, sync: Sync) -> None:
        sync.deliver(sync.change("insert", 1, "free"), sync.change("insert", 2, AWKWARD))
        sync.holds({1: "free", 2: AWKWARD})

    @_in_modes(*WRITES, "append_only", "full_refresh")
    def test_more_rows_than_one_batch(self, sync: Sync) -> None:
        batch = min(self.destination.limits.rows, sync.driver.destination.limits_for(1).rows, 1000)
        numbers = range(batch * 2 + 3)
        sync.deliver(*(sync.change("insert", number, f"v{number}") for number in numbers))
        sync.holds({number: f"v{number}" for number in numbers})

    @_in_modes(*WRITES, "update_only")
    def test_a_write_finds_the_record_that_exists(self, sync: Sync) -> None:
        sync.rig.plant(key(1), "theirs")
        sync.rig.plant(key(2), "theirs")
        sync.deliver(sync.change("update" if sync.driver.sync.mode == "update_only" else "insert", 1, "ours"))
        sync.holds({1: "ours", 2: "theirs"})

    @_in_modes(*WRITES, "update_only")
    def test_null_clears_a_field(self, sync: Sync) -> None:
        sync.rig.plant(key(1), "pro")
        sync.deliver(sync.change("update", 1, None))
        sync.holds({1: None})

    @_in_modes(*WRITES)
    def test_an_update_of_a_vanished_record_creates_it(self, sync: Sync) -> None:
        sync.deliver(sync.change("update", 1, "pro"))
        sync.holds({1: "pro"})

    @_in_modes(*WRITES)
    def test_a_rename_leaves_one_record_even_when_repeated(self, sync: Sync) -> None:
        sync.deliver(sync.change("insert", 1, "free"))
        rename = sync.change("update", 2, "pro", former=[{sync.rig.match_field: key(1)}])
        for attempt in (rename, rename._replace(in_doubt=True)):
            sync.deliver(attempt)
            sync.holds({2: "pro"} if sync.rig.renames else {1: "free", 2: "pro"})

    @_in_modes("mirror", "delete_only", "archive")
    def test_a_delete_removes_its_record_alone_and_can_be_repeated(self, sync: Sync) -> None:
        sync.rig.plant(key(1), "free")
        sync.rig.plant(key(2), "theirs")
        delete = sync.change("delete", 1)
        for attempt in (delete, delete._replace(in_doubt=True)):
            sync.deliver(attempt)
            sync.holds({2: "theirs"})

    @_in_modes("update_only")
    def test_update_only_never_creates(self, sync: Sync) -> None:
        sync.rig.plant(key(1), "free")
        changes = [sync.change("update", 1, "pro"), sync.change("update", 2, "pro")]
        assert sync.run(changes).statuses(changes) == ["succeeded", "skipped"]
        sync.holds({1: "pro"})

    @_in_modes("append_only")
    def test_append_keeps_what_is_there(self, sync: Sync) -> None:
        sync.deliver(sync.change("insert", 1, "first"))
        sync.deliver(sync.change("insert", 2, "second"))
        sync.holds({1: "first", 2: "second"})

    @_in_modes("full_refresh")
    def test_a_full_refresh_replaces_everything(self, sync: Sync) -> None:
        sync.rig.plant(key(9), "stale")
        sync.deliver(sync.change("insert", 1, "free"), sync.change("insert", 2, "pro"))
        sync.deliver(sync.change("insert", 2, "team"))
        sync.holds({2: "team"})
        sync.deliver()
        sync.holds({})

    @_in_modes(*WRITES, "append_only", "full_refresh")
    def test_a_bad_row_fails_alone(self, sync: Sync) -> None:
        if sync.rig.bad_value is None:
            pytest.skip("this destination refuses no value")
        bad = {3, 17}
        changes = [sync.change("insert", n, sync.rig.bad_value if n in bad else "free") for n in range(20)]
        delivered = sync.run(changes)
        failed = {n for n, change in enumerate(changes) if delivered[change].status != "succeeded"}
        assert failed == bad, delivered.outcomes
        assert all(delivered[changes[n]].error for n in bad)
        sync.holds({n: "free" for n in range(20) if n not in bad})

    @_in_modes(*WRITES)
    def test_a_lost_reply_makes_no_second_record(self, sync: Sync) -> None:
        if not sync.rig.lose_next_write_reply():
            pytest.skip("this destination has no reply to lose")
        sync.deliver(sync.change("insert", 1, "free"), sync.change("insert", 2, "pro"))
        sync.holds({1: "free", 2: "pro"})

    @_in_modes(*WRITES, "append_only")
    def test_an_outage_blames_no_row(self, sync: Sync) -> None:
        if not sync.rig.go_down():
            pytest.skip("this destination cannot go down")
        change = sync.change("insert", 1, "free")
        delivered = sync.run([change])
        assert delivered.error is not None
        assert delivered.statuses([change]) in ([None], ["unanswered"]), delivered.outcomes

    @_in_modes("upsert")
    def test_set_if_empty_spares_a_filled_field(self, sync: Sync) -> None:
        _needs_reading(sync)
        sync.rig.plant(key(1), "theirs")
        changes = [sync.change("insert", number, "ours") for number in (1, 2)]
        sync.deliver(*changes, shape=Shape(set_if_empty=[sync.rig.value_field]))
        sync.holds({1: "theirs", 2: "ours"})

    @_in_modes("upsert")
    def test_reading_gives_each_change_its_own_record(self, sync: Sync) -> None:
        _needs_reading(sync)
        field = sync.rig.value_field
        sync.rig.plant(key(1), "one")
        sync.rig.plant(key(2), "two")
        changes = [sync.change("update", number) for number in (2, 9, 1)]
        expected = [["two"], [], ["one"]]
        if sync.rig.renames:
            changes[2] = sync.change("update", 3, former=[{sync.rig.match_field: key(n)} for n in (8, 1)])
        found = sync.driver.destination.read(changes, [field])
        assert [[record.fields[field] for record in records] for records in found] == expected
        sync.holds({1: "one", 2: "two"})

    @_in_modes("upsert")
    def test_a_write_after_reading_lands_on_what_was_read(self, sync: Sync) -> None:
        _needs_reading(sync)
        sync.rig.plant(key(1), "theirs")
        changes = [sync.change("insert", number, "ours") for number in (1, 2)]
        found = sync.driver.destination.read(changes, list(sync.driver.sync.fields))
        # The first attempt lands unseen, which makes what was read stale.
        sync.rig.lose_next_write_reply()
        sync.deliver(*(change._replace(found=records) for change, records in zip(changes, found, strict=True)))
        sync.holds({1: "ours", 2: "ours"})

    @_in_modes("upsert")
    def test_text_that_was_just_written_is_the_same_value(self, sync: Sync) -> None:
        _needs_reading(sync)
        field = sync.rig.value_field
        sync.rig.plant(key(2), "to be cleared")
        changes = [sync.change("update", number, value) for number, value in enumerate(("free", AWKWARD, None))]
        sync.deliver(*changes)
        destination = sync.driver.destination
        for change, (record,) in zip(changes, destination.read(changes, [field]), strict=True):
            assert destination.same_value(field, change.fields()[field], record.fields.get(field))
            assert not destination.same_value(field, "other", record.fields.get(field))

    @_in_modes("upsert")
    def test_every_kind_that_was_just_written_is_the_same_value(self, rig: Rig, mode: Mode) -> None:
        if (driver := rig.typed_driver()) is None:
            pytest.skip("the rig has no typed driver")
        with driver:
            kinds = {name: kind for name, kind in driver.sync.fields.items() if name != rig.match_field}
            values = {name: [*rig.samples[kind], None] for name, kind in kinds.items()}
            rows = [
                {name: each[number % len(each)] for name, each in values.items()}
                for number in range(max(map(len, values.values())))
            ]
            changes = [driver.change("insert", {rig.match_field: key(n), **row}) for n, row in enumerate(rows)]
            Sync(rig, driver).deliver(*changes)
            destination = driver.destination
            names = [name for name in kinds if name not in destination.unreadable()]
            records = [record for (record,) in destination.read(changes, names)]
            for name in names:
                for row, record in zip(rows, records, strict=True):
                    assert destination.same_value(name, row[name], record.fields.get(name)), (name, row, record)
                # The first sample of each kind is not empty, and differs from the next.
                assert not destination.same_value(name, rows[1][name], records[0].fields.get(name)), name

    @_in_modes(*WRITES)
    def test_a_record_whose_match_value_was_edited_is_found_by_its_id(self, sync: Sync) -> None:
        first = sync.change("insert", 1, "free")
        record_id = sync.deliver(first)[first].destination_id
        if not sync.rig.edit_key(key(1), key(7)):
            pytest.skip("this destination does not find records by ID")
        assert record_id
        deletes = sync.driver.sync.mode == "mirror"
        change = sync.change("delete" if deletes else "update", 1, "pro", record_id=record_id)
        [[record]] = sync.driver.destination.read([change], [sync.rig.value_field])
        assert (str(record.id), record.fields[sync.rig.value_field]) == (record_id, "free")
        assert not sync.deliver(change)[change].not_found
        sync.holds({} if deletes else {1: "pro"})

    @_in_modes("mirror", "delete_only", "archive")
    def test_a_delete_says_whether_it_found_a_record(self, sync: Sync) -> None:
        destination, tells = sync.driver.destination, sync.rig.tells_missing
        if tells is None:
            tells = isinstance(destination, ResourceDestination) and destination.can_read()
        if not tells:
            pytest.skip("this destination cannot tell")
        sync.rig.plant(key(1), "free")
        changes = [sync.change("delete", 1), sync.change("delete", 2)]
        delivered = sync.deliver(*changes)
        assert [delivered[change].not_found for change in changes] == [False, True]

    @_in_modes("upsert", "append_only")
    def test_a_reply_of_the_wrong_shape_stops_the_sync_and_confirms_nothing(self, sync: Sync) -> None:
        for number, (content_type, body) in enumerate(sync.rig.wrong_replies):
            if not sync.rig.answer_next_write(content_type, body):
                pytest.skip("this destination has no reply to garble")
            change = sync.change("insert", number, "free")
            delivered = sync.run([change])
            assert delivered.error is not None, body
            assert delivered.statuses([change]) in ([None], ["unanswered"]), delivered.outcomes

    @_in_modes("upsert", "append_only")
    def test_a_job_outlives_its_run_and_is_not_sent_again(self, sync: Sync) -> None:
        if (before := sync.rig.jobs_started()) is None:
            pytest.skip("this destination has no jobs")
        changes = [sync.change("insert", number, f"v{number}") for number in range(3)]
        # With records in place, no row needs a second job to create one.
        if sync.driver.sync.mode == "upsert":
            for number in range(3):
                sync.rig.plant(key(number), "theirs")
        first = sync.driver.crash(changes)
        started = sync.rig.jobs_started()
        assert started != before and "succeeded" not in first.statuses(changes), first
        later = with_receipts(changes, first) or [change._replace(in_doubt=True) for change in changes]
        # The next run may cut its batches elsewhere.
        sync.deliver(*reversed(later))
        assert sync.rig.jobs_started() == started
        assert not sync.driver.memo
        sync.holds({number: f"v{number}" for number in range(3)})
