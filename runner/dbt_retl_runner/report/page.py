"""Renders the page. Its policy lets it load nothing, and run only its own style and script."""

import base64
import hashlib
import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from dbt_retl.project.files import ProjectFiles
from dbt_retl.project.manifest import Sync
from dbt_retl.store.audit import Audit
from dbt_retl.store.store import open_store
from dbt_retl.sync.health import check_health, most_urgent_first
from dbt_retl.sync.problems import counted
from dbt_retl.sync.status import overviews, unclaimed_warnings
from dbt_retl_runner.output.comparison import clipped, differences, former_match, match_text, side_by_side
from dbt_retl_runner.output.printing import clean
from dbt_retl_runner.report import chart
from dbt_retl_runner.report.gather import Section, gather

_TONES = {
    "bad": (
        "failing",
        "failed",
        "blocked",
        "misconfigured",
        "rejected",
        "invalid",
        "delete",
        "clear",
        "drop",
        "mass deletion",
        "rows failed",
        "missing",
    ),
    "warn": (
        "held",
        "awaiting review",
        "drift",
        "drifted",
        "edited",
        "action failed",
        "interrupted",
        "skipped",
        "never ran",
        "unsent",
    ),
    "busy": ("pending", "running", "update"),
    "good": ("in sync", "succeeded", "insert"),
}
_MARKS = {"good": "✓", "bad": "✕", "warn": "!"}
"""So that no status is told by colour alone."""


def _tone(status: str) -> str:
    return next((tone for tone, statuses in _TONES.items() if status.replace("_", " ") in statuses), "off")


def _cleaned(value: Any) -> Any:
    return clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _ticked(text: str) -> list[str]:
    """Every other part is a span in backticks, with them. Nothing is lost if they do not pair up."""
    return re.split(r"(`[^`\n]+`)", text)


def _asset(name: str) -> tuple[Markup, str]:
    """The text, and the source expression that allows it."""
    text = (files(__package__) / name).read_text("utf-8")
    return Markup(text), f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _environment() -> Environment:
    jinja = Environment(
        loader=PackageLoader("dbt_retl_runner", "report"),
        autoescape=True,
        finalize=_cleaned,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters.update(
        tone=_tone,
        clipped=clipped,
        mark=lambda status: _MARKS.get(_tone(status), "…"),
        differences=differences,
        former_match=former_match,
        ticked=_ticked,
        match_text=match_text,
        number="{:,}".format,
        moment=lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}",
    )
    jinja.globals.update(chart=chart, counted=counted, side_by_side=side_by_side)
    return jinja


def build_page(project: ProjectFiles, syncs: Sequence[Sync], rows: int) -> bytes:
    """With so many `rows` of each sync and operation. With none, it has no key, value or error text."""
    with open_store(project) as store:
        audit = Audit(store, project.manifest)
        sections = gather(audit, check_health(project, store, overviews(project, store, syncs)), rows)
        return _render(project, audit, sections, unclaimed_warnings(project, store), with_rows=rows > 0)


def _render(
    project: ProjectFiles, audit: Audit, sections: Sequence[Section], warnings: Sequence[str], with_rows: bool
) -> bytes:
    (style, style_source), (script, script_source) = _asset("style.css"), _asset("search.js")
    policy = f"default-src 'none'; style-src {style_source}; script-src {script_source}"
    page = _environment().get_template("page.html")
    return page.render(
        policy=Markup(f"{policy}; base-uri 'none'; form-action 'none'"),
        style=style,
        script=script,
        project=project.manifest.metadata.get("project_name") or "dbt",
        target=project.profile.target,
        now=datetime.now(UTC),
        lookup=shlex.join(["dbt-retl", "status", "-t", project.profile.target, "--key"]),
        schema=audit.store.schema,
        records_view=audit.view("retl_records"),
        sections=sections,
        problems=most_urgent_first(sections),
        warnings=warnings,
        with_rows=with_rows,
    ).encode(errors="backslashreplace")
