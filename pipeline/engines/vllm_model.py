"""Starts vLLM on a job's model, and gives it the weights of later versions."""

import functools
from pathlib import Path
from typing import Any

import torch

from rollq.pipeline.inputs import Inputs, read_model_config
from rollq.pipeline.models import devices
from rollq.pipeline.models.footprint.needs import Needs
from rollq.pipeline.models.footprint.sizes import measure_job
from rollq.pipeline.models.weights.conversion import Conversion
from rollq.pipeline.models.weights.loading import drop_quantization, start_files
from rollq.pipeline.models.weights.tensor_files import TensorFiles, fetch
from rollq.pipeline.system.gpus import BYTES_PER_MIB, visible_gpus
from rollq.pipeline.system.vllm_setup import LORA_RANKS, start_vllm
from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job
from rollq.schemas.limits import MAX_BATCH_ROLLOUTS

# As `max_model_len`, this has vLLM take the longest that it has memory for.
FIT_IN_MEMORY = -1
# What vLLM's CUDA context and communicators take before it looks how much is free.
CONTEXT_BYTES = 1.5e9


def start_policy(inputs: Inputs, empty_model: Any, folder: str | None, sequences: int) -> Any:
    """Returns vLLM's `LLM` for the version in a folder, with room for so many sequences at once.

    None stands for version 0. A LoRA job's version is only an adapter, which the caller loads.
    `empty_model` is the job's transformers model, without weights.
    """
    model = inputs.job.model
    generate = inputs.job.generate
    version = None if inputs.job.lora else folder
    # vLLM's own quantised kernels would not give the trainer's results. And a wrapper may want its
    # processor's files, which the job's copy has and a version has not.
    is_given_weights = inputs.is_quantised or bool(version and _is_multimodal(inputs))
    source = str(inputs.model_folder) if is_given_weights else version
    if version is None:
        _refuse_own_head(inputs, empty_model)
    loader_options = {}
    if is_given_weights:
        weights = version or str(fetch(inputs.model_source, inputs.hub_revision))
        loader_options = {
            "folder": weights,
            "tied": _tied_weights(empty_model, weights),
            "in_four_bits": list(inputs.four_bit_layers.values()),
        }
    return start_vllm(
        source or inputs.model_source,
        revision=None if source else inputs.hub_revision,
        # Not `auto`, which prefers Mistral's own layout, whose names no version has.
        config_format="hf",
        load_format="rollq" if is_given_weights else "hf",
        model_loader_extra_config=loader_options,
        tokenizer=str(inputs.model_folder),
        dtype=model.dtype,
        hf_overrides=functools.partial(_adjust_config, head_dtype=model.head_dtype),
        language_model_only=_is_multimodal(inputs),
        # Sampling follows the job alone, not the checkpoint's own settings.
        generation_config="vllm",
        logprobs_mode="raw_logprobs",
        max_model_len=_longest_rollout(inputs.job) or FIT_IN_MEMORY,
        max_num_seqs=min(sequences, MAX_BATCH_ROLLOUTS),
        tensor_parallel_size=generate.tensor_parallel_size,
        gpu_memory_utilization=gpu_share(inputs),
        enable_sleep_mode=torch.cuda.is_available(),
        worker_extension_cls="rollq.pipeline.engines.vllm_rank.Rank",
        **_lora_options(inputs),
    )


def load_weights(llm: Any, empty_model: Any, folder: str) -> None:
    """Replaces vLLM's weights with those of the version in a folder."""
    llm.collective_rpc("load_version", args=(folder, _tied_weights(empty_model, folder)))


def gpu_share(inputs: Inputs) -> float:
    """Returns `generate.gpu_memory_utilization`, with `auto` as what is needed and is free.

    vLLM does not start unless its share is free, and another job's keeps some memory while asleep.
    """
    generate = inputs.job.generate
    if generate.gpu_memory_utilization != "auto":
        return generate.gpu_memory_utilization
    # Not `find_device`, whose setting of the allocator vLLM's sleep mode cannot have.
    gpu_bytes = devices.gpu_bytes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    needs = Needs(inputs, measure_job(inputs), gpu_bytes)
    share = needs.vllm_share()
    for gpu in visible_gpus()[: generate.tensor_parallel_size]:
        if gpu.total_bytes and gpu.memory_mb is not None:
            free_bytes = gpu.total_bytes - gpu.memory_mb * BYTES_PER_MIB - CONTEXT_BYTES
            # With less than it needs at the least, vLLM's own error says how much is free.
            share = min(share, max(free_bytes, needs.least_vllm_bytes()) / gpu.total_bytes)
    return share


def _refuse_own_head(inputs: Inputs, empty_model: Any) -> None:
    """Refuses a head that vLLM would replace by the embedding, while the trainer keeps it.

    A local checkpoint is untied at submit. The weights of one on the hub are first seen here.
    """
    files = start_files(inputs)
    if Conversion(empty_model, files.names).has_own_head(files):
        raise RollqError(
            f"the output head of {inputs.job.model.path} differs from its embedding, but its "
            "config.json ties them. Download the model, and name that folder."
        )


def _is_multimodal(inputs: Inputs) -> bool:
    config = read_model_config(inputs.model_folder)
    return "text_config" in config or "vision_config" in config


def _adjust_config(config: Any, head_dtype: str) -> Any:
    """Makes vLLM's configuration that of the dequantised model, with the job's output head."""
    drop_quantization(config)
    if head_dtype != "auto":
        # A wrapper's output head reads it from the text model's configuration.
        config.head_dtype = config.get_text_config().head_dtype = head_dtype
    return config


def _lora_options(inputs: Inputs) -> dict[str, Any]:
    if not inputs.job.lora:
        return {}
    return {
        "enable_lora": True,
        "max_lora_rank": _lora_rank(inputs),
        # Else it makes room for an adapter on every expert too, and runs slower kernels for them.
        "lora_target_modules": inputs.read_findings().adapted_layers or None,
    }


def _lora_rank(inputs: Inputs) -> int:
    """Returns the lowest rank that vLLM supports and that the job's adapter fits in."""
    return min(rank for rank in LORA_RANKS if rank >= inputs.lora_rank)


def _longest_rollout(job: Job) -> int | None:
    """Returns the most tokens that a rollout can have, or None if prompts have no limit."""
    if not job.data.max_prompt_tokens:
        return None
    return job.data.max_prompt_tokens + job.most_new_tokens


def _tied_weights(model: Any, folder: str) -> dict[str, str]:
    """Maps each weight's name that the files leave out to the name that they have it under."""
    stored_names = Conversion(model, TensorFiles(Path(folder)).names).renamed
    return {
        name: stored_names[source]
        for name, source in model.all_tied_weights_keys.items()
        if name not in stored_names and source in stored_names
    }
