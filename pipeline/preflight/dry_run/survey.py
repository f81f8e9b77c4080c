"""Checks a job as submitting it would, and then looks closer."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import resolve_dtype
from rollq.pipeline.preflight.dry_run import advice
from rollq.pipeline.preflight.dry_run.memory import estimate_memory
from rollq.pipeline.preflight.dry_run.prompts import Prompts, survey_prompts
from rollq.pipeline.preflight.dry_run.trials import RewardTrials, try_reward
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.pipeline.rewards.process import check_keys
from rollq.schemas.job import Job, Stage


@dataclass(frozen=True)
class Survey:
    """All that `rollq check` shows of a job. The fields are keys of its JSON output."""

    prompt_column: str | None
    train: Prompts
    eval: Prompts | None
    rewards: list[RewardTrials]
    # The number of the policy's weights.
    weights: int
    dtype: str
    memory_bytes: dict[Stage, int]
    warnings: list[str]


def survey(job: Job, *, call_rewards: bool = True) -> Survey:
    """Gathers a job's inputs in a temporary folder, and examines them."""
    if call_rewards:
        check_keys(job)
    with tempfile.TemporaryDirectory(prefix="rollq-") as name:
        folder = Path(name)
        resolved = gather_inputs(job, folder, link_models=True)
        return _examine(Inputs(resolved, folder), call_rewards=call_rewards)


def _examine(inputs: Inputs, *, call_rewards: bool) -> Survey:
    job = inputs.job
    tokenizer = Tokenizer(job, inputs.model_folder)
    train = survey_prompts(inputs.train_file, job.data, tokenizer)
    held_out = None
    if job.eval:
        eval_tokenizer = Tokenizer(job.for_evaluation(), inputs.model_folder)
        held_out = survey_prompts(inputs.eval_file, job.data, eval_tokenizer)
    rewards = [
        try_reward(inputs, index, tokenizer, call=call_rewards) for index in range(len(job.rewards))
    ]

    dtype = resolve_dtype(job.model.dtype)
    longest_prompt = train.tokens["max"]
    if train.limit:
        longest_prompt = min(longest_prompt, train.limit)
    weights, memory_bytes = estimate_memory(inputs, dtype, longest_prompt)

    warnings = [
        *inputs.read_findings().notes.values(),
        *advice.on_settings(job),
        *advice.on_prompts(job, train),
        *advice.on_rewards(rewards),
    ]
    device_bytes = _device_memory_bytes()
    if memory_bytes["update"] > device_bytes:
        warnings.append(
            f"update needs more than the {device_bytes / 1e9:.0f} GB of this machine's device. "
            "Lower train.micro_batch_tokens, use lora, or submit it to larger workers."
        )
    return Survey(
        prompt_column=job.data.prompt_column,
        train=train,
        eval=held_out,
        rewards=rewards,
        weights=weights,
        dtype=dtype,
        memory_bytes=memory_bytes,
        warnings=warnings,
    )


def _device_memory_bytes() -> int:
    """Returns the memory of this machine's first GPU, or without one its main memory."""
    if torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(0).total_memory)
    return psutil.virtual_memory().total
