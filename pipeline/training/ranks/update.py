"""The update stage on one of several ranks: each sees the whole step, and runs its share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rollq.pipeline.algorithms.samples import Sample
from rollq.pipeline.models.per_token import Compute, by_rollout
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.stages.update import Backward, UpdateStage
from rollq.pipeline.system.memory import Cost, Item, is_out_of_memory
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.training.ranks.collectives import from_all
from rollq.pipeline.training.ranks.sharded_policy import FILLER
from rollq.pipeline.training.ranks.shares import share_out


class TooManyTokens(Exception):
    """A micro-batch of so many tokens did not fit in a rank's memory.

    No rank can try it again by itself, as the others are halfway through theirs.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class ShardedUpdate(UpdateStage):
    """The update stage of one rank, which runs the model on that rank's share of the work."""

    def _per_token(self, compute: Compute, samples: Sequence[Sample]) -> list[Tensor]:
        def on_all_ranks(ordered: Sequence[Tokens]) -> Tensor:
            parts = self._shared_out(
                lambda some: compute(some).tolist(),
                lambda: compute(FILLER),
                ordered,
                self._policy.added_tokens,
            )
            return torch.tensor(list(itertools.chain(*parts)))

        return by_rollout(on_all_ranks, [sample.tokens for sample in samples])

    def _accumulate(
        self, examples: Sequence[list[Sample]], denominator: float, *, rebase: bool
    ) -> list[Backward]:
        def run_micro_batch(some: Sequence[list[Sample]]) -> tuple[Backward, list[list[float]]]:
            backward = self._backward(some, denominator, rebase=rebase)
            rebased = itertools.chain(*some) if rebase else ()
            return backward, [sample.logprobs.tolist() for sample in rebased]

        def run_filler() -> None:
            logprobs = self._policy.score(FILLER, temperature=1.0).logprobs
            (0 * logprobs.sum()).backward()

        results = self._shared_out(run_micro_batch, run_filler, examples, self._added_tokens)
        if rebase:
            # Each rank has rebased only its own share, but may be given any sample in a later pass.
            rows = [row for _, rebased_rows in results for row in rebased_rows]
            for sample, row in zip(itertools.chain(*examples), rows, strict=True):
                sample.rebase(np.array(row))
        self._sum_value_head_gradients()
        return [Backward(*fields) for fields, _ in results]

    def _sum_value_head_gradients(self) -> None:
        """Adds up the ranks' gradients of the value head, which is too small to shard."""
        if self.value_head is None:
            return
        for parameter in self.value_head.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)

    def _shared_out(
        self,
        work: Callable[[Sequence[Item]], Any],
        fill: Callable[[], object],
        items: Sequence[Item],
        cost: Cost[Item],
    ) -> list[Any]:
        """Runs `work` on this rank's micro-batches, and `fill` in place of an empty one.

        Returns the results of all ranks, in the items' order, as JSON gives them back.
        """
        shares = share_out(items, dist.get_world_size(), self._budget.size, cost)
        results = []
        for some, tokens in shares[dist.get_rank()]:
            try:
                if some:
                    results.append(work(some))
                else:
                    fill()
            except Exception as error:
                if not (some and is_out_of_memory(error)):
                    raise
                if len(some) == 1:
                    raise self._budget.refusal() from error
                raise TooManyTokens(tokens) from error
            note_progress()
        return from_all(results)
