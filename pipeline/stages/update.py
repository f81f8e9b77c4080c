"""The update stage: trains on one whole step."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import pyarrow as pa
import torch
from torch.nn import Parameter

from rollq.pipeline.algorithms.algorithm import Algorithm
from rollq.pipeline.algorithms.filters import apply_filters
from rollq.pipeline.algorithms.samples import (
    Sample,
    by_group,
    columns_of,
    in_order,
    samples_of,
)
from rollq.pipeline.algorithms.spoilt import leave_out_if_spoilt
from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.metrics.finite import only_finite
from rollq.pipeline.models.optimiser import Optimiser, schedule_factor
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.value_head import ValueHead
from rollq.pipeline.seeds import permutation
from rollq.pipeline.stages.fused import FusedLogprob
from rollq.pipeline.stages.passes import Backward, Old, Passes
from rollq.pipeline.system.memory import refusing_if_out_of_memory
from rollq.schemas.metrics import Metrics
from rollq.schemas.plans import plan_of
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns

# The prefix of the names of the value head's parameters.
VALUE_HEAD = "value_head"

SKIP_WARNINGS = {
    "empty": "An update was skipped, as no rollout was left in its loss: all were filtered as "
    "overlong, unscored or dropped as ties. Raise generate.max_new_tokens or "
    "generate.rollouts_per_prompt, or turn off algorithm.overlong_filter.",
    "not_finite": "An update was skipped, as its loss or gradient was not finite. "
    "Lower train.learning_rate, and check the scale of the rewards.",
}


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

    def __init__(
        self,
        algorithm: Algorithm,
        policy: Policy,
        passes_class: type[Passes] = Passes,
        rows: JobRows | None = None,
    ) -> None:
        self._job = job = algorithm.job
        self.algorithm = algorithm
        self._policy = policy
        self._rows = rows
        self.value_head: ValueHead | None = None
        parts = [(policy.model.parameters(), job.train.learning_rate)]
        if job.algorithm.critic_rate is not None:
            self.value_head = ValueHead(policy.width).to(policy.device)
            parts.append((self.value_head.parameters(), job.algorithm.critic_rate))
        self.optimiser = Optimiser(parts, job.train)
        self.passes = passes_class(algorithm, policy, self.value_head)
        # Under the fused plan it is given each batch of a step before the update is.
        self.fused = FusedLogprob(algorithm, self.passes, self.optimiser)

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

        samples = samples_of(rollouts, self._rows)
        report.metrics = apply_filters(samples, self._job)
        self._estimate_values(samples)
        spoilt_warning = leave_out_if_spoilt(rollouts, samples)
        report.metrics |= self.algorithm.prepare(samples) or {}
        factor = schedule_factor(schedule, step)
        if spoilt_warning:
            report.warnings["skipped_spoilt"] = spoilt_warning
            updates = []
        elif plan_of(self._job) == "fused":
            updates = [self._update_from_sum(rollouts, samples, factor)]
        else:
            # In bfloat16 this model rounds unlike the logprob stage's, by more than some algorithms
            # clip at. While it still is the version that sampled, its own log-probs are the old.
            rebase = self._policy.dtype != torch.float32 and sampled_by == step - 1
            self.passes.prepare_for(samples)
            updates = self._train(list(self._minibatches(samples, step)), factor, rebase=rebase)
        # A skipped update may have left some of its gradient.
        self.fused.drop()

        self.passes.add_to(report)
        report.metrics |= self._summarise(updates)
        report.metrics["update/learning_rate"] = train.learning_rate * factor
        report.metrics = only_finite(report.metrics)
        for update in updates:
            if update.skipped:
                report.warnings[f"skipped_{update.skipped}"] = SKIP_WARNINGS[update.skipped]
        return with_columns(rollouts, "update", self._job, columns_of(samples))

    def _estimate_values(self, samples: Sequence[Sample]) -> None:
        """Sets each sample's `values` to the critic's, if there is a critic."""
        head = self.value_head
        if head is None:
            return
        rows = self.passes.per_token(lambda some: self._policy.values(some, head), samples)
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
        updates = [self._update(first, factor, "rebased" if rebase else "given")]
        for minibatch in later:
            updates.append(self._update(minibatch, factor, "given"))
        return updates

    def _rebase(self, minibatch: Sequence[Sample]) -> None:
        """Replaces the old log-probs of a minibatch's examples with those of this model."""
        samples = list(itertools.chain(*self.algorithm.examples(minibatch)))
        if not samples:
            return
        rows = self.passes.logprobs_under(self._policy, samples)
        for sample, row in zip(samples, rows, strict=True):
            sample.rebase(row)

    def _minibatches(self, samples: Sequence[Sample], step: int) -> Iterator[list[Sample]]:
        """Yields the minibatches of each pass: whole groups, shuffled anew for every pass."""
        train = self._job.train
        groups = by_group(sample for sample in samples if sample.in_loss)
        per_pass = max(1, min(len(groups), train.minibatches))
        for pass_number in range(train.passes):
            order = permutation(len(groups), "minibatches", self._job.seed, step, pass_number)
            for indices in np.array_split(order, per_pass):
                yield [sample for index in sorted(indices) for sample in groups[index]]

    def _update(self, minibatch: Sequence[Sample], factor: float, old: Old) -> _Update:
        """Computes a minibatch's gradient and applies it, unless the minibatch is empty."""
        # One denominator for the whole minibatch, so the gradient does not depend on the cut.
        denominator = self.algorithm.denominator(minibatch) if minibatch else 0
        if not denominator:
            return _Update(skipped="empty")
        examples = self.algorithm.examples(minibatch)
        backwards = self.passes.accumulate(
            examples, denominator, old, start_over=self.optimiser.drop_gradients
        )
        return self._apply(minibatch, backwards, factor, divisor=1)

    def _update_from_sum(
        self, rollouts: pa.Table, samples: Sequence[Sample], factor: float
    ) -> _Update:
        """Applies the gradient that the step's logprob units have summed, unless it is empty."""
        in_loss = [sample for sample in samples if sample.in_loss]
        denominator = self.algorithm.denominator(in_loss) if in_loss else 0
        if not denominator:
            return _Update(skipped="empty")
        backwards = [
            backward._replace(loss=backward.loss / denominator)
            for backward in self.fused.complete(rollouts)
        ]
        return self._apply(in_loss, backwards, factor, divisor=denominator)

    def _apply(
        self, minibatch: Sequence[Sample], backwards: list[Backward], factor: float, divisor: float
    ) -> _Update:
        """Makes one optimiser step with the gradient over `divisor`, unless it is not finite."""
        # A clamp can hide a NaN from the gradient, so the loss is looked at too.
        loss = sum(backward.loss for backward in backwards)
        with refusing_if_out_of_memory("the gradients and AdamW's state"):
            grad_norm = self.optimiser.step(factor, divisor) if math.isfinite(loss) else math.nan
        if not math.isfinite(grad_norm):
            self.optimiser.drop_gradients()
            return _Update(skipped="not_finite")
        return _Update(minibatch, backwards, grad_norm)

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
