"""The two sides of the benchmark, which make the same GRPO update on the same step.

Both keep float32 weights, and use fused AdamW at a learning rate of 0. That is as much work as any
other rate, and leaves the weights the same on both sides.
"""

import functools
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ops.gpu_check.workloads import Step, Timing, time_steps
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.system.memory import is_out_of_memory, release_memory
from rollq.pipeline.versions import START
from rollq.schemas.report import Report
from rollq.schemas.rollouts import batch_of, score_column
from tests import oracle


class Rollq:
    """rollq's own logprob and update stages, with a job's default settings."""

    name = "rollq"

    def __init__(self, inputs: Inputs, device: torch.device, step: Step) -> None:
        sizes = {"max_new_tokens": step.length - step.prompt_length}
        job = inputs.job.replace(generate=sizes, train={"prompts_per_step": len(step.ids) // 2})
        self._inputs = Inputs(job, inputs.folder)
        self._device = device
        self._step = step

    def logprobs(self) -> Tensor:
        """Returns the log-probs of the first rollout's response."""
        return torch.tensor(self._rollouts["logprobs"][0].values.to_numpy())

    def measure(self) -> tuple[Timing, list[str]]:
        """Times the update, and says what it did to fit."""
        rollouts = self._rollouts
        release_memory()
        report = Report()
        splits = []
        with JobStages(self._inputs) as stages:
            update = stages.training()

            def train() -> float:
                update(rollouts, report)
                splits.append(report.oom_splits)
                return report.metrics["update/grad_norm"]

            timing = time_steps(train, self._device)
        notes = ["activation checkpointing"] if update.passes.checkpointing.is_on else []
        if any(splits):
            notes.append(f"halved its micro-batches {sum(splits)} times")
        return timing, notes

    @functools.cached_property
    def _rollouts(self) -> pa.Table:
        """The step as the logprob stage leaves it. That stage's model is freed again."""
        step = self._step
        job = self._inputs.job
        count = len(step.ids)
        responses = step.ids[:, step.prompt_length :]
        rewards = step.rewards.double().tolist()
        alike = {"step": 1, "version": 0, "row": 0, "data": "{}", "prompt": "", "response": ""}
        alike |= {"prompt_truncated": False, "finish_reason": "stop", "details_share_of_a": None}
        columns = {name: [value] * count for name, value in alike.items()} | {
            "group": [index // 2 for index in range(count)],
            "rollout": [index % 2 for index in range(count)],
            "prompt_ids": step.ids[:, : step.prompt_length].int().numpy(),
            "response_ids": responses.int().numpy(),
            "loss_mask": torch.ones(responses.shape, dtype=torch.bool).numpy(),
            "sampler_logprobs": torch.zeros(responses.shape).numpy(),
            score_column("share_of_a"): rewards,
            "reward": rewards,
        }
        with JobStages(self._inputs) as stages:
            return stages.logprob(batch_of(columns, "reward", job), START, Report())


class Plain:
    """A loop over transformers' own model, with SDPA, autocast and the logits of whole rollouts."""

    name = "transformers"

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype, step: Step) -> None:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model = model.to(device).train()
        self._autocast = torch.autocast(device.type, torch.bfloat16, dtype != torch.float32)
        self._device = device
        self._step = step

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """Returns the log-probs of the first rollout's response."""
        return self._logprobs_of(self._step.ids[:1])[0].cpu()

    def measure(self) -> tuple[Timing, list[str]]:
        """Times the update in the largest micro-batches that fit, up to half of the step.

        If not even one rollout fits, it says so, and tries with activation checkpointing.
        """
        rollouts = len(self._step.ids) // 2
        while rollouts:
            try:
                return self._time(rollouts), [f"micro-batches of {rollouts}"]
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            rollouts //= 2
        self._model.gradient_checkpointing_enable()
        return self._time(1), ["OUT OF MEMORY without activation checkpointing"]

    def _time(self, rollouts: int) -> Timing:
        self._model.zero_grad()
        release_memory()
        optimiser = torch.optim.AdamW(self._model.parameters(), lr=0.0, fused=True)
        return time_steps(lambda: self._train(optimiser, rollouts), self._device)

    def _train(self, optimiser: torch.optim.Optimizer, rollouts: int) -> float:
        step = self._step
        advantages = torch.tensor(oracle.group_advantages([0, 1]))[step.rewards].to(self._device)
        tokens = step.ids[:, step.prompt_length :].numel()
        for ids, some in zip(step.ids.split(rollouts), advantages.split(rollouts), strict=True):
            logprobs = self._logprobs_of(ids)
            ratios = (logprobs - logprobs.detach()).exp()
            (-(some[:, None] * ratios).sum() / tokens).backward()
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return float(norm)

    def _logprobs_of(self, ids: Tensor) -> Tensor:
        ids = ids.to(self._device)
        responses = ids[:, self._step.prompt_length :]
        with self._autocast:
            logits = self._model(
                ids[:, :-1], use_cache=False, logits_to_keep=responses.shape[1]
            ).logits
        return logits.log_softmax(-1, torch.float32).gather(-1, responses[..., None])[..., 0]
