"""Attention over a tree's segments in one call of FlashAttention, which torch has for CUDA.

A segment's queries are its own nodes, and its keys are its whole path. FlashAttention lines up the
last query with the last key, so its causal mask is exactly the tree's.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.models.fast_path.kernels.block import Block, Gradients, Scoring
from rollq.pipeline.models.fast_path.tree import PrefixTree, Segment

DEVICE_TYPES = ("cuda",)
HEAD_SIZES = range(8, 257, 8)
# Each segment gets its own copy of a shared prompt's keys, and the backward pass a gradient of that
# for each query head. So many take about 3 GB at 8B weights, and more go into a further call.
KEYS_PER_CALL = 2**17
# The backward pass also takes 128 rows of float32 queries for each segment, however short it is.
# So many take 1 GB at 8B weights.
SEGMENTS_PER_CALL = 512


def fused_blocks(tree: PrefixTree, window: int | None, device: torch.device) -> list[Block]:
    """Returns a block of all segments, or several if one call would take too much memory."""
    calls: list[list[Segment]] = [[]]
    keys = 0
    for start, stop, path in tree.segments:
        seen = path[-(stop - start + window - 1) :] if window else path
        has_too_many_keys = keys > 0 and keys + len(seen) > KEYS_PER_CALL
        if has_too_many_keys or len(calls[-1]) == SEGMENTS_PER_CALL:
            calls.append([])
            keys = 0
        calls[-1].append(Segment(start, stop, seen))
        keys += len(seen)
    return [FusedBlock(segments, device) for segments in calls]


class FusedBlock(Block):
    """Consecutive segments, for the two operators behind torch's `varlen_attn`.

    `varlen_attn` itself would keep every segment's copy of the keys for the backward pass, and
    cannot be given a logsumexp that includes a sink.
    """

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        keys = np.concatenate([segment.path for segment in segments])
        super().__init__(segments[0].start, segments[-1].stop, keys, device)
        query_counts = [segment.stop - segment.start for segment in segments]
        key_counts = [len(segment.path) for segment in segments]
        self._segments = {
            "cum_seq_q": _offsets(query_counts, device),
            "cum_seq_k": _offsets(key_counts, device),
            # An upper bound is enough, and 1 would select a variant that is meant for decoding.
            "max_q": max(2, *query_counts),
            "max_k": max(2, *key_counts),
        }

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward.default(
            q, k, v, return_debug_mask=False, **self._arguments(scoring)
        )
        return output, logsumexp

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        scoring: Scoring,
    ) -> Gradients:
        # Only dropout reads these two.
        rng_state = torch.zeros(2, dtype=torch.uint64, device=q.device)
        unused = torch.empty(0, device=q.device)
        gradients: Gradients = torch.ops.aten._flash_attention_backward.default(
            *(grad, q, k, v, output, logsumexp.contiguous()),
            rng_state=rng_state,
            unused=unused,
            **self._arguments(scoring),
        )
        return gradients

    def _arguments(self, scoring: Scoring) -> dict[str, Any]:
        """Returns the arguments that both operators take, as `varlen_attn` would set them."""
        return self._segments | {
            "dropout_p": 0.0,
            "is_causal": not scoring.window,
            "scale": scoring.scale,
            # The keys before and after the query's own, where -1 stands for all.
            "window_size_left": scoring.window - 1 if scoring.window else -1,
            "window_size_right": 0,
        }


def _offsets(counts: list[int], device: torch.device) -> Tensor:
    """Returns where each segment starts, and where the last one ends."""
    return torch.from_numpy(np.cumsum([0, *counts], dtype=np.int32)).to(device)
