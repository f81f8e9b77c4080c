"""The update stage: trains on one whole step."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
from rollq.pipeline.algorithms.samples import (
    Sample,
    by_group,
    columns_of,
    in_order,
    samples_of,
    widened,
)
from rollq.pipeline.algorithms.spoilt import leave_out_if_spoilt
from rollq.pipeline.metrics.finite import only_finite
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.pipeline.models.devices import resolve_micro_batch_tokens
from rollq.pipeline.models.optimiser import Optimiser, schedule_factor
from rollq.pipeline.models.per_token import Compute, per_token
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.tokens import sort_key
from rollq.pipeline.models.value_head import ValueHead
from rollq.pipeline.seeds import permutation
from rollq.pipeline.stages.checkpointing import Checkpointing
from rollq.pipeline.system.memory import Budget, in_micro_batches, refusing_if_out_of_memory
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns
from rollq.schemas.sections.algorithms import PpoConfig

# The prefix of the names of the value head's parameters.
VALUE_HEAD = "value_head"

SKIP_WARNINGS = {
    "empty": "An update was skipped, as no rollout was left in its loss: all were filtered as "
    "overlong, unscored or dropped as ties. Raise generate.max_new_tokens or "
    "generate.rollouts_per_prompt, or turn off algorithm.overlong_filter.",
    "not_finite": "An update was skipped, as its loss or gradient was not finite. "
    "Lower train.learning_rate, and check the scale of the rewards.",
}


class Backward(NamedTuple):
    """What the backward pass of one micro-batch leaves, apart from its gradient."""

    loss: float
    tallies: dict[str, float]
    # How far from 1 the ratio of any token's new to old probability is.
    ratio_gap: float


@dataclass
class _Update:
    """The outcome of one minibatch: an optimiser step, or the reason why none was made."""

    minibatch: Sequence[Sample] = ()
    backwards: list[Backward] = field(default_factory=list)
    grad_norm: float = 0.0
    # A key of SKIP_WARNINGS.
    skipped: str | None = None


class UpdateStage:
    """The stage that trains the policy on a step's rollouts.

    It has the optimiser's state, so one instance must be given every step, in order.
    """

    def __init__(self, algorithm: Algorithm, policy: Policy) -> None:
        self._job = job = algorithm.job
        self.algorithm = algorithm
        self._policy = policy
        self._checkpointing = Checkpointing(job, policy)
        # What other stages' models take of the device.
        self.bytes_beside = 0.0
        # Frees memory that is not the stage's own, and returns whether there was any.
        self.make_room: Callable[[], bool] = lambda: False
        self.value_head: ValueHead | None = None
        parts = [(policy.model.parameters(), job.train.learning_rate)]
        if isinstance(job.algorithm, PpoConfig):
            self.value_head = ValueHead(policy.width).to(policy.device)
            parts.append((self.value_head.parameters(), job.algorithm.critic_learning_rate))
        self.optimiser = Optimiser(parts, job.train)
        self._budget = Budget(resolve_micro_batch_tokens(job.train.micro_batch_tokens))
        if job.train.activation_checkpointing is False:
            self._budget.advice = (
                "train.activation_checkpointing is false. Set it to auto, or lower "
                "generate.max_new_tokens."
            )

    @property
    def checkpoints_activations(self) -> bool:
        return self._checkpointing.is_on

    @property
    def can_checkpoint_activations(self) -> bool:
        """Whether activation checkpointing is off, and the job leaves it to be turned on."""
        return self._checkpointing.can_turn_on

    def parameters(self) -> dict[str, Parameter]:
        """Returns the parameters that are trained, by name: the policy's and the value head's."""
        named = list(self._policy.model.named_parameters())
        if self.value_head:
            named += self.value_head.named_parameters(VALUE_HEAD)
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def __call__(self, rollouts: pa.Table, report: Report, steps: int | None = None) -> pa.Table:
        """Trains on one step, and returns its rollouts with their advantages and loss masks.

        `steps` is the length of the schedule, if that differs from the job's.
        """
        rollouts = in_order(rollouts)
        step = rollouts["step"][0].as_py()
        sampled_by = rollouts["version"][0].as_py()
        train = self._job.train
        schedule = train.model_copy(update={"steps": steps or train.steps})

        samples = samples_of(rollouts)
        report.metrics = apply_filters(samples, self._job)
        if self.can_checkpoint_activations and self._needs_checkpointing(samples):
            self._checkpointing.turn_on_by_estimate()
        self._estimate_values(samples)
        spoilt_warning = leave_out_if_spoilt(rollouts, samples)
        report.metrics |= self.algorithm.prepare(samples) or {}
        factor = schedule_factor(schedule, step)
        # In bfloat16 this model rounds unlike the logprob stage's, by more than some algorithms
        # clip at. While it still is the version that sampled, its own log-probs are the old ones.
        rebase = self._policy.dtype != torch.float32 and sampled_by == step - 1
        if spoilt_warning:
            report.warnings["skipped_spoilt"] = spoilt_warning
            updates = []
        else:
            updates = self._train(list(self._minibatches(samples, step)), factor, rebase=rebase)

        report.oom_splits = self._budget.take_splits()
        report.metrics |= self._summarise(updates)
        report.metrics["update/learning_rate"] = train.learning_rate * factor
        report.metrics = only_finite(report.metrics)
        if self._checkpointing.notice:
            # In every step, as the one that turned it on may be a replay, which reports nothing.
            report.warnings["activation_checkpointing"] = self._checkpointing.notice
        for update in updates:
            if update.skipped:
                report.warnings[f"skipped_{update.skipped}"] = SKIP_WARNINGS[update.skipped]
        return with_columns(rollouts, "update", self._job, columns_of(samples))

    def _needs_checkpointing(self, samples: Sequence[Sample]) -> bool:
        """Estimates whether this step's largest micro-batch fails to fit without checkpointing."""
        rollouts = [sample.tokens for sample in samples]
        lengths = [len(rollout.prompt_ids) + len(rollout.response_ids) for rollout in rollouts]
        # A rollout that is longer than the budget runs alone.
        tokens = max(*lengths, min(sum(lengths), self._budget.size))
        return self._checkpointing.is_needed(tokens, self.bytes_beside)

    def _estimate_values(self, samples: Sequence[Sample]) -> None:
        """Sets each sample's `values` to the critic's, if there is a critic."""
        head = self.value_head
        if head is None:
            return
        rows = self._per_token(lambda some: self._policy.values(some, head), samples)
        for sample, row in zip(samples, rows, strict=True):
            sample.values = row.float().numpy()

    def _train(
        self, minibatches: Sequence[Sequence[Sample]], factor: float, *, rebase: bool
    ) -> list[_Update]:
        """Makes an update on each minibatch. With `rebase`, old log-probs are this model's own."""
        first, *later = minibatches
        if rebase:
            # The first minibatch is rebased by its own forward pass. The rest of the first pass
            # over the samples must be rebased before that update changes the weights.
            per_pass = len(minibatches) // self._job.train.passes
            for minibatch in minibatches[1:per_pass]:
                self._rebase(minibatch)
        updates = [self._update(first, factor, rebase=rebase)]
        for minibatch in later:
            updates.append(self._update(minibatch, factor, rebase=False))
        return updates

    def _rebase(self, minibatch: Sequence[Sample]) -> None:
        """Replaces the old log-probs of a minibatch's examples with those of this model."""
        samples = list(itertools.chain(*self.algorithm.examples(minibatch)))
        if not samples:
            return
        temperature = self._job.generate.temperature
        rows = self._per_token(lambda some: self._policy.score(some, temperature).logprobs, samples)
        for sample, row in zip(samples, rows, strict=True):
            sample.rebase(row.float().numpy())

    def _minibatches(self, samples: Sequence[Sample], step: int) -> Iterator[list[Sample]]:
        """Yields the minibatches of each pass: whole groups, shuffled anew for every pass."""
        train = self._job.train
        groups = by_group(sample for sample in samples if sample.in_loss)
        per_pass = max(1, min(len(groups), train.minibatches))
        for pass_number in range(train.passes):
            order = permutation(len(groups), "minibatches", self._job.seed, step, pass_number)
            for indices in np.array_split(order, per_pass):
                yield [sample for index in sorted(indices) for sample in groups[index]]

    def _update(self, minibatch: Sequence[Sample], factor: float, *, rebase: bool) -> _Update:
        """Makes one optimiser step, unless the minibatch is empty or gives a non-finite result."""
        # One denominator for the whole minibatch, so the gradient does not depend on the cut.
        denominator = self.algorithm.denominator(minibatch) if minibatch else 0
        if not denominator:
            return _Update(skipped="empty")
        # Sorted, so that common prefixes lie side by side.
        examples = sorted(
            self.algorithm.examples(minibatch),
            key=lambda example: sort_key(example[0].tokens.input_ids),
        )
        backwards = self._accumulate(examples, denominator, rebase=rebase)
        # A clamp can hide a NaN from the gradient, so the loss is looked at too.
        loss = sum(backward.loss for backward in backwards)
        with refusing_if_out_of_memory("the gradients and AdamW's state"):
            grad_norm = self.optimiser.step(factor) if math.isfinite(loss) else math.nan
        if not math.isfinite(grad_norm):
            self.optimiser.drop_gradients()
            return _Update(skipped="not_finite")
        return _Update(minibatch, backwards, grad_norm)

    def _per_token(self, compute: Compute, samples: Sequence[Sample]) -> list[Tensor]:
        """Runs `compute` without gradients, and returns each sample's rows."""
        return per_token(compute, [sample.tokens for sample in samples], self._policy, self._budget)

    def _accumulate(
        self, examples: Sequence[list[Sample]], denominator: float, *, rebase: bool
    ) -> list[Backward]:
        """Adds up the examples' gradient, in micro-batches that fit the budget."""
        return in_micro_batches(
            lambda some: self._backward(some, denominator, rebase=rebase),
            examples,
            self._budget,
            self._added_tokens,
            start_over=self.optimiser.drop_gradients,
            make_room=lambda: self.make_room() or self._checkpointing.turn_on_after_failure(),
        )

    def _added_tokens(self, previous: list[Sample] | None, example: list[Sample]) -> int:
        """Counts the tokens that an example adds to a micro-batch after the previous one."""
        added = 0
        before = previous[-1].tokens if previous else None
        for sample in example:
            added += self._policy.added_tokens(before, sample.tokens)
            before = sample.tokens
        return added

    def _backward(
        self, examples: Sequence[list[Sample]], denominator: float, *, rebase: bool
    ) -> Backward:
        """Runs the forward and the backward pass of one micro-batch."""
        samples = list(itertools.chain(*examples))
        rollouts = [sample.tokens for sample in samples]
        scores = self._policy.score(rollouts, self._job.generate.temperature, head=self.value_head)
        new_logprobs = scores.logprobs.detach().float().cpu().numpy()
        # From before the rebase, which would hide the gap.
        old_logprobs = np.concatenate([widened(sample, "logprobs") for sample in samples])
        log_ratios = np.minimum(new_logprobs - old_logprobs, MAX_LOG_RATIO)
        if rebase:
            ends = np.cumsum([len(sample.loss_mask) for sample in samples])
            for sample, row in zip(samples, np.split(new_logprobs, ends[:-1]), strict=True):
                sample.rebase(row)
        batch = MicroBatch(samples, scores)
        loss = self.algorithm.loss(batch) / denominator
        loss.backward()
        ratio_gap = float(np.abs(np.expm1(log_ratios)).max())
        return Backward(loss.item(), batch.tallies, ratio_gap)

    def _summarise(self, updates: Sequence[_Update]) -> Metrics:
        """Computes a step's `update/` metrics, over the updates that were not skipped."""
        made = [update for update in updates if not update.skipped]
        backwards = [backward for update in made for backward in update.backwards]
        tallies = dict.fromkeys(self.algorithm.logged, 0.0)
        for backward in backwards:
            for name, total in backward.tallies.items():
                tallies[name] = tallies.get(name, 0.0) + total
        trained = [sample for update in made for sample in update.minibatch]
        means = self.algorithm.means(tallies, trained)
        first_gaps = [backward.ratio_gap for backward in made[0].backwards] if made else []
        return {
            **{f"update/{name}": mean for name, mean in means.items()},
            "update/loss": sum(backward.loss for backward in backwards) / max(1, len(made)),
            "update/grad_norm": fmean([update.grad_norm for update in made]) if made else 0.0,
            "update/clip_ratio": means["clip_ratio_low"] + means["clip_ratio_high"],
            "update/first_ratio_gap": max(first_gaps, default=0.0),
            "update/skipped": 1 - len(made) / max(1, len(updates)),
        }
