"""Starts vLLM on a job's model, and gives it the weights of later versions."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.vllm_setup import LORA_RANKS, start_vllm
from rollq.schemas.job import Job

# As `max_model_len`, this has vLLM take the longest that it has memory for.
FIT_IN_MEMORY = -1


def start_policy(inputs: Inputs, folder: str | None, sequences: int) -> Any:
    """Returns vLLM's `LLM` for the version in a folder, with room for so many sequences at once.

    None stands for version 0. A LoRA job's version is only an adapter, which the caller loads.
    """
    model = inputs.job.model
    generate = inputs.job.generate
    lora = inputs.job.lora
    weights = None if lora else folder
    lora_options = {"enable_lora": True, "max_lora_rank": _lora_rank(inputs)} if lora else {}
    return start_vllm(
        weights or inputs.model_source,
        revision=None if weights else model.revision,
        tokenizer=str(inputs.model_folder),
        dtype=model.dtype,
        # Sampling follows the job alone, not the checkpoint's own settings.
        generation_config="vllm",
        logprobs_mode="raw_logprobs",
        max_model_len=_longest_rollout(inputs.job) or FIT_IN_MEMORY,
        max_num_seqs=sequences,
        tensor_parallel_size=generate.tensor_parallel_size,
        gpu_memory_utilization=generate.gpu_memory_utilization,
        enable_sleep_mode=torch.cuda.is_available(),
        worker_extension_cls="rollq.pipeline.engines.vllm_rank.Rank",
        **lora_options,
    )


def load_weights(llm: Any, folder: str) -> None:
    """Replaces vLLM's weights with those of the version in a folder."""
    llm.collective_rpc("load_version", args=(folder, _tied_weights(folder)))


def _lora_rank(inputs: Inputs) -> int:
    """Returns the lowest rank that vLLM supports and that the job's adapter fits in."""
    return min(rank for rank in LORA_RANKS if rank >= inputs.lora_rank)


def _longest_rollout(job: Job) -> int | None:
    """Returns the most tokens that a rollout can have, or None if prompts have no limit."""
    if not job.data.max_prompt_tokens:
        return None
    new_tokens = job.generate.max_new_tokens
    if job.eval and job.eval.max_new_tokens:
        new_tokens = max(new_tokens, job.eval.max_new_tokens)
    return job.data.max_prompt_tokens + new_tokens


def _tied_weights(folder: str) -> dict[str, str]:
    """Maps each weight's name that the files leave out to the name that they have it under."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return dict(model.all_tied_weights_keys)
