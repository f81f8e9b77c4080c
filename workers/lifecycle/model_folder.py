"""Writes a version as a model that stands alone: weights, tokenizer, chat template and card."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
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
    with _inputs_for_export(job_store, state) as inputs:
        with (
            tempfile.TemporaryDirectory(dir=folder) as cache,
            VersionStore(job_store, Path(cache)) as versions,
            versions.open(state, step) as version,
        ):
            _copy_version(inputs, version, trained)
        targets = [trained]
        if job.lora and not adapter_only:
            from rollq.pipeline.models.weights.lora import save_merged

            merged = folder / "model"
            save_merged(inputs, trained, merged)
            targets.append(merged)
        card = model_card(job_store, state, step)
        for target in targets:
            add_tokenizer(inputs, target)
            (target / "README.md").write_text(card, encoding="utf-8")


@contextlib.contextmanager
def _inputs_for_export(job_store: JobStore, state: JobState) -> Iterator[Inputs]:
    """Yields the job's inputs, with the starting weights only if the export has any of them."""
    with job_store.inputs(state, weights=False) as inputs:
        if not (inputs.job.lora or inputs.extra_tensors):
            yield inputs
            return
    with job_store.inputs(state) as inputs:
        yield inputs


def _copy_version(inputs: Inputs, version: Path, target: Path) -> None:
    """Copies a version's files, or rewrites those that are not the whole model as plain tensors."""
    # rollq 0.1 stored the versions of a quantised checkpoint with scales that nothing applies.
    may_have_scales = inputs.quantization and not inputs.keeps_model_whole
    if inputs.job.lora or not (inputs.extra_tensors or may_have_scales):
        shutil.copytree(version, target, copy_function=shutil.copyfile)
        return
    from rollq.pipeline.models.weights.exporting import save_whole

    save_whole(inputs, version, target)


def add_tokenizer(inputs: Inputs, target: Path) -> None:
    """Adds the tokenizer, any processor, the generation settings and the job's chat template."""
    # These are the starting model's files, as the job has them.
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
