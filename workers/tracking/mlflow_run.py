"""Writes one job's run in MLflow. Every write is safe to repeat."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from rollq.pipeline.metrics.statistics import values_of
from rollq.schemas.job import Job
from rollq.schemas.job_file import dump_job
from rollq.schemas.metrics import HISTOGRAMS
from rollq.schemas.sections.section import Section
from rollq.workers.plan.records import Record
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Span
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.tracking.histograms import draw_histogram
from rollq.workers.tracking.mlflow_setup import connect, local_folder
from rollq.workers.tracking.rollout_table import read_shown, write_table
from rollq.workers.tracking.run_name import run_name
from rollq.workers.tracking.timeline import draw_timeline
from rollq.workers.tracking.usage import ByWorker

# MLflow's status for a job's state. A job that is queued or paused is SCHEDULED.
STATUS = {"running": "RUNNING", "succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
MAX_VALUE_LENGTH = 5000
MAX_TAG_LENGTH = 8000
# MLflow shows a file as a table only if it is listed in one tag, which has room for this many.
LATEST_TABLES = 60
EARLIER_TABLES = 60
EVALUATION_TABLE = "samples/eval.json"


class MlflowRun:
    """A job's run in MLflow, which is found or else started when this is made."""

    def __init__(self, settings: Settings, state: JobState, job: Job) -> None:
        self._settings = settings
        self._client = connect(settings)
        self._job = job
        self.experiment_id = state.tracking.experiment_id or self._find_or_create_experiment()
        self.run_id = state.tracking.run_id or self._find_or_start_run(state)

    def log_step(self, record: Record, job_store: JobStore) -> None:
        """Logs a step's metrics, its histograms and the table of its rollouts."""
        rollouts = read_shown(job_store, record, self._job)
        self._log_metrics(record)
        self._log_histograms(record, rollouts)
        self._log_table(rollouts, _table_path(record.step))
        paths = [_table_path(step) for step in listed_steps(record.step)]
        if self._job.eval:
            paths.append(EVALUATION_TABLE)
        tables = [{"path": path, "type": "table"} for path in paths]
        self._set_tags(
            {"mlflow.loggedImages": "True", "mlflow.loggedArtifacts": json.dumps(tables)}
        )

    def log_evaluation(self, record: Record, job_store: JobStore) -> None:
        """Logs an evaluation's metrics, and its rollouts in place of the previous one's."""
        self._log_metrics(record)
        self._log_table(read_shown(job_store, record, self._job), EVALUATION_TABLE)

    def log_timeline(self, spans: Sequence[Span]) -> None:
        self._client.log_image(self.run_id, draw_timeline(spans), artifact_file="timeline.png")

    def log_card(self, card: str) -> None:
        """Logs the model card as a file, and without the hub's block as the run's description."""
        self._client.log_text(self.run_id, card, "model-card.md")
        description = card.partition("\n---\n")[2].strip()
        self._set_tags({"mlflow.note.content": description})

    def log_model(self, job_store: JobStore, state: JobState) -> None:
        """Logs the final model, if the job asks for that."""
        if self._job.mlflow.log_model or self._job.mlflow.register_as:
            from rollq.workers.tracking.mlflow_model import log_model

            log_model(self._client, self.run_id, job_store, state)

    def log_warnings(self, warnings: dict[str, str]) -> None:
        self._set_tags({f"rollq.warning.{kind}": text for kind, text in warnings.items()})

    def log_state(self, state: JobState) -> None:
        """Brings the run's job file, tags and status up to date with the job's state."""
        # Params cannot change, so a job that was extended has its new length only in these.
        self._client.log_text(self.run_id, dump_job(self._job), "job.yaml")
        tags = {"rollq.state": state.state, "rollq.steps": str(state.steps)}
        if state.stopped:
            tags["rollq.stopped"] = state.stopped
        if state.parent:
            tags["rollq.parent"] = state.parent
        if state.error:
            tags["rollq.error"] = state.error
        self._set_tags(tags)
        if not state.error and "rollq.error" in self._client.get_run(self.run_id).data.tags:
            self._client.delete_tag(self.run_id, "rollq.error")
        if state.has_ended:
            self._client.set_terminated(self.run_id, STATUS[state.state])
        else:
            self._client.update_run(self.run_id, STATUS.get(state.state, "SCHEDULED"))

    def _log_metrics(self, record: Record) -> None:
        from mlflow.entities import Metric

        timestamp = _timestamp(record)
        points = [
            Metric(name, value, timestamp, record.step)
            for name, value in record.metrics.items()
            if value is not None
        ]
        self._client.log_batch(self.run_id, metrics=points, synchronous=True)

    def _log_histograms(self, record: Record, rollouts: pa.Table) -> None:
        timestamp = _timestamp(record)
        for name in HISTOGRAMS:
            image = draw_histogram(values_of(rollouts, name), name.replace("_", " "))
            # The names that `log_image(key=…)` makes, less the random part that duplicates a retry.
            path = f"images/{name}+step+{record.step}+timestamp+{timestamp}+{record.fence}"
            for suffix in (".png", "+compressed.webp"):
                self._client.log_image(self.run_id, image, artifact_file=path + suffix)

    def _log_table(self, rollouts: pa.Table, path: str) -> None:
        artifact = PurePosixPath(path)
        with tempfile.TemporaryDirectory(prefix="rollq-") as scratch:
            file = Path(scratch, artifact.name)
            write_table(rollouts, self._job, file)
            self._client.log_artifact(self.run_id, str(file), str(artifact.parent))

    def _find_or_create_experiment(self) -> str:
        """Returns the id of the job's experiment."""
        wanted = self._job.mlflow.experiment or self._job.name
        # The name of a deleted experiment cannot be used again, so the next one gets a number.
        numbered = (f"{wanted} {number}" for number in itertools.count(2))
        for name in itertools.chain([wanted], numbered):
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None:
                break
            if experiment.lifecycle_stage == "active":
                return str(experiment.experiment_id)
        local_artifacts = local_folder(self._settings) / "artifacts"
        location = None if self._settings.tracking_uri else local_artifacts.as_uri()
        return self._client.create_experiment(name, location)

    def _find_or_start_run(self, state: JobState) -> str:
        """Returns the id of the job's run, which then has the job's settings as its params."""
        from mlflow.entities import Param

        # A run is already there if the process that made it died before it could say so.
        found = self._client.search_runs(
            [self.experiment_id], f"tags.`rollq.job_id` = '{state.id}'"
        )
        if found:
            run = found[0]
        else:
            own_tags = {name: _as_value(value) for name, value in self._job.mlflow.tags.items()}
            tags = {**own_tags, "rollq.job_id": state.id, "mlflow.source.name": "rollq"}
            name = run_name(self._job, state)
            run = self._client.create_run(self.experiment_id, run_name=name, tags=tags)
        run_id = str(run.info.run_id)
        missing = [
            Param(key, _as_value(value))
            for key, value in _flatten(self._job)
            if key not in run.data.params
        ]
        self._client.log_batch(run_id, params=missing, synchronous=True)
        return run_id

    def _set_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        self._client.log_batch(
            self.run_id,
            tags=[RunTag(key, text[:MAX_TAG_LENGTH]) for key, text in tags.items()],
            synchronous=True,
        )


