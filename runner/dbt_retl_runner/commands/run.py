from functools import partial
from typing import TYPE_CHECKING

import click

from dbt_retl.api import Project
from dbt_retl.api.run import cloud_build
from dbt_retl_runner.commands.foreground import run_in_foreground
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options, threads_option
from dbt_retl_runner.output.printing import say

if TYPE_CHECKING:
    from dbt_retl.dbt_cloud.client import CloudRun


@click.command("run", cls=Command)
@selection_options
@click.option("--dry-run", is_flag=True, help="Make every check, but send and record nothing.")
@click.option("--limit", type=click.IntRange(1), help="Send at most this many changes of each sync.")
@click.option("--approve", multiple=True, metavar="PLAN_ID", help="Send this held plan.")
@click.option(
    "--dbt-cloud-job", "job_id", type=click.IntRange(1), metavar="ID", help="Deliver its latest successful run."
)
@click.option("--dbt-cloud-run", "run_id", type=click.IntRange(1), metavar="ID", help="Wait for it, and deliver it.")
@click.option("--wait", type=click.FloatRange(0), default=360, metavar="MINUTES", help="The longest wait for that run.")
@threads_option
@output_option()
@project_options
def command(
    project: Project,
    selected: tuple[str, ...],
    excluded: tuple[str, ...],
    dry_run: bool,
    limit: int | None,
    approve: tuple[str, ...],
    job_id: int | None,
    run_id: int | None,
    wait: float,
    threads: int,
    output: str,
) -> None:
    """Send what is unconfirmed in each sync's newest plan, and record an outcome for every row."""
    files, build = project.files(), None
    if sum(map(bool, (job_id, run_id, files.manifest_path))) > 1:
        raise click.UsageError("Give only one of --dbt-cloud-job, --dbt-cloud-run and --manifest.")
    if job_id or run_id:
        keep = not (dry_run or files.has_checkout)
        build = cloud_build(files, run_id=run_id, job_id=job_id, minutes=wait, keep_manifest=keep, on_found=_announce)
    run = partial(
        project.run,
        selected,
        excluded,
        dry_run=dry_run,
        limit=limit,
        approve=approve,
        threads=threads,
        triggered_by=build.label if build else "manual",
        build=build,
    )
    raise SystemExit(run_in_foreground(run, output))


def _announce(run: "CloudRun") -> None:
    doing = "Reading" if run.has_ended else "Waiting for"
    say(f"{doing} the dbt Cloud run {run.id} of the job {run.job_definition_id}.", err=True)
