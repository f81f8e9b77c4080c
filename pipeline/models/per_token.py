"""Runs a policy over any number of rollouts, without gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollq.pipeline.memory import Budget, in_micro_batches
from rollq.pipeline.models.policy import Policy, Tokens


@torch.no_grad()
def per_token(
    compute: Callable[[Sequence[Tokens]], Tensor],
    rollouts: Sequence[Tokens],
    policy: Policy,
    budget: Budget,
) -> list[Tensor]:
    """Each rollout's share of what `compute` gives, whose first dimension is response tokens."""
    # Sorted, so that rollouts with a common prefix land in one micro-batch.
    order = sorted(range(len(rollouts)), key=lambda index: rollouts[index].inputs)
    ordered = [rollouts[index] for index in order]
    parts = in_micro_batches(compute, ordered, budget, policy.added_tokens)
    rows = torch.cat(parts).cpu().split([len(rollout.response) for rollout in ordered])
    placed = dict(zip(order, rows, strict=True))
    return [placed[index] for index in range(len(rollouts))]