def log_usage(settings: Settings, state: JobState, by_worker: ByWorker, now: float) -> None:
    """Logs the workers' readings as system metrics, whose step is the seconds since submit."""
    from mlflow.entities import Metric

    assert state.tracking.run_id
    timestamp = int(now * 1000)
    seconds = int(now - state.submitted_at)
    points = []
    for worker, readings in by_worker.items():
        safe_worker = re.sub(r"[^A-Za-z0-9-]", "_", worker)
        for name, value in readings.items():
            points.append(Metric(f"system/{safe_worker}/{name}", value, timestamp, seconds))
    connect(settings).log_batch(state.tracking.run_id, metrics=points, synchronous=True)


def listed_steps(step: int) -> list[int]:
    """Chooses the steps whose rollouts show as tables: the latest, and a spread of earlier ones."""
    first_latest = max(1, step - LATEST_TABLES + 1)
    stride = first_latest // EARLIER_TABLES + 1
    earlier = range(1, first_latest, stride)
    latest = range(first_latest, step + 1)
    return [*earlier, *latest]


def _table_path(step: int) -> str:
    return f"samples/step-{step:06}.json"


def _timestamp(record: Record) -> int:
    """Returns the millisecond at which a record's points are logged.

    It is not the present, as MLflow drops a repeated point only if its timestamp is the same too.
    """
    return int(record.ended_at * 1000)


def _as_value(value: object) -> str:
    """Turns a setting into text that is short enough for a param or a tag."""
    return str(value)[:MAX_VALUE_LENGTH]


def _flatten(node: Any, key: str = "") -> Iterator[tuple[str, object]]:
    """Yields each setting of a job that has a value, under its dotted key.

    It goes only into sections: MLflow may refuse the keys of the user's own dictionaries.
    """
    if isinstance(node, Section):
        for name, child in node:
            yield from _flatten(child, f"{key}.{name}" if key else name)
    elif isinstance(node, list) and any(isinstance(child, Section) for child in node):
        for index, child in enumerate(node):
            yield from _flatten(child, f"{key}.{index}")
    elif node not in (None, [], {}):
        yield key, node
