"""Writes a version as a model that stands alone: weights, tokenizer, chat template and card."""

import shutil
import tempfile
from pathlib import Path

from rollq.pipeline.inputs import Inputs
from rollq.workers.lifecycle.model_card import model_card
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.version_store import VersionStore


def write_model(
    job_store: JobStore, state: JobState, step: int, folder: Path, *, adapter_only: bool = False
) -> None:
    """Writes a step's version into `model` in the folder.

    For a LoRA job the version goes into `adapter`, and `model` has it merged into the base.
    """
    job = job_store.read_job(state)
    trained = folder / ("adapter" if job.lora else "model")
    with (
        tempfile.TemporaryDirectory(dir=folder) as cache,
        VersionStore(job_store, Path(cache)) as versions,
        versions.open(state, step) as version,
    ):
        shutil.copytree(version, trained, copy_function=shutil.copyfile)
    with job_store.inputs(state, weights=bool(job.lora)) as inputs:
        targets = [trained]
        if job.lora and not adapter_only:
            from rollq.pipeline.models.weights.lora import save_merged

            merged = folder / "model"
            save_merged(inputs, trained, merged)
            targets.append(merged)
        card = model_card(job_store, state, step)
        for target in targets:
            _add_tokenizer(inputs, target)
            (target / "README.md").write_text(card, encoding="utf-8")


def _add_tokenizer(inputs: Inputs, target: Path) -> None:
    """Adds the tokenizer, the generation settings and the job's chat template to the weights."""
    # These are the starting model's files, byte for byte.
    shutil.copytree(
        inputs.model_folder,
        target,
        ignore=shutil.ignore_patterns("config.json", "*.safetensors", "*.index.json"),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    template = inputs.job.data.chat_template
    if template:
        # transformers prefers this file to a template in the tokenizer's configuration.
        (target / "chat_template.jinja").write_bytes(template.encode())
