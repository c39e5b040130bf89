"""A plan as a pull-request comment."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dbt_retl.api import PlanResult
from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.audit import Audit
from dbt_retl.store.store import Store
from dbt_retl.sync.status import Overview
from dbt_retl.warehouses import connect
from dbt_retl.warehouses.base import Row
from dbt_retl_runner.output.comparison import Difference, clipped, differences, side_by_side
from dbt_retl_runner.output.estimate import changed_fields, requests_for
from dbt_retl_runner.output.printing import clean

MOST_CHARACTERS = 60_000
"""GitHub refuses a comment over 65,536."""
NONE_BUILT = "This build has no synced model."
_COUNTS = ("inserts", "updates", "deletes", "invalid")
_MOST_FIELDS = 10
_FOOTNOTE = "Requests are an estimate of the writes. Lookups, retries and refused batches add more."


@dataclass(frozen=True)
class SyncEntry:
    view: Overview
    requests: int | None
    changed: Counter[str]
    """In how many of the `compared` updates each field changes."""
    compared: int


def code(text: str, most: int = 200) -> str:
    """A code span: the one place where escapes are needless, and no host makes a link, mention or emoji."""
    text = re.sub(r"[\n\t]", " ", clipped(clean(text), most))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if text.strip("` ") != text and text.strip() else ""
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: int = 0) -> Iterator[str]:
    """The last `numeric` columns are aligned to the right."""
    rule = ["---"] * (len(header) - numeric) + ["---:"] * numeric
    for row in (header, rule, *rows):
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
    yield ""


def _number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _summary(entry: SyncEntry) -> list[str]:
    view = entry.view
    state = view.state if view.state in ("in sync", "pending", "disabled") else f"**{view.state}**"
    numbers = [*map(view.pending.get, _COUNTS), entry.requests]
    return [code(view.sync.name), code(view.sync.destination), state, *map(_number, numbers)]


def _samples(rows: Sequence[Row]) -> Iterator[list[str]]:
    for row in rows:
        lead = [row["op"], code(row["primary_key"] or "")]
        if row["error"]:
            yield [*lead, code(row["error"]), "", ""]
            continue
        for name, old, new in differences(row)[:_MOST_FIELDS] or [Difference("", None, None)]:
            yield [*lead, code(name), *map(code, side_by_side(old, new))]
            lead = ["", ""]


def _details(entry: SyncEntry) -> Iterator[str]:
    view = entry.view
    for note in filter(None, [view.reason, view.plan and view.plan.schema_changes]):
        yield from (f"> {code(str(note), 1000)}", "")
    if entry.changed:
        updates = view.pending["updates"]
        sampled = f", in a sample of {entry.compared:,} of {updates:,} updates" if entry.compared < updates else ""
        yield from (f"Fields that change most{sampled}:", "")
        commonest = sorted(entry.changed.items(), key=lambda item: (-item[1], item[0]))[:_MOST_FIELDS]
        rows = [[code(name), f"{count:,}", f"{count / entry.compared:.0%}"] for name, count in commonest]
        yield from table(["Field", "Updates", "Share"], rows, numeric=2)
    if view.samples:
        yield from ("Samples:", "")
        yield from table(["Operation", "Key", "Field", "Old", "New"], list(_samples(view.samples)))


def _lines(target: str, entries: Sequence[SyncEntry], warnings: Sequence[str]) -> Iterator[str]:
    yield from (f"### dbt-retl plan for {code(target)}", "")
    if not entries:
        yield NONE_BUILT
        return
    header = ["Sync", "Destination", "State", *map(str.capitalize, _COUNTS), "Requests"]
    yield from table(header, list(map(_summary, entries)), numeric=5)
    yield from (_FOOTNOTE, "")
    for warning in warnings:
        yield from (f"> **Warning:** {code(warning, 1000)}", "")
    for entry in entries:
        if details := list(_details(entry)):
            yield from (f"#### {code(entry.view.sync.name)}", "", *details)


def comment(project: ProjectFiles, result: PlanResult, against: str | None) -> str:
    with connect(project.profile) as warehouse:
        audit = Audit(Store(warehouse, project.manifest.home), project.manifest)
        entries = [
            SyncEntry(view, requests_for(project, audit, view), *changed_fields(audit, view)) for view in result.syncs
        ]
    text = "\n".join(_lines(against or project.profile.target, entries, result.warnings))
    if len(text) > MOST_CHARACTERS:
        text = text[:MOST_CHARACTERS].rpartition("\n")[0] + "\n\nThe rest does not fit in a comment."
    return text.rstrip()
