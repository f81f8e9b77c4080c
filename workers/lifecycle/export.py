"""Writes a job's results as ordinary files."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import dump_job
from rollq.schemas.limits import MAX_ROW_BYTES
from rollq.schemas.rollouts import FROM_ROW
from rollq.workers.lifecycle.model_folder import write_model
from rollq.workers.plan.records import Record, rows_by_step
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.rollout_file import PART_ROW_BYTES, write_parts
from rollq.workers.store.scratch import scratch_folder

logger = logging.getLogger(__name__)

PARTS = ("model", "adapter", "rollouts", "eval", "metrics.jsonl", "job.yaml", "report.html")


def check_target(folder: Path) -> None:
    """Refuses a folder that already has a part of an export, or that cannot be written."""
    for part in PARTS:
        if (folder / part).exists():
            raise InputError(f"{folder / part} already exists. Export to another folder.")
    nearest_existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryDirectory(dir=nearest_existing).cleanup()
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from None


def check_has_adapter(job: Job, state: JobState) -> None:
    if not job.lora:
        raise InputError(f"{state.id} trained all weights, and has no adapter. Export it whole.")


def export_job(
    job_store: JobStore,
    state: JobState,
    folder: Path,
    *,
    adapter_only: bool = False,
    step: int | Literal["best"] | None = None,
) -> int:
    """Writes the job's results as of a step into the folder, and returns that step.

    Nothing appears in the folder unless all does. A job that only evaluates has no model to write.
    """
    # Its libraries are slow to import, and every command imports this module.
    from rollq.workers.lifecycle.report.page import render_report

    last = chosen_step(state, step)
    check_target(folder)
    job = job_store.read_job(state)
    if adapter_only:
        check_has_adapter(job, state)
    with _staging_in(folder) as scratch:
        if state.steps:
            write_model(job_store, state, last, scratch, adapter_only=adapter_only)
        steps = range(state.first_step + 1, last + 1)
        records = [job_store.read_record(state, number) for number in steps]
        evaluations = job_store.read_evaluations(state, up_to=last)
        _export_rollouts(job_store, records, scratch / "rollouts")
        _export_rollouts(job_store, evaluations, scratch / "eval")
        _export_metrics([*records, *evaluations], scratch / "metrics.jsonl")
        (scratch / "job.yaml").write_text(dump_job(job), encoding="utf-8")
        report = render_report(job_store, state, last)
        (scratch / "report.html").write_text(report, encoding="utf-8")
        for part in list(scratch.iterdir()):
            part.rename(folder / part.name)
    if step == "best":
        _warn_unless_better_than_start(state, evaluations)
    return last


def _warn_unless_better_than_start(state: JobState, evaluations: Sequence[Record]) -> None:
    """Warns if a job's best step was evaluated no better than the model that it started from."""
    assert state.best
    best_step, best_mean = state.best
    means = {record.step: record.metrics.get(state.ranking_metric) for record in evaluations}
    start_mean = means.get(state.first_step)
    if start_mean is not None and not state.is_better(best_mean, start_mean):
        logger.warning(
            "No step did better than the start: %s was %.4g at step %d, and at best "
            "%.4g since, at step %d. The model that the job started from is at least as good.",
            *(state.ranking_metric, start_mean, state.first_step, best_mean, best_step),
        )


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder within the export's, so that each part only has to be renamed."""
    hidden = folder / ".rollq-export"
    try:
        with scratch_folder(hidden) as scratch:
            yield scratch
    finally:
        with contextlib.suppress(OSError):
            hidden.rmdir()


def _export_rollouts(job_store: JobStore, records: Sequence[Record], target: Path) -> None:
    """Writes a Parquet file for each record. With no records, there is no folder either."""
    for record in records:
        target.mkdir(exist_ok=True)
        with job_store.open_rollouts(record) as file:
            write_parts(
                target / f"step-{record.step:06}.parquet",
                file.parts(),
                # With room for all of a part's rows, so that each is written once.
                use_dictionary=list(FROM_ROW),
                dictionary_pagesize_limit=2 * (PART_ROW_BYTES + MAX_ROW_BYTES),
            )


def _export_metrics(records: Sequence[Record], target: Path) -> None:
    """Writes a line of JSON for each step, with the metrics of its training and its evaluation."""
    lines = [json.dumps(row) + "\n" for row in rows_by_step(records)]
    target.write_text("".join(lines), encoding="utf-8")


def chosen_step(state: JobState, step: int | Literal["best"] | None) -> int:
    """Returns the number of the step that the user asked for, if its version is kept."""
    if state.steps == 0 and state.evaluations and step is None:
        return 0
    if not state.kept_steps:
        raise InputError(f"{state.id} has finished no step, so there is nothing to export.")
    if step is None:
        chosen = state.published_step
    elif step != "best":
        chosen = step
    elif state.best_step is not None:
        chosen = state.best_step
    else:
        raise InputError(
            f"{state.id} has no evaluation of a trained step, so none is the best. Export the "
            "last, and give the next job data.eval or data.eval_split."
        )
    if chosen not in state.kept_steps:
        raise InputError(
            f"{state.id} has not kept version {chosen}. It has: "
            f"{', '.join(map(str, state.kept_steps))}. checkpoint.keep_every keeps more."
        )
    return chosen
