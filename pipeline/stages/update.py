"""The update stage: trains on one whole step."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import Parameter

from rollq.pipeline.algorithms.algorithm import Algorithm
from rollq.pipeline.algorithms.filters import apply_filters
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample, by_group, samples_of
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.pipeline.models.layers import checkpoint_activations
from rollq.pipeline.models.optimiser import Optimiser, schedule_factor
from rollq.pipeline.models.per_token import Compute, per_token
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.value_head import ValueHead
from rollq.pipeline.seeds import permutation
from rollq.pipeline.system.memory import Budget, in_micro_batches
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns
from rollq.schemas.sections.algorithms import PpoConfig

VALUE_HEAD = "value_head"

SKIP_WARNINGS = {
    "empty": "An update was skipped, as no rollout was left in its loss: all were filtered as "
    "overlong, unscored or dropped as ties. Raise generate.max_new_tokens or "
    "generate.rollouts_per_prompt, or turn off algorithm.overlong_filter.",
    "not_finite": "An update was skipped, as its loss or gradient was not finite. "
    "Lower train.learning_rate, and check the scale of the rewards.",
}


class Backward(NamedTuple):
    """Of one micro-batch."""

    loss: float
    tallies: dict[str, float]
    ratio_gap: float


@dataclass
class _Update:
    minibatch: Sequence[Sample] = ()
    parts: list[Backward] = field(default_factory=list)
    grad_norm: float = 0.0
    skipped: str | None = None


class UpdateStage:
    """Holds the optimiser, so one instance must be given every step, in order."""

    def __init__(self, algorithm: Algorithm, policy: Policy) -> None:
        self._job = job = algorithm.job
        self.algorithm, self._policy = algorithm, policy
        if job.train.activation_checkpointing:
            checkpoint_activations(policy.model)
        self.value_head: ValueHead | None = None
        parts = [(policy.model.parameters(), job.train.learning_rate)]
        if isinstance(job.algorithm, PpoConfig):
            self.value_head = ValueHead(policy.width).to(policy.device)
            parts.append((self.value_head.parameters(), job.algorithm.critic_learning_rate))
        self.optimiser = Optimiser(parts, job.train)
        self._budget = Budget(job.train.micro_batch_tokens)

    def parameters(self) -> dict[str, Parameter]:
        """Those that it trains."""
        head = self.value_head.named_parameters(VALUE_HEAD) if self.value_head else ()
        named = (*self._policy.model.named_parameters(), *head)
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def __call__(self, rollouts: pa.Table, report: Report, steps: int | None = None) -> pa.Table:
        """`steps` is the length of the schedule, if that differs from the job's."""
        rollouts = rollouts.sort_by([("group", "ascending"), ("rollout", "ascending")])
        step, train = rollouts["step"][0].as_py(), self._job.train
        samples = samples_of(rollouts)
        report.metrics = apply_filters(samples, self._job)
        self._estimate_values(samples)
        report.metrics |= self.algorithm.prepare(samples) or {}
        factor = schedule_factor(train.model_copy(update={"steps": steps or train.steps}), step)
        first, *later = self._minibatches(samples, step)
        # In bfloat16 this model rounds unlike the logprob stage's, by more than some algorithms
        # clip at. While it still is the version that sampled, its own log-probs are the old ones.
        rebase = self._policy.dtype != torch.float32 and rollouts["version"][0].as_py() == step - 1
        if rebase:
            self._rebase(later[: (len(later) + 1) // train.passes - 1])
        updates = [
            self._update(first, factor, rebase),
            *(self._update(some, factor) for some in later),
        ]

        report.oom_splits = self._budget.take_splits()
        report.metrics |= self._summarise(updates)
        report.metrics["update/learning_rate"] = train.learning_rate * factor
        for cause in filter(None, (update.skipped for update in updates)):
            report.warnings[f"skipped_{cause}"] = SKIP_WARNINGS[cause]
        columns: dict[str, Sequence[object]] = {
            "advantage": [float(np.mean(sample.advantage)) for sample in samples],
            "token_advantages": [s.advantage + np.zeros(len(s.loss_mask)) for s in samples],
            "values": [sample.values for sample in samples],
            "loss_mask": [sample.loss_mask for sample in samples],
        }
        return with_columns(rollouts, "update", self._job, columns)

    def _estimate_values(self, samples: Sequence[Sample]) -> None:
        if (head := self.value_head) is not None:
            rows = self._per_token(lambda some: self._policy.values(some, head), samples)
            for sample, row in zip(samples, rows, strict=True):
                sample.values = row.double().numpy()

    def _rebase(self, minibatches: Sequence[Sequence[Sample]]) -> None:
        policy, temperature = self._policy, self._job.generate.temperature
        for minibatch in minibatches:
            if samples := list(itertools.chain(*self.algorithm.examples(minibatch))):
                rows = self._per_token(lambda s: policy.score(s, temperature).logprobs, samples)
                for sample, row in zip(samples, rows, strict=True):
                    sample.rebase(row.double().numpy())

    def _minibatches(self, samples: Sequence[Sample], step: int) -> Iterator[list[Sample]]:
        groups, train = by_group(sample for sample in samples if sample.in_loss), self._job.train
        for pass_ in range(train.passes):
            order = permutation(len(groups), "minibatches", self._job.seed, step, pass_)
            for part in np.array_split(order, max(1, min(len(groups), train.minibatches))):
                yield [sample for group in sorted(part) for sample in groups[group]]

    def _update(self, minibatch: Sequence[Sample], factor: float, rebase: bool = False) -> _Update:
        # One denominator for the whole minibatch, so the gradient does not depend on the cut.
        denominator = self.algorithm.denominator(minibatch) if minibatch else 0
        if not denominator:
            return _Update(skipped="empty")
        examples = sorted(self.algorithm.examples(minibatch), key=lambda e: e[0].tokens.inputs)
        parts = self._accumulate(examples, denominator, rebase)
        # A clamp can hide a NaN from the gradient, so the loss is looked at too.
        loss = sum(part.loss for part in parts)
        norm = self.optimiser.step(factor) if math.isfinite(loss) else math.nan
        if not math.isfinite(norm):
            self.optimiser.drop_gradients()
            return _Update(skipped="not_finite")
        return _Update(minibatch, parts, norm)

    def _per_token(self, compute: Compute, samples: Sequence[Sample]) -> list[Tensor]:
        return per_token(compute, [sample.tokens for sample in samples], self._policy, self._budget)

    def _accumulate(
        self, examples: Sequence[list[Sample]], denominator: float, rebase: bool
    ) -> list[Backward]:
        return in_micro_batches(
            lambda some: self._backward(some, denominator, rebase),
            examples,
            self._budget,
            self._added_tokens,
            start_over=self.optimiser.drop_gradients,
        )

    def _added_tokens(self, previous: list[Sample] | None, example: list[Sample]) -> int:
        rollouts = [sample.tokens for sample in example]
        before = [previous[-1].tokens if previous else None, *rollouts]
        return sum(map(self._policy.added_tokens, before, rollouts))

    def _backward(
        self, examples: Sequence[list[Sample]], denominator: float, rebase: bool
    ) -> Backward:
        samples = list(itertools.chain(*examples))
        rollouts, temperature = [s.tokens for s in samples], self._job.generate.temperature
        scores = self._policy.score(rollouts, temperature, False, self.value_head)
        now = scores.logprobs.detach().cpu().double().numpy()
        log_ratios = np.minimum(now - np.concatenate([s.logprobs for s in samples]), MAX_LOG_RATIO)
        if rebase:
            ends = np.cumsum([len(sample.logprobs) for sample in samples])
            for sample, row in zip(samples, np.split(now, ends[:-1]), strict=True):
                sample.rebase(row)
        batch = MicroBatch(samples, scores)
        loss = self.algorithm.loss(batch) / denominator
        loss.backward()
        return Backward(loss.item(), batch.tallies, float(np.abs(np.expm1(log_ratios)).max()))

    def _summarise(self, updates: Sequence[_Update]) -> Metrics:
        made = [update for update in updates if not update.skipped]
        parts = [part for update in made for part in update.parts]
        tallies = dict.fromkeys(self.algorithm.logged, 0.0)
        for name, total in (tally for part in parts for tally in part.tallies.items()):
            tallies[name] = tallies.get(name, 0.0) + total
        means = self.algorithm.means(tallies, [s for update in made for s in update.minibatch])
        first = made[0].parts if made else []
        return {
            **{f"update/{name}": mean for name, mean in means.items()},
            "update/loss": sum(part.loss for part in parts) / max(1, len(made)),
            "update/grad_norm": fmean([update.grad_norm for update in made] or [0.0]),
            "update/clip_ratio": means["clip_ratio_low"] + means["clip_ratio_high"],
            "update/first_ratio_gap": max((part.ratio_gap for part in first), default=0.0),
            "update/skipped": 1 - len(made) / len(updates),
        }
