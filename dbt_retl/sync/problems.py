"""What is wrong with a sync, why, and what to do next, in the words that `status`, the report and alerts share."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.project.selection import select
from dbt_retl.store.rows import PARK_AFTER, Plan, Run
from dbt_retl.sync import guards

ProblemKind = Literal[
    "mass_deletion",
    "awaiting_review",
    "held",
    "failed",
    "misconfigured",
    "blocked",
    "rows_failed",
    "drift",
    "action_failed",
    "unsent",
]
"""The most urgent first."""
MOST_SAMPLES = 1000
"""What `plan --samples` takes."""


class Step(NamedTuple):
    text: str
    command: str

    def __str__(self) -> str:
        return f"{self.text}: `{self.command}`."


@dataclass(frozen=True)
class Problem:
    sync_name: str
    kind: ProblemKind
    cause: str
    """Whole sentences, of names and counts only."""
    steps: Sequence[Step]
    errors: Sequence[str] = ()
    """What a destination or the warehouse said, which can quote a row."""

    @property
    def urgency(self) -> int:
        return get_args(ProblemKind).index(self.kind)


def counted(rows: int, one: str, many: str = "") -> str:
    return f"{rows:,} {one if rows == 1 else many or one + 's'}"


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


@dataclass(frozen=True)
class Advice:
    """The problems that one sync can have."""

    project: ProjectFiles
    sync: Sync

    def command(self, name: str, *args: str) -> str:
        """It names the sync alone, and the target, as whoever reads it may have another by default."""
        selector = f"sync:{self.sync.name}" if self._name_selects_others() else self.sync.name
        return shlex.join(["dbt-retl", name, "-s", selector, *args, "-t", self.project.profile.target])

    def _name_selects_others(self) -> bool:
        """As it does where a model of that name has other syncs."""
        name = self.sync.name
        return name.isidentifier() and any(each.name != name for each in select(self.project.manifest, [name]))

    def without_errors(self, problem: Problem) -> Problem:
        """For readers who are not to see any row."""
        see = [Step("To see what went wrong", self.command("status"))] if problem.errors else []
        return Problem(problem.sync_name, problem.kind, problem.cause, [*see, *problem.steps])

    def _problem(self, kind: ProblemKind, cause: str, *steps: Step, errors: Sequence[str | None] = ()) -> Problem:
        return Problem(self.sync.name, kind, f"{self.sync.name} {_sentence(cause)}", steps, [e for e in errors if e])

    def hold_of(self, run: Run, plan: Plan) -> str:
        """Why the run was held, without the command that followed it."""
        return (run.error or "").removesuffix(str(guards.held(self.sync, plan, "")))

    def held(self, plan: Plan, reason: str, *, first_contact: bool, is_compared: bool) -> Problem:
        """One approval lifts every hold, so a first contact gets no command for it until it has been compared."""
        brakes = plan.held_by or []
        deletes = "max_deletes" in brakes or ("first_plan" in brakes and plan.deletes > 0)
        kind: ProblemKind = "mass_deletion" if deletes else "awaiting_review" if first_contact else "held"
        cause = f"is held because {reason}"
        if first_contact and not is_compared:
            return self._problem(kind, cause, self._look_live("To see all that it would change, and how to send it"))
        if first_contact:
            look = self._look_live("To compare it with what the destination holds")
        elif deletes and plan.deletes:
            most = min(plan.deletes, MOST_SAMPLES)
            which = "those records" if most == plan.deletes else f"the first {most:,}"
            look = Step(f"To list {which}", self.command("plan", "--samples", str(most)))
        else:
            look = Step("To see the changes", self.command("plan"))
        send = "If that is a mistake, fix the model and build again. If it is right, send it"
        return self._problem(kind, cause, look, Step(send, self.command("run", "--approve", plan.plan_id)))

    def held_before(self, reason: str) -> Problem:
        """Only the destination can tell whether a first contact that was built again is still held."""
        cause = f"was held in its last run because {reason} It has been built again since."
        return self._problem("awaiting_review", cause, self._look_live("To compare it again, and see how to send it"))

    def _look_live(self, text: str) -> Step:
        return Step(text, self.command("plan", "--live"))

    def blocked(self, reason: str | None, how: str = "is blocked") -> Problem:
        return self._problem("blocked", f"{how}: {reason}", Step("Once that is settled, send it", self.command("run")))

    def blocked_before(self) -> Problem:
        look = Step("To see whether it can go now", self.command("run", "--dry-run"))
        return self._problem("blocked", "was blocked in its last run, and has been built again since", look)

    def misconfigured(self, reason: str | None, how: str = "is misconfigured") -> Problem:
        check = Step("Once that is fixed, check it", self.command("check"))
        return self._problem("misconfigured", f"{how}: {reason}", check)

    def of_run(self, run: Run) -> Problem | None:
        """What a run that was not held calls for, but for rows that failed in it."""
        again = self.command("run")
        if run.status == "succeeded":
            return self.action_failed([], run.error) if run.error else None
        # A run that is turned away has read no row, so its reason is made of names and counts.
        if run.status == "blocked" and not run.claimed:
            return self.blocked(run.error, "was blocked in its last run")
        if run.status == "misconfigured" and not run.claimed:
            return self.misconfigured(run.error, "could not start its last run")
        if run.status == "skipped":
            return self._problem(
                "unsent", f"was skipped because {run.error}", Step("Once that sync runs, send this one", again)
            )
        if run.status == "interrupted":
            return self._problem("unsent", "was interrupted in its last run", Step("To send the rest", again))
        if run.status == "running":
            return None
        left = f", with {counted(run.pending, 'change')} left to send" if run.pending else ""
        step = Step("Once that is fixed, run it again", again)
        return self._problem("failed", f"stopped with an error in its last run{left}", step, errors=[run.error])

    def never_ran(self) -> Problem:
        return self._problem("unsent", "has never run", Step("To send its first plan", self.command("run")))

    def action_failed(self, names: Sequence[str], error: str | None) -> Problem:
        which = f"its post-run action {_listed(names)}" if names else "a post-run action"
        step = Step(
            "Once that is fixed, it is tried again after the next run that meets its condition", self.command("run")
        )
        return self._problem("action_failed", f"finished its run, but {which} failed", step, errors=[error])

    def rows_failed(self, rejected: int, invalid: int, parked: int, errors: Sequence[str | None]) -> Problem:
        """`parked` are among the `rejected`."""
        parts = [f"{counted(rejected, 'row')} that the destination rejected"] if rejected else []
        parts += [f"{counted(invalid, 'invalid row')} that cannot be sent"] if invalid else []
        cause = f"has {_listed(parts)}."
        if parked:
            cause += f" After {PARK_AFTER} tries, {counted(parked, 'is', 'are')} parked and tried only once a day."
        fix = "Fix those rows in the model and build again"
        if rejected:
            step = Step(f"{fix}, or fix the cause at the destination. Then send them", self.command("retry"))
        else:
            step = Step(f"{fix}. Then send them", self.command("run"))
        return self._problem("rows_failed", cause, step, errors=errors)

    def drifted(self, edited: int, missing: int, checked_at: datetime) -> Problem:
        parts = [f"{counted(rows, 'record')} {how}" for rows, how in ((edited, "edited"), (missing, "missing")) if rows]
        cause = f"had {_listed(parts)} at the destination when it was checked on {checked_at:%Y-%m-%d at %H:%M %Z}"
        repair = self.command("run") if self.sync.mode.rewrites else self.command("drift", "--repair")
        steps = Step("To check again", self.command("drift")), Step("To put the model's values back", repair)
        return self._problem("drift", cause, *steps)
