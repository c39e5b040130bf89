from typing import TYPE_CHECKING

import click

from dbt_retl.api import Project
from dbt_retl.project.files import ProjectFiles
from dbt_retl_runner.commands.foreground import run_in_foreground
from dbt_retl_runner.commands.options import Command, output_option, project_options, selection_options, threads_option
from dbt_retl_runner.output.printing import say

if TYPE_CHECKING:
    from dbt_retl.dbt_cloud.builds import Build


@click.command("run", cls=Command)
@selection_options
@click.option("--dry-run", is_flag=True, help="Make every check, but send and record nothing.")
@click.option("--limit", type=click.IntRange(1), help="Send at most this many changes of each sync.")
@click.option("--approve", multiple=True, metavar="PLAN_ID", help="Send this held plan.")
@click.option("--dbt-cloud-job", "job", type=click.IntRange(1), metavar="ID", help="Deliver its latest successful run.")
@click.option("--dbt-cloud-run", "run", type=click.IntRange(1), metavar="ID", help="Wait for it, and deliver it.")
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
    job: int | None,
    run: int | None,
    wait: float,
    threads: int,
    output: str,
) -> None:
    """Send what is unconfirmed in each sync's newest plan, and record an outcome for every row."""
    if sum(map(bool, (job, run, project.files().manifest_path))) > 1:
        raise click.UsageError("Give only one of --dbt-cloud-job, --dbt-cloud-run and --manifest.")
    build = _from_cloud(project.files(), job, run, wait, dry_run) if job or run else None
    asked = {"select": selected, "exclude": excluded, "dry_run": dry_run, "limit": limit, "approve": approve}
    cause = build.label if build else "manual"
    raise SystemExit(run_in_foreground(project, output, threads=threads, triggered_by=cause, build=build, **asked))


def _from_cloud(project: ProjectFiles, job: int | None, run: int | None, wait: float, dry_run: bool) -> "Build":
    from dbt_retl.dbt_cloud import builds
    from dbt_retl.dbt_cloud.client import ENDINGS, CloudClient

    project.profile  # noqa: B018 - a missing profile shows before the wait, not after it
    with CloudClient(project.config) as cloud:
        found = cloud.run(run) if run else builds.latest_run(cloud, job or 0)
        doing = "Reading" if found.status in ENDINGS else "Waiting for"
        say(f"{doing} the dbt Cloud run {found.id} of the job {found.job_definition_id}.", err=True)
        build, manifest = builds.download(cloud, builds.await_success(cloud, found, wait))
    if not (dry_run or project.has_checkout):
        builds.keep(manifest, project.manifest_file)
    return build
