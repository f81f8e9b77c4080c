"""The logprob stage of the fused plan, whose forward pass is also the one that is trained on."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from rollq.pipeline.algorithms.algorithm import Algorithm
from rollq.pipeline.algorithms.filters import apply_filters
from rollq.pipeline.algorithms.samples import Sample, samples_of
from rollq.pipeline.metrics.measuring import loading
from rollq.pipeline.models.optimiser import Optimiser
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.tokens import tokens_of
from rollq.pipeline.stages.passes import Backward, Passes
from rollq.schemas.report import Report
from rollq.schemas.rollouts import TOKEN_VALUES, is_held_out, with_columns
from rollq.schemas.token_columns import arrays_of, column_of, lengths_of

# Gives the reference model for a while, in which the policy in training is not valid.
Reference = Callable[[], AbstractContextManager[Policy]]


class _Prepared(NamedTuple):
    """A batch's samples with their masks and advantages, and the examples among them."""

    samples: list[Sample]
    examples: list[list[Sample]]
    # How many of its groups dynamic sampling keeps, or 0 without that.
    groups: int


class _Added(NamedTuple):
    """A batch whose gradient is in the sum."""

    fingerprint: bytes
    backwards: list[Backward]
    groups: int


class FusedLogprob:
    """The stage that adds a batch's log-probs and entropy, and sums the gradient of its step.

    The sum has the step's first batches, in order, and is not yet divided by the denominator. If
    a batch is not the next, as after a takeover or a failed attempt, `complete` makes the sum anew.
    The columns and the sum have the same bits either way.
    """

    def __init__(self, algorithm: Algorithm, passes: Passes, optimiser: Optimiser) -> None:
        self._job = algorithm.job
        self._algorithm = algorithm
        self._passes = passes
        self._optimiser = optimiser
        self._added: list[_Added] = []

    def __call__(self, batch: pa.Table, reference: Reference, report: Report) -> pa.Table:
        """Returns a batch of the next step, or of an evaluation, as it leaves the logprob stage."""
        if is_held_out(batch):
            return self._score_only(batch, reference, report)
        number = self._job.batch_with(batch["group"][0].as_py())
        if number != len(self._added):
            self.drop()
        # As if it were the first batch, so that its micro-batches depend on no other.
        prepared = self._prepare(_with_stand_ins(batch), groups_before=0)
        self._score_with(reference, batch, prepared.samples, report)
        if self._groups + prepared.groups <= self._job.train.prompts_per_step:
            self._add(batch, prepared)
            scored = self._with_scores(batch, prepared)
        else:
            # Dynamic sampling needs only some of its groups, or none.
            self._passes.score(prepared.examples)
            scored = self._with_scores(batch, prepared)
            self._add(scored, self._prepare(scored, self._groups))
        if len(self._added) != number + 1:
            # The sum lacks earlier batches. This one still had its backward pass, so that a unit
            # which failed on another worker is tried in full.
            self.drop()
        self._passes.add_to(report)
        if self._passes.policy.notice:
            report.warnings["plain_path"] = self._passes.policy.notice
        return scored

    def complete(self, rollouts: pa.Table) -> list[Backward]:
        """Adds what the sum lacks of a whole step, in order, and returns all backward passes."""
        batches = self._batches_of(rollouts)
        fingerprints = [added.fingerprint for added in self._added]
        if fingerprints != [_fingerprint(batch) for batch in batches[: len(fingerprints)]]:
            # A batch has been sampled or scored again since, with another result.
            self.drop()
        while len(self._added) < len(batches):
            batch = batches[len(self._added)]
            self._add(batch, self._prepare(batch, self._groups))
        return [backward for added in self._added for backward in added.backwards]

    def drop(self) -> None:
        """Empties the sum."""
        self._optimiser.drop_gradients()
        self._added = []

    @property
    def _groups(self) -> int:
        """How many groups dynamic sampling has kept of the batches in the sum."""
        return sum(added.groups for added in self._added)

    def _prepare(self, batch: pa.Table, groups_before: int) -> _Prepared:
        """Filters a batch and sets its advantages, as the update will for the whole step."""
        samples = samples_of(batch)
        metrics = apply_filters(samples, self._job, groups_before)
        self._algorithm.prepare(samples)
        examples = self._algorithm.examples([sample for sample in samples if sample.in_loss])
        return _Prepared(samples, examples, int(metrics.get("update/groups") or 0))

    def _score_only(self, batch: pa.Table, reference: Reference, report: Report) -> pa.Table:
        """Returns a batch with its scores, and leaves the sum as it is."""
        samples = samples_of(_with_stand_ins(batch))
        self._score_with(reference, batch, samples, report)
        scored = self._with_scores(batch, _Prepared(samples, examples=[], groups=0))
        self._passes.add_to(report)
        return scored

    def _score_with(
        self, reference: Reference, batch: pa.Table, samples: Sequence[Sample], report: Report
    ) -> None:
        """Sets the log-probs of a batch's samples under the reference model, if the job has one."""
        # Version 0 is the reference, so its own log-probs serve for both.
        if not (self._job.needs_reference and batch["version"][0].as_py()):
            return
        with ExitStack() as stack:
            with loading(report):
                policy = stack.enter_context(reference())
            rows = self._passes.logprobs_under(policy, samples)
        for sample, row in zip(samples, rows, strict=True):
            sample.ref_logprobs = row

    def _with_scores(self, batch: pa.Table, prepared: _Prepared) -> pa.Table:
        """Scores the samples that are in no example, and returns the batch with all scores."""
        in_examples = set(map(id, itertools.chain(*prepared.examples)))
        self._passes.score([[each] for each in prepared.samples if id(each) not in in_examples])
        columns = {
            # Not as attributes, which would make float64 copies.
            name: [vars(sample)[name] for sample in prepared.samples]
            for name in ("logprobs", "entropy", "ref_logprobs")
        }
        return with_columns(batch, "logprob", self._job, columns)

    def _add(self, batch: pa.Table, prepared: _Prepared) -> None:
        """Adds a batch's gradient to the sum, and sets its examples' log-probs and entropy."""
        self._passes.prepare_for(prepared.samples)
        batches_before = len(self._added)
        backwards = self._passes.accumulate(prepared.examples, 1, "own", start_over=self.drop)
        if len(self._added) == batches_before:
            self._added.append(_Added(_fingerprint(batch), backwards, prepared.groups))
        else:
            # Memory ran out, which has cost the earlier batches' gradient.
            self.drop()

    def _batches_of(self, rollouts: pa.Table) -> list[pa.Table]:
        """Cuts a step, whose rollouts are in order, into the batches that it came in."""
        numbers = [self._job.batch_with(group) for group in rollouts["group"].to_pylist()]
        _, starts, sizes = np.unique(numbers, return_index=True, return_counts=True)
        return [rollouts.slice(start, size) for start, size in zip(starts, sizes, strict=True)]


def _with_stand_ins(batch: pa.Table) -> pa.Table:
    """Adds the columns that a sample must have, with values that the forward pass replaces."""
    if "sampler_logprobs" in batch.column_names:
        stand_in = batch["sampler_logprobs"]
    else:
        stand_in = column_of(map(np.zeros, lengths_of(batch["response_ids"])), TOKEN_VALUES)
    return batch.append_column("logprobs", stand_in).append_column("entropy", stand_in)


def _fingerprint(batch: pa.Table) -> bytes:
    """Hashes all of a batch that its gradient depends on."""
    rows = batch.select(["step", "group", "reward", "finish_reason"]).to_pylist()
    digest = xxhash.xxh3_128(repr(rows).encode())
    per_token = ("prompt_ids", "response_ids", "sampler_logprobs", "action_mask")
    for column in filter(batch.column_names.__contains__, per_token):
        for array in arrays_of(batch[column]):
            digest.update(array.tobytes())
    for tokens in tokens_of(batch):
        for start, prompt_ids in tokens.later:
            digest.update(str(start).encode() + prompt_ids.tobytes())
    return digest.digest()
