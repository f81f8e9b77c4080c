"""Makes each kind of artifact from the store, and uploads it to a job's run. Safe to repeat."""

import json
import tempfile
import threading
from pathlib import Path, PurePosixPath
from typing import assert_never

from rollq.pipeline.metrics.statistics import values_of
from rollq.schemas.job import Job
from rollq.schemas.job_file import dump_job
from rollq.schemas.metrics import HISTOGRAMS
from rollq.workers.lifecycle.model_card import model_card
from rollq.workers.plan.outbox.points import TIMELINE_STEPS
from rollq.workers.plan.outbox.uploads import Upload
from rollq.workers.plan.records import Record
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.tracking.histograms import draw_histogram
from rollq.workers.tracking.mlflow_run import MlflowRun, timestamp_of
from rollq.workers.tracking.rollout_table import count_rollouts, read_shown, write_table
from rollq.workers.tracking.timeline import draw_timeline

# MLflow shows a file as a table only if it is listed in one tag, which has room for this many.
LATEST_TABLES = 60
EARLIER_TABLES = 60
EVALUATION_TABLE = "samples/eval.json"

# matplotlib is not safe in several threads.
_DRAWING = threading.Lock()
# A model may need much of the machine's memory and disk, so there is one at a time.
_EXPORTING = threading.Lock()


def upload_artifact(run: MlflowRun, job_store: JobStore, state: JobState, upload: Upload) -> None:
    """Uploads one artifact: that of its step, or else as the job is now."""
    match upload.kind:
        case "histograms":
            log_histograms(run, job_store, job_store.read_record(state, upload.number))
        case "tables":
            record = job_store.read_record(state, upload.number)
            job = job_store.read_job(state)
            log_step_table(run, job_store, record, job)
            if job.episodes:
                _log_traces(run, job_store, record)
        case "evaluation":
            latest = state.evaluations[state.evaluated_step]
            _log_table(run, job_store, latest, job_store.read_job(state), EVALUATION_TABLE)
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


def log_histograms(run: MlflowRun, job_store: JobStore, record: Record) -> None:
    """Logs the histograms of all of a step's rollouts."""
    with job_store.open_rollouts(record, in_part=True) as file:
        rollouts = file.read(HISTOGRAMS)
    timestamp = timestamp_of(record)
    for name in HISTOGRAMS:
        if name == "reward" and "reward/mean" not in record.metrics:
            continue  # The job has no rewards.
        with _DRAWING:
            image = draw_histogram(values_of(rollouts, name), name.replace("_", " "))
        # The names that `log_image(key=…)` makes, less the random part that duplicates a retry.
        path = f"images/{name}+step+{record.step}+timestamp+{timestamp}+{record.fence}"
        for suffix in (".png", "+compressed.webp"):
            run.client.log_image(run.run_id, image, artifact_file=path + suffix)
    run.set_tags({"mlflow.loggedImages": "True"})


def log_step_table(run: MlflowRun, job_store: JobStore, record: Record, job: Job) -> None:
    """Logs the table of a step's rollouts, and lists it among those that show as tables."""
    _log_table(run, job_store, record, job, _table_path(record.step))
    paths = [_table_path(step) for step in listed_steps(record.step)]
    if job.eval:
        paths.append(EVALUATION_TABLE)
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


def _log_card(run: MlflowRun, job_store: JobStore, state: JobState) -> None:
    """Logs the model card as the run's description, without the hub's block, and as a file."""
    if not state.kept_steps:
        return
    card = model_card(job_store, state, state.published_step)
    run.set_tags({"mlflow.note.content": card.partition("\n---\n")[2].strip()})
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
