"""Writes the metrics, tags and status of one job's run in MLflow. Every write is safe to repeat."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job
from rollq.schemas.sections.section import Section
from rollq.workers.plan.records import Record
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.tracking.experiments import find_or_create_experiment
from rollq.workers.tracking.mlflow_setup import connect, server_name
from rollq.workers.tracking.run_name import run_name
from rollq.workers.tracking.usage import ByWorker

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# MLflow's status for a job's state. A job that is queued or paused is SCHEDULED.
STATUS = {"running": "RUNNING", "succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
MAX_VALUE_LENGTH = 5000
MAX_TAG_LENGTH = 8000
WARNING_TAGS = "rollq.warning."
# The metrics by which the runs of a sweep are sorted.
BEST_EVALUATION = "sweep/best_evaluation"
RECENT_REWARD = "sweep/recent_reward"
# For the runs of a sweep, in turn. MLflow picks by chance, and often the same for two of four.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#6a3d9a", "#777777")


class MlflowRun:
    """A job's run in MLflow, with what it had when it was found, which is not sent again."""

    def __init__(self, client: "MlflowClient", run: "Run") -> None:
        self.client = client
        self.run_id = str(run.info.run_id)
        self.experiment_id = str(run.info.experiment_id)
        self._status = run.info.status
        self._tags: dict[str, str] = dict(run.data.tags)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    @classmethod
    def find(cls, settings: Settings, state: JobState) -> Self | None:
        """Returns the run that the job's state names, or None if it has none or that is deleted."""
        client = connect(settings)
        from mlflow.exceptions import MlflowException

        tracking = state.tracking
        if tracking.run_id is None:
            return None
        try:
            run = client.get_run(tracking.run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            # One worker with a wrong address must not take the job away from the right one.
            if tracking.server not in (None, server_name(settings)):
                raise RollqError(
                    f"its run is in {tracking.server}, and not in {server_name(settings)}."
                ) from None
            return None
        return cls(client, run) if run.info.lifecycle_stage == "active" else None

    @classmethod
    def find_or_start(cls, settings: Settings, state: JobState, job: Job) -> Self:
        """Returns the job's run, or else a new one that has the job's settings as its params."""
        known = cls.find(settings, state)
        if known:
            return known
        from mlflow.entities import Param

        client = connect(settings)
        experiment_id = find_or_create_experiment(settings, job.mlflow.experiment or job.name)
        # A run is already there if the ledger never heard of it, or has lost that write.
        found = client.search_runs([experiment_id], f"tags.`rollq.job_id` = '{state.id}'")
        if found:
            run = found[0]
        else:
            tags = _first_tags(job, state)
            if state.sweep:
                earlier = client.search_runs([experiment_id], sweep_search(state.sweep))
                tags.setdefault("mlflow.runColor", COLOURS[len(earlier) % len(COLOURS)])
            run = client.create_run(experiment_id, run_name=run_name(job, state), tags=tags)
        missing = [
            Param(key, _as_value(value))
            for key, value in _flatten(job)
            if key not in run.data.params
        ]
        client.log_batch(run.info.run_id, params=missing, synchronous=True)
        return cls(client, run)

    def log_metrics(self, record: Record) -> None:
        """Logs the metrics of a step or an evaluation, except those that the run has up to there.

        If the ledger went back, the step may have been done again, at another time. MLflow would
        then take its points for new ones.
        """
        from mlflow.entities import Metric

        timestamp = timestamp_of(record)
        points = [
            Metric(name, value, timestamp, record.step)
            for name, value in record.metrics.items()
            if value is not None and record.step > self._last_steps.get(name, -1)
        ]
        self.client.log_batch(self.run_id, metrics=points, synchronous=True)

    def log_standing(self, state: JobState) -> None:
        """Logs what `rollq compare` ranks the job by, as MLflow can sort only by latest values."""
        from mlflow.entities import Metric

        standing = {}
        if state.best_evaluation:
            standing[BEST_EVALUATION] = state.best_evaluation
        if state.recent_reward is not None:
            standing[RECENT_REWARD] = state.published_step, state.recent_reward
        points = [
            Metric(name, value, int(state.progressed_at * 1000), step)
            for name, (step, value) in standing.items()
            if step > self._last_steps.get(name, -1)
        ]
        self.client.log_batch(self.run_id, metrics=points, synchronous=True)

    def log_warnings(self, warnings: dict[str, str]) -> None:
        """Gives the run a tag for each warning, and takes away those that were withdrawn."""
        tags = {WARNING_TAGS + kind: text for kind, text in warnings.items()}
        self.set_tags(tags)
        for key in self._tags.keys() - tags.keys():
            if key.startswith(WARNING_TAGS):
                self.client.delete_tag(self.run_id, key)

    def log_state(self, state: JobState) -> None:
        """Brings the run's tags up to date with the job's state."""
        tags = {"rollq.state": state.state, "rollq.steps": str(state.steps)}
        if state.stopped:
            tags["rollq.stopped"] = state.stopped
        if state.parent:
            tags["rollq.parent"] = state.parent
        if state.error:
            tags["rollq.error"] = state.error
        self.set_tags(tags)
        if not state.error and "rollq.error" in self._tags:
            self.client.delete_tag(self.run_id, "rollq.error")

    def log_parent_run(self, run_id: str) -> None:
        """Links the run to that of the job whose model it starts from."""
        self.set_tags({"mlflow.parentRunId": run_id})

    def log_status(self, state: JobState) -> None:
        """Gives the run the status that goes with the job's state."""
        status = STATUS.get(state.state, "SCHEDULED")
        if status == self._status:
            return
        if state.has_ended:
            self.client.set_terminated(self.run_id, status)
        else:
            self.client.update_run(self.run_id, status)

    def set_tags(self, tags: dict[str, str]) -> None:
        """Sets those of the tags that the run does not have already."""
        from mlflow.entities import RunTag

        shortened = {key: text[:MAX_TAG_LENGTH] for key, text in tags.items()}
        new = [RunTag(key, text) for key, text in shortened.items() if self._tags.get(key) != text]
        self.client.log_batch(self.run_id, tags=new, synchronous=True)
        self._tags |= shortened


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


def timestamp_of(record: Record) -> int:
    """Returns the millisecond at which a record's points are logged.

    It is not the present, as MLflow drops a repeated point only if its timestamp is the same too.
    """
    return int(record.ended_at * 1000)


def sweep_search(sweep: str) -> str:
    """Writes the search that finds the runs of a sweep."""
    return f"tags.`rollq.sweep` = '{sweep}'"


def _first_tags(job: Job, state: JobState) -> dict[str, str]:
    """Returns the tags that a run is created with, which say whose it is."""
    tags = {name: _as_value(value) for name, value in job.mlflow.tags.items()}
    tags |= {"rollq.job_id": state.id, "mlflow.source.name": "rollq"}
    if state.submitted_by:
        tags.setdefault("mlflow.user", state.submitted_by)
    if state.sweep:
        tags["rollq.sweep"] = state.sweep
    return tags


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
