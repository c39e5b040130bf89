"""The calls to dbt Cloud's Administrative API, version 2."""

import json
import threading
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Self
from urllib.parse import urlencode

from pydantic import AwareDatetime, BaseModel, ValidationError, model_validator

from dbt_retl.delivery.pacing import RateLimiter
from dbt_retl.delivery.session import Session
from dbt_retl.destinations.api import Call, Reply, judge_status
from dbt_retl.destinations.changes import Fatal, Throttled, Unavailable
from dbt_retl.destinations.contract import Limits, Settings
from dbt_retl.errors import ConfigError, RetlError
from dbt_retl.project.automation import DbtCloud
from dbt_retl.project.config import Config

SUCCESS = 10
ENDINGS = {SUCCESS: "succeeded", 20: "failed", 30: "was cancelled"}
MOST_RUNS = 1000
_COOLDOWN = 300
_SAVING = timedelta(minutes=5)
_PULL_REQUESTS = (
    *("github_pull_request_id", "gitlab_merge_request_id"),
    *("azure_pull_request_id", "non_native_pull_request_id"),
)


class CloudError(RetlError):
    """dbt Cloud could not be asked, or a run of it cannot be delivered."""


class RunStep(BaseModel):
    index: int


class CloudRun(BaseModel):
    id: int
    job_definition_id: int
    status: int
    finished_at: AwareDatetime | None = None
    artifacts_saved: bool = True
    retrying_run_id: int | None = None
    trigger: dict[str, Any] = {}
    job: dict[str, Any] = {}
    run_steps: list[RunStep] = []

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @property
    def has_ended(self) -> bool:
        return self.status in ENDINGS

    @property
    def ended_at(self) -> datetime:
        return self.finished_at or datetime.min.replace(tzinfo=UTC)

    @property
    def still_saving(self) -> bool:
        """A run has its status a little before it has its artifacts."""
        return not self.artifacts_saved and datetime.now(UTC) - self.ended_at < _SAVING

    @property
    def why_ci(self) -> str | None:
        kinds = (self.job.get("job_type"), self.trigger.get("cause_category"))
        if "ci" in kinds:
            return "is a CI run"
        # A merge job names the pull request that it follows, but builds the real schemas.
        if "merge" not in kinds and any(map(self.trigger.get, _PULL_REQUESTS)):
            return "was started for a pull request"
        return "built into a schema of its own" if self.trigger.get("schema_override") else None


def _judge(reply: Reply) -> None:
    if reply.status == 429:
        # https://docs.getdbt.com/docs/dbt-apis/rate-limits: the cooldown lasts five minutes.
        raise Throttled(reply.summary(), retry_after=reply.retry_after() or _COOLDOWN)
    judge_status(reply)


class CloudClient:
    def __init__(self, config: Config, stop: threading.Event | None = None) -> None:
        section = config.section("dbt_cloud", DbtCloud)
        if not (section and section.base_url and section.account_id and section.token):
            raise ConfigError(
                f"{config.path}: a call to dbt Cloud needs base_url, account_id and token. Add them under dbt_cloud."
            )
        self.config = config
        self.account_id = section.account_id
        self.jobs = [job.id for job in section.jobs]
        self.session = Session(RateLimiter(Settings(retry_for=section.retry_for), Limits(rows=1, timeout=240)), stop)
        self._base = f"{section.base_url.strip().rstrip('/').removesuffix('/api/v2')}/api/v2/accounts/{self.account_id}"
        self._headers = {"authorization": f"Token {section.token.get_secret_value().strip()}"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.session.close()

    def run(self, id: int) -> CloudRun:
        reply = self._get(f"runs/{id}/", {"include_related": '["trigger","job","run_steps"]'})
        return _as_run(_envelope(reply, f"the run {id}")["data"])

    def successes(self, job: int) -> Iterator[CloudRun]:
        """The job's successful deployment runs, the last to finish first, among its newest `MOST_RUNS`."""
        query = {"job_definition_id": job, "status": SUCCESS, "order_by": "-finished_at"}
        # Nearly always the first few are enough.
        offset, limit, seen = 0, 10, set()
        while offset < MOST_RUNS:
            reply = self._get(
                "runs/", {**query, "include_related": '["trigger","job"]', "offset": offset, "limit": limit}
            )
            page = [_as_run(item) for item in _envelope(reply, f"the runs of the job {job}")["data"]]
            for run in page:
                if run.job.get("job_type") == "ci":
                    raise CloudError(f"The dbt Cloud job {job} is a CI job. Take it out of {self.config.path}.")
                # A run that ends meanwhile shifts the pages.
                if run.id not in seen and (run.job_definition_id, run.status) == (job, SUCCESS) and not run.why_ci:
                    seen.add(run.id)
                    yield run
            if len(page) < limit:
                return
            offset, limit = offset + limit, min(100, MOST_RUNS - offset - limit)

    def artifact(self, run: int, step: int, name: str) -> dict[str, Any] | None:
        reply = self._get(f"runs/{run}/artifacts/{name}", {"step": step})
        if reply.status == 404:
            return None
        try:
            content = json.loads(reply.body) if reply.ok else None
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise CloudError(f"dbt Cloud gave no whole {name} of the run {run} (HTTP {reply.status}). Try again.")
        return content

    def start(self, job: int, cause: str) -> int:
        """Returns the new run's ID. A request that may have arrived is not repeated: it would start a second run."""
        headers = {**self._headers, "content-type": "application/json"}
        body = json.dumps({"cause": cause[:255]}).encode()
        reply = self._request(Call("POST", f"{self._base}/jobs/{job}/run/", headers, body, judge=_judge))
        return _as_run(_envelope(reply, f"the job {job}")["data"]).id

    def _get(self, path: str, query: Mapping[str, object]) -> Reply:
        url = f"{self._base}/{path}?{urlencode(query)}"
        headers = {**self._headers, "accept": "*/*"}
        # A large project's manifest is far over the limit for a destination's reply.
        return self._request(Call("GET", url, headers, reads=True, judge=_judge, max_reply_bytes=1_000_000_000))

    def _request(self, call: Call) -> Reply:
        try:
            return self.session.request(call)
        except Unavailable as error:
            raise CloudError(f"dbt Cloud: {error}. The job may have started, so look at its runs.") from None
        except Fatal as error:
            raise CloudError(f"dbt Cloud: {error}") from None


def _envelope(reply: Reply, what: str) -> dict[str, Any]:
    body = reply.json()
    if not (reply.ok and isinstance(body, dict) and isinstance(body.get("data"), dict | list)):
        raise CloudError(
            f"dbt Cloud did not accept the request for {what}: {reply.summary()[:300]}. "
            "Check the ID, and base_url and account_id in retl.yml."
        )
    return body


def _as_run(data: Any) -> CloudRun:
    try:
        return CloudRun.model_validate(data)
    except ValidationError:
        raise CloudError("The reply from dbt Cloud does not describe a run. Check base_url in retl.yml.") from None
