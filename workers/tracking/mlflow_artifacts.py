"""Makes each kind of artifact from the store, and uploads it to a job's run. Safe to repeat."""

import functools
import json
import tempfile
import threading
from pathlib import Path, PurePosixPath
from typing import assert_never

from rollq.schemas.job import Job
from rollq.schemas.job_file import dump_job
from rollq.workers.lifecycle.model_card import model_card
from rollq.workers.lifecycle.report.history import History
from rollq.workers.lifecycle.report.page import render_report
from rollq.workers.plan.outbox.points import TIMELINE_STEPS
from rollq.workers.plan.outbox.uploads import Upload
from rollq.workers.plan.records import Record
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.tracking.mlflow_run import MlflowRun
from rollq.workers.tracking.rollout_table import count_rollouts, read_shown, write_table
from rollq.workers.tracking.timeline import draw_timeline

# MLflow shows a file as a table only if it is listed in one tag, which has room for this many.
LATEST_TABLES = 60
EARLIER_TABLES = 60
EVALUATION_TABLE = "samples/eval.json"
REPORT = "report.html"
# For so many jobs a process remembers what it has read for their reports, in a few MB each.
KEPT_HISTORIES = 64

# matplotlib is not safe in several threads.
_DRAWING = threading.Lock()
# A model may need much of the machine's memory and disk, so there is one at a time.
_EXPORTING = threading.Lock()


def upload_artifact(run: MlflowRun, job_store: JobStore, state: JobState, upload: Upload) -> None:
    """Uploads one artifact: that of its step, or else as the job is now."""
    match upload.kind:
        case "report":
            _log_report(run, job_store, state)
        case "tables":
            record = job_store.read_record(state, upload.number)
            job = job_store.read_job(state)
            log_step_table(run, job_store, record, job)
            if job.episodes:
                _log_traces(run, job_store, record)
        case "evaluation":
            latest = state.evaluations[state.evaluated_step]
            _log_table(run, job_store, latest, job_store.read_job(state), EVALUATION_TABLE)
            if not state.steps:
                _list_as_tables(run, [EVALUATION_TABLE])
        case "job_file":
            # Params cannot change, so a job that was extended has its new length only here.
            run.client.log_text(run.run_id, dump_job(job_store.read_job(state)), "job.yaml")
        case "timeline":
            _log_timeline(run, job_store, state)
        case "card":
            _log_card(run, job_store, state)
        case "model":
            _log_model(run, job_store, state)
        case _:
            assert_never(upload.kind)


def log_step_table(run: MlflowRun, job_store: JobStore, record: Record, job: Job) -> None:
    """Logs the table of a step's rollouts, and lists it among those that show as tables."""
    _log_table(run, job_store, record, job, _table_path(record.step))
    paths = [_table_path(step) for step in listed_steps(record.step)]
    if job.eval:
        paths.append(EVALUATION_TABLE)
    _list_as_tables(run, paths)


def _list_as_tables(run: MlflowRun, paths: list[str]) -> None:
    tables = [{"path": path, "type": "table"} for path in paths]
    run.set_tags({"mlflow.loggedArtifacts": json.dumps(tables)})


def listed_steps(step: int) -> list[int]:
    """Chooses the steps whose rollouts show as tables: the latest, and a spread of earlier ones."""
    first_latest = max(1, step - LATEST_TABLES + 1)
    stride = first_latest // EARLIER_TABLES + 1
    earlier = range(1, first_latest, stride)
    latest = range(first_latest, step + 1)
    return [*earlier, *latest]


def _log_table(run: MlflowRun, job_store: JobStore, record: Record, job: Job, path: str) -> None:
    artifact = PurePosixPath(path)
    with tempfile.TemporaryDirectory(prefix="rollq-") as scratch:
        file = Path(scratch, artifact.name)
        rollouts = read_shown(job_store, record, job)
        write_table(rollouts, job, file, total=count_rollouts(job_store, record))
        run.client.log_artifact(run.run_id, str(file), str(artifact.parent))


def _log_timeline(run: MlflowRun, job_store: JobStore, state: JobState) -> None:
    """Logs the units of the latest steps, and of a job that has stopped also those after them."""
    last = state.tracking.step
    first = max(state.first_step, last - TIMELINE_STEPS) + 1
    records = [job_store.read_archived(step) for step in range(first, last + 1)]
    spans = [span for record in records for span in record.spans]
    if not state.is_active:
        spans += state.spans
    if spans:
        with _DRAWING:
            image = draw_timeline(spans)
        run.client.log_image(run.run_id, image, artifact_file="timeline.png")


def _log_report(run: MlflowRun, job_store: JobStore, state: JobState) -> None:
    history, lock = _history_of(run.run_id)
    # Two turns overlap if one of them has lost its lease.
    with lock:
        report = render_report(job_store, state, state.published_step, history)
    run.client.log_text(run.run_id, report, REPORT)


@functools.lru_cache(maxsize=KEPT_HISTORIES)
def _history_of(_run_id: str) -> tuple[History, threading.Lock]:
    """Keeps what a run's last report read, so that the next reads only the new records."""
    return History(), threading.Lock()


def _log_card(run: MlflowRun, job_store: JobStore, state: JobState) -> None:
    """Logs the run's description: a link to the report, and a stopped job's model card."""
    page = f"#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/{REPORT}"
    description = (
        f"**[Open the report]({page}?workflowType=machine_learning)** for histograms of lengths "
        f"and rewards, and the best and worst groups. It is the artifact `{REPORT}`."
    )
    if state.is_active or not state.kept_steps:
        run.set_tags({"mlflow.note.content": description})
        return
    card = model_card(job_store, state, state.published_step)
    without_hub_header = card.partition("\n---\n")[2].strip()
    run.set_tags({"mlflow.note.content": f"{description}\n\n{without_hub_header}"})
    run.client.log_text(run.run_id, card, "model-card.md")


def _log_traces(run: MlflowRun, job_store: JobStore, record: Record) -> None:
    # It imports MLflow, which must wait for `connect`: begun by two threads, that import breaks.
    from rollq.workers.tracking.traces import log_traces

    log_traces(run, job_store, record)


def _log_model(run: MlflowRun, job_store: JobStore, state: JobState) -> None:
    """Logs the final model, unless the job was extended meanwhile and so will have another."""
    if state.state != "succeeded":
        return
    from rollq.workers.tracking.mlflow_model import log_model

    with _EXPORTING:
        log_model(run.client, run.run_id, job_store, state)


def _table_path(step: int) -> str:
    return f"samples/step-{step:06}.json"
