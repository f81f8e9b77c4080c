"""Writes a job's results as ordinary files."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from rollq.schemas.errors import InputError
from rollq.schemas.job_file import dump_job
from rollq.schemas.metrics import Metrics
from rollq.workers.job_store import JobStore
from rollq.workers.state import JobState, Record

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


def export_job(files: JobStore, state: JobState, folder: Path, adapter_only: bool = False) -> None:
    """Exports up to the last finished step. Nothing appears in the folder unless all of it does."""
    if state.step == state.first_step:
        raise InputError(f"{state.id} has finished no step, so there is nothing to export.")
    check_target(folder)
    job = files.read_job(state)
    if adapter_only and not job.lora:
        raise InputError(f"{state.id} trained all weights, and has no adapter. Export it whole.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".rollq-") as name:
        scratch = Path(name)
        _export_weights(files, state, scratch, adapter_only)
        steps = range(state.first_step + 1, state.step + 1)
        records = [files.read_record(state, step) for step in steps]
        evaluations = files.read_evaluations(state)
        _export_rollouts(files, records, scratch / "rollouts")
        _export_rollouts(files, evaluations, scratch / "eval")
        by_step: dict[int, Metrics] = {}
        for record in [*records, *evaluations]:
            by_step.setdefault(record.step, {}).update(record.metrics)
        lines = [json.dumps({"step": step, **by_step[step]}) + "\n" for step in sorted(by_step)]
        (scratch / "metrics.jsonl").write_text("".join(lines), encoding="utf-8")
        (scratch / "job.yaml").write_text(dump_job(job), encoding="utf-8")
        for part in list(scratch.iterdir()):
            part.rename(folder / part.name)


def _export_rollouts(files: JobStore, records: Sequence[Record], target: Path) -> None:
    for record in records:
        target.mkdir(exist_ok=True)
        pq.write_table(files.read_rollouts(record), target / f"step-{record.step:06}.parquet")


def _export_weights(files: JobStore, state: JobState, folder: Path, adapter_only: bool) -> None:
    job, record = files.read_job(state), state.records[state.step]
    targets = [folder / ("adapter" if job.lora else "model")]
    with files.open(record.version) as version:
        shutil.copytree(version, targets[0], copy_function=shutil.copyfile)
    with files.inputs(state, weights=bool(job.lora)) as inputs:
        if job.lora and not adapter_only:
            from rollq.pipeline.models.lora import save_merged

            targets.append(folder / "model")
            save_merged(inputs, *targets)
        for target in targets:
            # The tokenizer and generation settings are the starting model's, byte for byte.
            shutil.copytree(
                inputs.model_folder,
                target,
                ignore=shutil.ignore_patterns("config.json", "*.safetensors", "*.index.json"),
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )
            if job.data.chat_template:
                # transformers prefers this file to a template in the tokenizer's configuration.
                (target / "chat_template.jinja").write_bytes(job.data.chat_template.encode())
