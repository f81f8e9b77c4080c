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
from rollq.pipeline.models.policy import Tokens
from rollq.pipeline.stages.update import Backward, UpdateStage
from rollq.pipeline.system.memory import Cost, Item, is_out_of_memory
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.training.ranks.collectives import from_all
from rollq.pipeline.training.ranks.sharded_policy import FILLER
from rollq.pipeline.training.ranks.shares import share_out


class TooManyTokens(Exception):
    """No rank can try a micro-batch again by itself, as the others are halfway through theirs."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class ShardedUpdate(UpdateStage):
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
        self, examples: Sequence[list[Sample]], denominator: float, rebase: bool
    ) -> list[Backward]:
        def backward(some: Sequence[list[Sample]]) -> tuple[Backward, list[list[float]]]:
            part = self._backward(some, denominator, rebase)
            return part, [s.logprobs.tolist() for s in itertools.chain(*some) if rebase]

        parts = self._shared_out(
            backward,
            lambda: (0 * self._policy.score(FILLER, 1.0).logprobs.sum()).backward(),
            examples,
            self._added_tokens,
        )
        if rebase:
            rows = [row for _, rebased in parts for row in rebased]
            for sample, row in zip(itertools.chain(*examples), rows, strict=True):
                sample.rebase(np.array(row))
        # The value head is too small to shard, so every rank has all of it.
        for parameter in self.value_head.parameters() if self.value_head else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
        return [Backward(*part) for part, _ in parts]

    def _shared_out(
        self,
        work: Callable[[Sequence[Item]], Any],
        fill: Callable[[], object],
        items: Sequence[Item],
        cost: Cost[Item],
    ) -> list[Any]:
        """The result of every rank's micro-batches, as JSON gives it back, in the items' order."""
        shares, results = share_out(items, dist.get_world_size(), self._budget.size, cost), []
        for some, tokens in shares[dist.get_rank()]:
            try:
                if some:
                    results.append(work(some))
                else:
                    fill()
            except Exception as error:
                if not (some and is_out_of_memory(error)):
                    raise
                raise TooManyTokens(tokens) if len(some) > 1 else self._budget.refusal() from error
            note_progress()
        return from_all(results)
