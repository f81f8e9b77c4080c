"""Checks a job as submitting it would, and then looks closer."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.loading import resolve_dtype
from rollq.pipeline.preflight.dry_run import advice
from rollq.pipeline.preflight.dry_run.memory import estimate_memory
from rollq.pipeline.preflight.dry_run.prompts import Prompts, survey_prompts
from rollq.pipeline.preflight.dry_run.trials import RewardTrials, try_reward
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.pipeline.rewards.process import check_keys
from rollq.schemas.job import Job, Stage


@dataclass(frozen=True)
class Survey:
    prompt_column: str | None
    train: Prompts
    eval: Prompts | None
    rewards: list[RewardTrials]
    weights: int
    dtype: str
    memory_bytes: dict[Stage, int]
    warnings: list[str]


def survey(job: Job, call_rewards: bool = True) -> Survey:
    if call_rewards:
        check_keys(job)
    with tempfile.TemporaryDirectory(prefix="rollq-") as name:
        job = gather_inputs(job, Path(name), link_models=True)
        inputs = Inputs(job, Path(name))
        tokenizer = Tokenizer(job, inputs.model_folder)
        train, held_out = survey_prompts(inputs.train_file, job.data, tokenizer), None
        if job.eval:
            its_tokenizer = Tokenizer(job.for_evaluation(), inputs.model_folder)
            held_out = survey_prompts(inputs.eval_file, job.data, its_tokenizer)
        rewards = [try_reward(inputs, i, tokenizer, call_rewards) for i in range(len(job.rewards))]
        dtype = resolve_dtype(job.model.dtype)
        longest = min(train.tokens["max"], train.limit or train.tokens["max"])
        weights, memory = estimate_memory(inputs, dtype, longest)
        warnings = [
            *inputs.read_findings().notes.values(),
            *advice.on_settings(job),
            *advice.on_prompts(job, train),
            *advice.on_rewards(rewards),
        ]
    if memory["update"] > (room := _memory_here()):
        warnings.append(
            f"update needs more than the {room / 1e9:.0f} GB of this machine's device. Lower "
            "train.micro_batch_tokens, use lora, or submit it to larger workers."
        )
    return Survey(
        job.data.prompt_column, train, held_out, rewards, weights, dtype, memory, warnings
    )


def _memory_here() -> int:
    if torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(0).total_memory)
    return psutil.virtual_memory().total
