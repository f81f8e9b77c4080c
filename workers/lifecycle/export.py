"""Writes a job's results as ordinary files."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pyarrow.parquet as pq

from rollq.schemas.errors import InputError
from rollq.schemas.job_file import dump_job
from rollq.schemas.metrics import Metrics
from rollq.workers.lifecycle.model_folder import write_model
from rollq.workers.plan.state import JobState, Record
from rollq.workers.store.job_store import JobStore

PARTS = ("model", "adapter", "rollouts", "eval", "metrics.jsonl", "job.yaml")


def check_target(folder: Path) -> None:
    for part in PARTS:
        if (folder / part).exists():
            raise InputError(f"{folder / part} already exists. Export to another folder.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from None


def export_job(
    job_store: JobStore,
    state: JobState,
    folder: Path,
    adapter_only: bool = False,
    step: int | Literal["best"] | None = None,
) -> int:
    """Exports up to that step, and returns it. Nothing appears in the folder unless all does."""
    last = _chosen_step(state, step)
    check_target(folder)
    job = job_store.read_job(state)
    if adapter_only and not job.lora:
        raise InputError(f"{state.id} trained all weights, and has no adapter. Export it whole.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".rollq-") as name:
        scratch = Path(name)
        write_model(job_store, state, last, scratch, adapter_only)
        steps = range(state.first_step + 1, last + 1)
        records = [job_store.read_record(state, number) for number in steps]
        evaluations = [entry for entry in job_store.read_evaluations(state) if entry.step <= last]
        _export_rollouts(job_store, records, scratch / "rollouts")
        _export_rollouts(job_store, evaluations, scratch / "eval")
        by_step: dict[int, Metrics] = {}
        for record in [*records, *evaluations]:
            by_step.setdefault(record.step, {}).update(record.metrics)
        lines = [json.dumps({"step": n, **by_step[n]}) + "\n" for n in sorted(by_step)]
        (scratch / "metrics.jsonl").write_text("".join(lines), encoding="utf-8")
        (scratch / "job.yaml").write_text(dump_job(job), encoding="utf-8")
        for part in list(scratch.iterdir()):
            part.rename(folder / part.name)
    return last


def _export_rollouts(job_store: JobStore, records: Sequence[Record], target: Path) -> None:
    for record in records:
        target.mkdir(exist_ok=True)
        pq.write_table(job_store.read_rollouts(record), target / f"step-{record.step:06}.parquet")


def _chosen_step(state: JobState, step: int | Literal["best"] | None) -> int:
    if not state.kept_steps:
        raise InputError(f"{state.id} has finished no step, so there is nothing to export.")
    if step == "best" and state.best_step is None:
        raise InputError(
            f"{state.id} has no evaluation of a trained step, so none is the best. Export the "
            "last, and give the next job data.eval or data.eval_split."
        )
    chosen = state.best_step if step == "best" else state.published_step if step is None else step
    if chosen is None or chosen not in state.kept_steps:
        raise InputError(
            f"{state.id} has not kept version {chosen}. It has: "
            f"{', '.join(map(str, state.kept_steps))}. checkpoint.keep_every keeps more."
        )
    return chosen
