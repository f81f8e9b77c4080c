"""The passes of training on one of several ranks: each sees every sample, and runs its share."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rollq.pipeline.algorithms.samples import PerToken, Sample, set_scores, widened
from rollq.pipeline.models.per_token import Compute, by_rollout
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.stages.passes import Backward, Example, Old, Passes, Result
from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.training.ranks.collectives import from_all, ranks_where, rows_from_all
from rollq.pipeline.training.ranks.sharded_policy import FILLER, ShardedPolicy
from rollq.pipeline.training.ranks.shares import Share, share_out


class TooManyTokens(Exception):
    """A micro-batch of so many tokens did not fit in a rank's memory.

    No rank can try it again by itself, as the others are halfway through theirs.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class TooManyActivations(Exception):
    """A pass did not fit in a rank's memory, and activation checkpointing has yet to be tried."""


class ShardedPasses(Passes):
    """The `Passes` of one rank, which runs the model on that rank's share of the work."""

    policy: ShardedPolicy

    def per_token(self, compute: Compute, samples: Sequence[Sample]) -> list[Tensor]:
        def on_all_ranks(ordered: Sequence[Tokens]) -> Tensor:
            lengths = [len(rollout.response_ids) for rollout in ordered]
            own_rows: dict[int, Tensor] = {}

            def run_micro_batch(indices: list[int]) -> None:
                computed = compute([ordered[index] for index in indices])
                rows = computed.split([lengths[index] for index in indices])
                own_rows.update(zip(indices, rows, strict=True))

            examples = [[rollout] for rollout in ordered]
            self._run_rounds(examples, run_micro_batch, fill=lambda: compute(FILLER))
            return rows_from_all(own_rows, lengths)

        return by_rollout(on_all_ranks, [sample.tokens for sample in samples])

    def accumulate(
        self,
        examples: Sequence[Example],
        denominator: float,
        old: Old,
        start_over: Callable[[], None],
    ) -> list[Backward]:
        own_backwards = super().accumulate(examples, denominator, old, start_over)
        self._sum_value_head_gradients()
        return [Backward(*fields) for fields in from_all(own_backwards)]

    def _needs_checkpointing(self, samples: Sequence[Sample]) -> bool:
        # Their devices may differ in size.
        return bool(ranks_where(super()._needs_checkpointing(samples)))

    def _run(
        self,
        work: Callable[[Sequence[Sample]], Result],
        examples: Sequence[Example],
        old: Old,
        start_over: Callable[[], None] | None,
    ) -> list[Result]:
        """Calls `work` on each of this rank's micro-batches, and returns those results alone."""
        if not examples:
            return []
        results = []
        own_indices = set()

        def run_micro_batch(indices: list[int]) -> None:
            results.append(work([sample for index in indices for sample in examples[index]]))
            own_indices.update(indices)

        def run_filler() -> None:
            logprobs = self.policy.score(FILLER, temperature=1.0).logprobs
            if torch.is_grad_enabled():
                (0 * logprobs.sum()).backward()

        rollouts = [[sample.tokens for sample in example] for example in examples]
        self._run_rounds(rollouts, run_micro_batch, run_filler)
        if old != "given":
            _exchange_scores(examples, own_indices, old)
        return results

    def _sum_value_head_gradients(self) -> None:
        """Adds up the ranks' gradients of the value head, which is too small to shard."""
        if self._value_head is None:
            return
        for parameter in self._value_head.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)

    def _run_rounds(
        self,
        examples: Sequence[Sequence[Tokens]],
        work: Callable[[list[int]], None],
        fill: Callable[[], object],
    ) -> None:
        """Runs `work` on the indices of each of this rank's micro-batches, or `fill` if empty."""
        policy = self.policy
        # There the ranks wait for each other at every rollout, so each is a round's share.
        limit = 0 if policy.runs_one_at_a_time else self.budget.size
        ranks = dist.get_world_size()
        for shares in share_out(examples, ranks, limit, policy.added_tokens, policy.width):
            share = shares[dist.get_rank()]
            try:
                if share.indices:
                    work(share.indices)
                else:
                    fill()
            except Exception as error:
                if not (share.indices and is_out_of_memory(error)):
                    raise
                raise self._remedy(share) from error
            note_progress()

    def _remedy(self, share: Share) -> Exception:
        """Returns the error that tells the worker what to do about a share that did not fit."""
        # A pass without gradients keeps no activations.
        if torch.is_grad_enabled() and self.checkpointing.can_turn_on:
            return TooManyActivations()
        if len(share.indices) == 1:
            return self.budget.refusal()
        return TooManyTokens(share.tokens)


def _exchange_scores(examples: Sequence[Example], own_indices: set[int], old: Old) -> None:
    """Gives the examples that other ranks have run the scores that those have set."""
    samples = list(itertools.chain(*examples))
    is_own = [index in own_indices for index, example in enumerate(examples) for _ in example]
    lengths = [len(sample.tokens.response_ids) for sample in samples]

    def from_all_ranks(name: str) -> list[PerToken]:
        own_rows = {
            place: torch.tensor(widened(sample, name), dtype=torch.float32)
            for place, sample in enumerate(samples)
            if is_own[place]
        }
        return [row.numpy() for row in rows_from_all(own_rows, lengths).split(lengths)]

    logprobs = from_all_ranks("logprobs")
    if old == "rebased":
        for sample, row in zip(samples, logprobs, strict=True):
            sample.rebase(row)
        return
    for sample, row, entropy in zip(samples, logprobs, from_all_ranks("entropy"), strict=True):
        set_scores(sample, row, entropy)
