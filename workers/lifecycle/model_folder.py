"""Writes a version as a model that stands alone: weights, tokenizer, chat template and card."""

import shutil
import tempfile
from pathlib import Path

from rollq.workers.lifecycle.model_card import model_card
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.version_store import VersionStore


def write_model(
    job_store: JobStore, state: JobState, step: int, folder: Path, adapter_only: bool = False
) -> None:
    """Into `model` in that folder, and of a LoRA job also into `adapter`."""
    job = job_store.read_job(state)
    targets = [folder / ("adapter" if job.lora else "model")]
    with (
        tempfile.TemporaryDirectory(dir=folder) as cache,
        VersionStore(job_store, Path(cache)) as versions,
        versions.open(state, step) as version,
    ):
        shutil.copytree(version, targets[0], copy_function=shutil.copyfile)
    with job_store.inputs(state, weights=bool(job.lora)) as inputs:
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
            (target / "README.md").write_text(model_card(job_store, state, step), encoding="utf-8")
            if job.data.chat_template:
                # transformers prefers this file to a template in the tokenizer's configuration.
                (target / "chat_template.jinja").write_bytes(job.data.chat_template.encode())
