"""Runs a policy over any number of rollouts, without gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.tokens import Tokens, sort_key
from rollq.pipeline.system.memory import Budget, in_micro_batches

# From rollouts to [response tokens, ...], rollout after rollout.
Compute = Callable[[Sequence[Tokens]], Tensor]


def per_token(
    compute: Compute, rollouts: Sequence[Tokens], policy: Policy, budget: Budget
) -> list[Tensor]:
    """Runs `compute` in micro-batches that fit the budget, and returns each rollout's rows."""

    def in_parts(ordered: Sequence[Tokens]) -> Tensor:
        return torch.cat(in_micro_batches(compute, ordered, budget, policy.added_tokens))

    return by_rollout(in_parts, rollouts)


@torch.no_grad()
def by_rollout(compute: Compute, rollouts: Sequence[Tokens]) -> list[Tensor]:
    """Runs `compute` on all the rollouts, and returns each one's rows, in the order given.

    `compute` gets them sorted, so that common prefixes lie side by side.
    """
    order = sorted(range(len(rollouts)), key=lambda index: sort_key(rollouts[index].input_ids))
    ordered = [rollouts[index] for index in order]
    lengths = [len(rollout.response_ids) for rollout in ordered]
    rows = compute(ordered).cpu().split(lengths)
    rows_by_index = dict(zip(order, rows, strict=True))
    return [rows_by_index[index] for index in range(len(rollouts))]
