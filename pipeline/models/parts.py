"""Runs an episode in parts if its segments have so little in common that it might not fit whole.

An agent with a sliding window, or with the time in its system prompt, has such episodes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollq.pipeline.models.devices import resolve_micro_batch_tokens
from rollq.pipeline.models.tokens import Tokens, all_segments

# Rollouts or segments that run in one forward pass.
Part = Sequence[Tokens]
# Tensors with a row for each response token, or None for one that was not asked for.
Columns = tuple[Tensor | None, ...]
AddedTokens = Callable[[Tokens | None, Tokens], int]

# How many times its longest prompt and its response an episode may cost in one pass. A template
# that drops reasoning makes it cost about once that.
SLACK = 1.5


def parts_of(rollouts: Sequence[Tokens], added_tokens: AddedTokens) -> list[Part]:
    """Returns the rollouts as one part, or if one is too large their segments as several."""
    rewritten = [rollout for rollout in rollouts if rollout.later]
    limit = max([resolve_micro_batch_tokens("auto"), *map(_allowance, rewritten)])
    if all(added_tokens(None, rollout) <= limit for rollout in rewritten):
        return [rollouts]
    first, *others = all_segments(rollouts)
    parts = [[first]]
    tokens = added_tokens(None, first)
    for segment in others:
        tokens += added_tokens(parts[-1][-1], segment)
        if tokens > limit:
            parts.append([])
            tokens = added_tokens(None, segment)
        parts[-1].append(segment)
    return list(parts)


def in_parts(compute: Callable[[Part], Columns], parts: Sequence[Part]) -> Columns:
    """Joins what `compute` gives for each part. Only one's activations are in memory at a time."""
    if len(parts) == 1:
        return compute(parts[0])
    results = [_without_activations(compute, part) for part in parts]
    by_column = zip(*results, strict=True)
    return tuple(None if pieces[0] is None else torch.cat(pieces) for pieces in by_column)


def _without_activations(compute: Callable[[Part], Columns], part: Part) -> Columns:
    """Computes a part now, and again in the backward pass."""
    if not torch.is_grad_enabled():
        return compute(part)
    # The reentrant kind also frees what the output head keeps for itself, and needs such an input.
    with_gradient = torch.zeros((), requires_grad=True)
    columns: Columns = checkpoint(
        lambda _: compute(part), with_gradient, use_reentrant=True, preserve_rng_state=False
    )
    return columns


def _allowance(episode: Tokens) -> int:
    longest_prompt = max(len(segment.prompt_ids) for segment in episode.segments)
    return round(SLACK * (longest_prompt + len(episode.response_ids)))
