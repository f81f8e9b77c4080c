"""Runs a policy over any number of rollouts, without gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollq.pipeline.models.policy import Policy, Tokens
from rollq.pipeline.system.memory import Budget, in_micro_batches

# Gives a tensor whose first dimension is the rollouts' response tokens.
Compute = Callable[[Sequence[Tokens]], Tensor]


def per_token(
    compute: Compute, rollouts: Sequence[Tokens], policy: Policy, budget: Budget
) -> list[Tensor]:
    def in_parts(ordered: Sequence[Tokens]) -> Tensor:
        return torch.cat(in_micro_batches(compute, ordered, budget, policy.added_tokens))

    return by_rollout(in_parts, rollouts)


@torch.no_grad()
def by_rollout(compute: Compute, rollouts: Sequence[Tokens]) -> list[Tensor]:
    """Each one's share. `compute` gets them sorted, so that common prefixes lie side by side."""
    order = sorted(range(len(rollouts)), key=lambda index: rollouts[index].inputs)
    ordered = [rollouts[index] for index in order]
    rows = compute(ordered).cpu().split([len(rollout.response) for rollout in ordered])
    placed = dict(zip(order, rows, strict=True))
    return [placed[index] for index in range(len(rollouts))]
