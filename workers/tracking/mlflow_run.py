"""Writes one job's run in MLflow. Every write is safe to repeat."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from rollq.pipeline.data.columns import text_of
from rollq.pipeline.metrics.statistics import details_of, values_of
from rollq.schemas.job import Job
from rollq.schemas.job_file import dump_job
from rollq.schemas.metrics import HISTOGRAMS, ROLLOUT_TABLE_COLUMNS
from rollq.schemas.rollouts import score_column
from rollq.schemas.sections.section import Section
from rollq.workers.plan.state import JobState, Record, Span
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.tracking.histograms import draw_histogram
from rollq.workers.tracking.mlflow_setup import connect, local_folder
from rollq.workers.tracking.run_name import run_name
from rollq.workers.tracking.timeline import draw_timeline
from rollq.workers.tracking.usage import ByWorker

STATUS = {"running": "RUNNING", "succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
MAX_VALUE_LENGTH = 5000
MAX_TAG_LENGTH = 8000
# MLflow shows a file as a table only if it is listed in one tag.
LATEST_TABLES = EARLIER_TABLES = 60
LATEST_EVALUATION = "samples/eval.json"


class MlflowRun:
    def __init__(self, settings: Settings, state: JobState, job: Job) -> None:
        self._settings, self._client, self._job = settings, connect(settings), job
        self.experiment_id = state.tracking.experiment_id or self._find_experiment()
        self.run_id = state.tracking.run_id or self._start_run(state)

    def log_step(self, record: Record, rollouts: pa.Table) -> None:
        step, timestamp = record.step, self._log_metrics(record)
        for name, column in HISTOGRAMS.items():
            image = draw_histogram(values_of(rollouts, column), name.replace("_", " "))
            # The names that `log_image(key=…)` makes, less the random part that duplicates a retry.
            path = f"images/{name}+step+{step}+timestamp+{timestamp}+{record.fence}"
            for suffix in (".png", "+compressed.webp"):
                self._client.log_image(self.run_id, image, artifact_file=path + suffix)
        self._log_table(rollouts, _samples_path(step))
        paths = [
            *map(_samples_path, listed_steps(step)),
            *[LATEST_EVALUATION] * bool(self._job.eval),
        ]
        tables = [{"path": path, "type": "table"} for path in paths]
        self._set_tags(
            {"mlflow.loggedImages": "True", "mlflow.loggedArtifacts": json.dumps(tables)}
        )

    def log_evaluation(self, record: Record, rollouts: pa.Table) -> None:
        self._log_metrics(record)
        self._log_table(rollouts, LATEST_EVALUATION)

    def log_timeline(self, spans: Sequence[Span]) -> None:
        self._client.log_image(self.run_id, draw_timeline(spans), artifact_file="timeline.png")

    def log_card(self, card: str) -> None:
        self._client.log_text(self.run_id, card, "model-card.md")
        # Without the block for the hub, it is the run's description.
        self._set_tags({"mlflow.note.content": card.partition("\n---\n")[2].strip()})

    def log_model(self, job_store: JobStore, state: JobState) -> None:
        if self._job.mlflow.log_model or self._job.mlflow.register_as:
            from rollq.workers.tracking.mlflow_model import log_model

            log_model(self._client, self.run_id, job_store, state)

    def log_warnings(self, warnings: dict[str, str]) -> None:
        self._set_tags({f"rollq.warning.{kind}": text for kind, text in warnings.items()})

    def log_state(self, state: JobState) -> None:
        # Params cannot change, so a job that was extended has its new length only in these.
        self._client.log_text(self.run_id, dump_job(self._job), "job.yaml")
        tags = {"rollq.state": state.state, "rollq.steps": str(state.steps)}
        tags |= {"rollq.stopped": state.stopped} if state.stopped else {}
        tags |= {"rollq.parent": state.parent} if state.parent else {}
        self._set_tags(tags | ({"rollq.error": state.error} if state.error else {}))
        if not state.error and "rollq.error" in self._client.get_run(self.run_id).data.tags:
            self._client.delete_tag(self.run_id, "rollq.error")
        if state.has_ended:
            self._client.set_terminated(self.run_id, STATUS[state.state])
        else:
            self._client.update_run(self.run_id, STATUS.get(state.state, "SCHEDULED"))

    def _log_metrics(self, record: Record) -> int:
        from mlflow.entities import Metric

        # MLflow drops a repeated point only if its timestamp is the same too.
        step, timestamp = record.step, int(record.ended_at * 1000)
        points = [Metric(k, v, timestamp, step) for k, v in record.metrics.items() if v is not None]
        self._client.log_batch(self.run_id, metrics=points, synchronous=True)
        return timestamp

    def _log_table(self, rollouts: pa.Table, path: str) -> None:
        columns = [*ROLLOUT_TABLE_COLUMNS, *map(score_column, self._job.reward_names)]
        table = rollouts.select(columns).to_pydict()
        for name in self._job.reward_names:
            # As text: MLflow would take an object for a picture to load.
            for key, values in details_of(rollouts, name).items():
                table[f"{name}: {key}"] = ["" if v is None else text_of(v) for v in values]
        rows = list(zip(*table.values(), strict=True))
        self._client.log_dict(self.run_id, {"columns": list(table), "data": rows}, path)

    def _find_experiment(self) -> str:
        local = local_folder(self._settings) / "artifacts"
        # The name of a deleted experiment cannot be used again.
        wanted = self._job.mlflow.experiment or self._job.name
        for name in itertools.chain([wanted], (f"{wanted} {n}" for n in itertools.count(2))):
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None or experiment.lifecycle_stage == "active":
                break
        if experiment:
            return str(experiment.experiment_id)
        location = None if self._settings.tracking_uri else local.as_uri()
        return self._client.create_experiment(name, location)

    def _start_run(self, state: JobState) -> str:
        from mlflow.entities import Param

        tags = {
            name: str(value)[:MAX_VALUE_LENGTH] for name, value in self._job.mlflow.tags.items()
        }
        tags |= {"rollq.job_id": state.id, "mlflow.source.name": "rollq"}
        # A run is already there if the process that made it died before it could say so.
        found = self._client.search_runs(
            [self.experiment_id], f"tags.`rollq.job_id` = '{state.id}'"
        )
        run = (
            found[0]
            if found
            else self._client.create_run(
                self.experiment_id, run_name=run_name(self._job, state), tags=tags
            )
        )
        run_id = str(run.info.run_id)
        params = [Param(k, str(v)[:MAX_VALUE_LENGTH]) for k, v in _flatten(self._job)]
        new = [param for param in params if param.key not in run.data.params]
        self._client.log_batch(run_id, params=new, synchronous=True)
        return run_id

    def _set_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        self._client.log_batch(
            self.run_id,
            tags=[RunTag(key, text[:MAX_TAG_LENGTH]) for key, text in tags.items()],
            synchronous=True,
        )


def log_usage(settings: Settings, state: JobState, by_worker: ByWorker, now: float) -> None:
    from mlflow.entities import Metric

    assert state.tracking.run_id
    timestamp, seconds = int(now * 1000), int(now - state.submitted_at)
    points = [
        Metric(f"system/{re.sub(r'[^A-Za-z0-9-]', '_', worker)}/{name}", value, timestamp, seconds)
        for worker, readings in by_worker.items()
        for name, value in readings.items()
    ]
    connect(settings).log_batch(state.tracking.run_id, metrics=points, synchronous=True)


def listed_steps(step: int) -> list[int]:
    """The steps whose samples show as tables: the latest, and earlier ones evenly spread."""
    first_latest = max(1, step - LATEST_TABLES + 1)
    return [
        *range(1, first_latest, first_latest // EARLIER_TABLES + 1),
        *range(first_latest, step + 1),
    ]


def _samples_path(step: int) -> str:
    return f"samples/step-{step:06}.json"


def _flatten(node: Any, key: str = "") -> Iterator[tuple[str, object]]:
    """Only sections: the keys of the user's own dictionaries may be ones that MLflow refuses."""
    if isinstance(node, Section) or (
        isinstance(node, list) and any(isinstance(n, Section) for n in node)
    ):
        for part, child in node if isinstance(node, Section) else enumerate(node):
            yield from _flatten(child, f"{key}.{part}" if key else str(part))
    elif node not in (None, [], {}):
        yield key, node
