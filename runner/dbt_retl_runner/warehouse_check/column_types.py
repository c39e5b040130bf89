"""Sends a sample of each column type through the diff, and compares what arrives."""

from collections.abc import Iterator, Mapping, Sequence

from dbt_retl import exact_json
from dbt_retl.store.rows import Plan
from dbt_retl_runner.warehouse_check.receiver import Receiver
from dbt_retl_runner.warehouse_check.report import Comparison, compare, differs
from dbt_retl_runner.warehouse_check.samples import NULL_ROW, VALUE_ROW, Sample, invalid_rows, model_sql
from dbt_retl_runner.warehouse_check.scratch import DbtOutcome, RunOutcome, Scratch

SYNC = "all_types"


class ColumnTypes:
    """All types share one model. Only if that fails does each get its own, which costs far more statements."""

    def __init__(self, scratch: Scratch, receiver: Receiver, samples: Sequence[Sample]) -> None:
        self._scratch, self._receiver, self._samples = scratch, receiver, samples
        self.went_together = False
        self.invalid_rows = len(invalid_rows(samples))
        self._write({SYNC: samples})

    def _write(self, models: Mapping[str, Sequence[Sample]]) -> None:
        for name, samples in models.items():
            self._scratch.write_model(name, model_sql(samples), {"fields": "all"})

    def compare(self, built: DbtOutcome, plans: Mapping[str, Plan]) -> Iterator[Comparison]:
        """`built` and `plans` are of the build that had the shared model."""
        failures = self._deliver([SYNC], built, plans)
        self.went_together = not failures
        if self.went_together:
            yield from self._arrived(SYNC, self._samples)
            return
        alone = {f"type_{number}": [sample] for number, sample in enumerate(self._samples, 1)}
        self._write(alone)
        built = self._scratch.dbt("build", "--select", *alone)
        with self._scratch.store() as store:
            plans = store.newest_plans()
        failed = self._deliver(list(alone), built, plans)
        for name, [sample] in alone.items():
            if name in failed:
                yield differs(sample.type, sample.json, failed[name])
            else:
                yield from self._arrived(name, [sample])
        if not failed:
            yield differs("all types in one model", "they arrive, as each does alone", failures[SYNC])

    def _deliver(self, names: Sequence[str], built: DbtOutcome, plans: Mapping[str, Plan]) -> dict[str, str]:
        """Why, for each sync whose rows did not arrive."""
        ready = [plans[name] for name in names if name in plans and not plans[name].blocked]
        ran = self._scratch.run(*ready) if ready else {}
        failures = {name: self._failure(name, built, plans.get(name), ran.get(name)) for name in names}
        return {name: " ".join(failure.split()) for name, failure in failures.items() if failure}

    def _failure(self, name: str, built: DbtOutcome, plan: Plan | None, ran: RunOutcome | None) -> str | None:
        if name in built.errors:
            return f"the model was not built: {built.errors[name]}"
        if ran is None:
            return f"nothing was planned: {plan.blocked if plan else built.output}"
        if name in self._receiver.not_json:
            return f"a request that is not JSON: {self._receiver.not_json[name]}"
        return None if self._rows(name).keys() >= {VALUE_ROW, NULL_ROW} else f"a row did not arrive. The run {ran}"

    def _rows(self, name: str) -> dict[int, dict[str, object]]:
        """By ID, even if that arrives as text."""
        return {int(change["match"]["id"]): change["fields"] for change in self._receiver.changes[name]}

    def _arrived(self, name: str, samples: Sequence[Sample]) -> Iterator[Comparison]:
        rows, invalid = self._rows(name), invalid_rows(samples)
        for sample in samples:
            if any(sample.field not in rows[id] for id in (VALUE_ROW, NULL_ROW)):
                yield differs(sample.type, sample.json, f"no field '{sample.field}'")
                continue
            yield compare(sample.type, exact_json.loads(sample.json), rows[VALUE_ROW][sample.field])
            # Only a null that differs is worth a line.
            null = compare(f"{sample.type}, when null", exact_json.loads(sample.null), rows[NULL_ROW][sample.field])
            if not null.ok:
                yield null
            if sample in invalid:
                row = rows.get(invalid[sample])
                found = "not sent" if row is None else exact_json.dumps(row.get(sample.field))
                yield Comparison(str(sample.invalid), "not sent", found, row is None)
