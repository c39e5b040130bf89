"""Tells each recipient once when a sync's state changes."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from uuid import uuid4

from dbt_retl.alerts.finished import FinishedSync, FollowUp, destination_for
from dbt_retl.alerts.messages import facts, post
from dbt_retl.errors import RetlError
from dbt_retl.project.automation import Alerts, Recipient
from dbt_retl.project.files import ProjectFiles
from dbt_retl.redaction import redact
from dbt_retl.store.corrections import find_plan
from dbt_retl.store.notes import Notes
from dbt_retl.store.rows import Run
from dbt_retl.store.store import Store
from dbt_retl.sync.binding import RateLimiters
from dbt_retl.sync.health import is_first_contact
from dbt_retl.sync.problems import Advice, Problem, counted
from dbt_retl.warehouses.base import Busy

HEALTHY = "recovered"
_TOPIC = "alerts"
_LONGEST_CAUSE = 700


@dataclass(frozen=True)
class Alert:
    state: str
    text: str
    run: Run | None = None
    """None for an alert about the server itself."""


def recipients(project: ProjectFiles) -> Sequence[Recipient]:
    alerts = project.config.section("alerts", Alerts)
    return alerts.notify if alerts else ()


def state_of(one: FinishedSync) -> str:
    run = one.result
    if run.status == "succeeded":
        return "action_failed" if one.failed_actions else HEALTHY
    if run.status == "failed" and run.completed:
        return "max_failed"
    return "held" if run.status == "held" else "failed"


def words_for(project: ProjectFiles, store: Store, one: FinishedSync) -> str:
    """No text that a destination or the warehouse wrote is among them."""
    advice, run, state = Advice(project, one.sync), one.result, state_of(one)
    problem: Problem | None = None
    if state == "action_failed":
        problem = advice.action_failed(one.failed_actions, "; ".join(one.failed_actions))
    elif state == "max_failed":
        problem = advice.rows_failed(run.rejected + run.parked, run.invalid, run.parked, [run.error])
    elif state == "held" and (plan := find_plan(store, run.plan_id or "")):
        first_contact = is_first_contact(store, one.sync, plan)
        problem = advice.held(plan, advice.hold_of(run, plan), first_contact=first_contact, is_compared=True)
    elif state != HEALTHY:
        problem = advice.of_run(run)
    if problem is None:
        sent = f"delivered {counted(run.delivered, 'row')}" if run.delivered else "had nothing to send"
        return f"{one.sync.name} has recovered. Its last run {sent}."
    cause = textwrap.shorten(redact(problem.cause), _LONGEST_CAUSE, placeholder=" …")
    return " ".join([cause, *map(str, advice.without_errors(problem).steps)])


def send_alerts(
    project: ProjectFiles, store: Store, finished: Sequence[FinishedSync], limiters: RateLimiters
) -> list[FollowUp]:
    follow_ups = []
    told = Notes(store, _TOPIC)
    for recipient in recipients(project):
        for one in finished:
            key, state = f"{one.sync.name}/{recipient.destination}/{recipient.object}", state_of(one)
            if told.get(key, HEALTHY) == state:
                continue
            alert = Alert(state, words_for(project, store, one), one.result)
            # Whoever holds the lock is telling of this sync, and the next run corrects what it told.
            with suppress(Busy), store.warehouse.lock(store.schema, f"alert:{one.sync.name}"):
                fresh = Notes(store, _TOPIC)
                if fresh.get(key, HEALTHY) != state and (
                    sent := send_alert(project, limiters, recipient, alert, one.cloud_target)
                ):
                    follow_ups.append(sent)
                    if sent.status == "failed":
                        # The rest would each wait out the same outage. They are all due again next time.
                        break
                    fresh[key] = state
    return follow_ups


def send_alert(
    project: ProjectFiles,
    limiters: RateLimiters,
    recipient: Recipient,
    alert: Alert,
    cloud_target: str | None = None,
) -> FollowUp | None:
    """None if the recipient does not exist for the target."""
    syncs = [alert.run.sync_name] if alert.run else []
    try:
        if (destination := destination_for(project, recipient.destination, cloud_target)) is None:
            return None
        event = {
            "event": "alert",
            "event_id": str(uuid4()),
            "target": destination.target,
            "state": alert.state,
            "text": redact(f"dbt-retl ({destination.target}): {alert.text}"),
        }
        post(limiters, destination, recipient.object, event | (facts(alert.run) if alert.run else {}))
    except RetlError as error:
        return FollowUp(
            "alert", recipient.destination, syncs, "failed", redact(f"{error} It is tried again next time.")
        )
    return FollowUp("alert", recipient.destination, syncs, "succeeded", alert.state)
