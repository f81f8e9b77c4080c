"""The forward and backward passes of the policy in training, in micro-batches that fit."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.algorithms.algorithm import Algorithm
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import PerToken, Sample, set_scores, widened
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.pipeline.models.devices import resolve_micro_batch_tokens
from rollq.pipeline.models.per_token import Compute, per_token
from rollq.pipeline.models.policy import Policy, TokenScores
from rollq.pipeline.models.tokens import sort_key
from rollq.pipeline.models.value_head import ValueHead
from rollq.pipeline.stages.checkpointing import Checkpointing
from rollq.pipeline.system.allocators import keep_freed_tensors
from rollq.pipeline.system.memory import Budget, in_micro_batches, release_heap
from rollq.schemas.report import Report

Result = TypeVar("Result")
# Samples that a micro-batch never splits.
Example = list[Sample]
# What a pass takes for the old log-probs: those that the samples have, or its own. `rebased` moves
# the reference's along with them, and `own` leaves those alone and sets the entropy too.
Old = Literal["given", "rebased", "own"]


class Backward(NamedTuple):
    """What the backward pass of one micro-batch leaves, apart from its gradient."""

    loss: float
    tallies: dict[str, float]
    # How far from 1 the ratio of any token's new to old probability is.
    ratio_gap: float


class Passes:
    """What runs the policy in training over samples, in this process alone."""

    def __init__(self, algorithm: Algorithm, policy: Policy, value_head: ValueHead | None) -> None:
        self._job = job = algorithm.job
        self._algorithm = algorithm
        self.policy = policy
        self._value_head = value_head
        self.checkpointing = Checkpointing(job, policy)
        # What other stages' models take of the device.
        self.bytes_beside = 0.0
        # Frees memory that is not the stage's own, and returns whether there was any.
        self.make_room: Callable[[], bool] = lambda: False
        # Whether any backward pass has added to the gradient of another.
        self._has_accumulated = False
        self.budget = Budget(resolve_micro_batch_tokens(job.train.micro_batch_tokens))
        if job.train.activation_checkpointing is False:
            self.budget.advice = (
                "train.activation_checkpointing is false. Set it to auto, or lower "
                "generate.max_new_tokens."
            )

    def prepare_for(self, samples: Sequence[Sample]) -> None:
        """Turns activation checkpointing on if these samples are estimated to need it."""
        if self.checkpointing.can_turn_on and self._needs_checkpointing(samples):
            self.checkpointing.turn_on_by_estimate()

    def add_to(self, report: Report) -> None:
        """Reports what a lack of memory has changed."""
        report.oom_splits = self.budget.take_splits()
        if self.checkpointing.notice:
            # In every step, as the one that turned it on may be a replay, which reports nothing.
            report.warnings["activation_checkpointing"] = self.checkpointing.notice

    def per_token(self, compute: Compute, samples: Sequence[Sample]) -> list[Tensor]:
        """Runs `compute` without gradients, and returns each sample's rows."""
        return per_token(compute, [sample.tokens for sample in samples], self.policy, self.budget)

    def logprobs_under(self, policy: Policy, samples: Sequence[Sample]) -> list[PerToken]:
        """Returns each sample's log-probs under a policy: the one in training, or the reference."""
        temperature = self._job.generate.temperature
        rows = self.per_token(lambda some: policy.score(some, temperature).logprobs, samples)
        return [row.float().numpy() for row in rows]

    def accumulate(
        self,
        examples: Sequence[Example],
        denominator: float,
        old: Old,
        start_over: Callable[[], None],
    ) -> list[Backward]:
        """Adds the examples' gradient. `start_over` drops one that a lack of memory has spoilt."""

        def backward(samples: Sequence[Sample]) -> Backward:
            with self.policy.accumulating():
                return self._backward(samples, denominator, old)

        return self._run(backward, _sorted(examples), old, start_over)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> None:
        """Sets the log-probs and entropy that `accumulate` would, in the same micro-batches."""

        def forward(samples: Sequence[Sample]) -> None:
            self._forward(samples, "own")

        self._run(forward, _sorted(examples), "own", start_over=None)

    def _needs_checkpointing(self, samples: Sequence[Sample]) -> bool:
        """Estimates whether the samples' largest micro-batch fails to fit without checkpointing."""
        lengths = [self.policy.added_tokens(None, sample.tokens) for sample in samples]
        # A rollout that is longer than the budget runs alone.
        tokens = max(*lengths, min(sum(lengths), self.budget.size))
        return self.checkpointing.is_needed(tokens, self.bytes_beside)

    def _run(
        self,
        work: Callable[[Sequence[Sample]], Result],
        examples: Sequence[Example],
        old: Old,
        start_over: Callable[[], None] | None,
    ) -> list[Result]:
        """Calls `work` on the samples of each micro-batch, and returns the results."""
        return in_micro_batches(
            lambda some: work(list(itertools.chain(*some))),
            examples,
            self.budget,
            self._added_tokens,
            start_over,
            self._make_room,
        )

    def _make_room(self) -> bool:
        if self.make_room():
            return True
        # A pass without gradients keeps no activations.
        return torch.is_grad_enabled() and self.checkpointing.turn_on_after_failure()

    def _added_tokens(self, previous: Example | None, example: Example) -> int:
        """Counts the tokens that an example adds to a micro-batch after the previous one."""
        added = 0
        before = previous[-1].tokens if previous else None
        for sample in example:
            added += self.policy.added_tokens(before, sample.tokens)
            before = sample.tokens
        return added

    def _forward(self, samples: Sequence[Sample], old: Old) -> TokenScores:
        """Runs the forward pass of one micro-batch, whose scores the samples take if `own`."""
        rollouts = [sample.tokens for sample in samples]
        temperature = self._job.generate.temperature
        with_entropy = old == "own" or self._job.algorithm.trains_on_entropy
        scores = self.policy.score(rollouts, temperature, with_entropy, self._value_head)
        if old == "own":
            assert scores.entropy is not None
            logprobs = _by_sample(scores.logprobs, samples)
            entropies = _by_sample(scores.entropy, samples)
            for sample, row, entropy in zip(samples, logprobs, entropies, strict=True):
                set_scores(sample, row, entropy)
        return scores

    def _backward(self, samples: Sequence[Sample], denominator: float, old: Old) -> Backward:
        """Runs the forward and the backward pass of one micro-batch."""
        scores = self._forward(samples, old)
        new_logprobs = _by_sample(scores.logprobs, samples)
        # From before the rebase, which would hide the gap.
        old_logprobs = np.concatenate([widened(sample, "logprobs") for sample in samples])
        log_ratios = np.minimum(np.concatenate(new_logprobs) - old_logprobs, MAX_LOG_RATIO)
        if old == "rebased":
            for sample, row in zip(samples, new_logprobs, strict=True):
                sample.rebase(row)
        batch = MicroBatch(samples, scores)
        loss = self._algorithm.loss(batch) / denominator
        if loss.is_cpu:
            self._tend_heap()
        loss.backward()
        is_action = np.concatenate([sample.action_mask for sample in samples])
        ratio_gap = float(np.abs(np.expm1(log_ratios)).max(where=is_action, initial=0.0))
        return Backward(loss.item(), batch.tallies, ratio_gap)

    def _tend_heap(self) -> None:
        """Trades memory against page faults, before a backward pass on a CPU.

        With one micro-batch a step, the gradient takes the place of the activations, so those are
        given back. With more, both are there at once anyway, and each pass reuses the last one's.
        """
        weights = self.policy.model.parameters()
        self._has_accumulated |= any(weight.grad is not None for weight in weights)
        if self._has_accumulated:
            keep_freed_tensors()
        else:
            release_heap()


def _sorted(examples: Sequence[Example]) -> list[Example]:
    """Sorts examples so that common prefixes lie side by side."""
    return sorted(examples, key=lambda example: sort_key(example[0].tokens.input_ids))


def _by_sample(values: Tensor, samples: Sequence[Sample]) -> list[PerToken]:
    """Brings a value for each response token to the host, as an array for each sample."""
    ends = np.cumsum([len(sample.loss_mask) for sample in samples])
    return np.split(values.detach().float().cpu().numpy(), ends[:-1])
