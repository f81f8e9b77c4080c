"""Attention over a tree on the CPU kernel behind torch's `scaled_dot_product_attention`.

It is called directly, because only then does it return and take the logsumexp.
"""

from typing import Any

import torch
from torch import Tensor

from rollq.pipeline.models.fast_path.kernels.block import Block, Gradients, Scoring
from rollq.pipeline.models.fast_path.kernels.masked import MaskedBlock, node_table
from rollq.pipeline.models.fast_path.tree import PrefixTree, Segment

# Shorter segments share a block, as calls of their own would cost more than a mask does.
LONG_SEGMENT = 128


def cpu_blocks(tree: PrefixTree, window: int | None, device: torch.device) -> list[Block]:
    """Returns a block for each long segment that needs no mask, and masked ones for the rest."""
    nodes = node_table(tree, device)
    blocks = []
    covered = 0
    for segment in tree.segments:
        is_long = segment.stop - segment.start >= LONG_SEGMENT
        if is_long and (not window or len(segment.path) <= window):
            blocks += CpuMaskedBlock.cover(tree, covered, segment.start, window, nodes)
            blocks.append(CpuSegmentBlock(segment, device))
            covered = segment.stop
    return blocks + CpuMaskedBlock.cover(tree, covered, len(tree.tokens), window, nodes)


class CpuMaskedBlock(MaskedBlock):
    """A masked block on the CPU kernel, which is faster but has no soft cap."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        return _forward(q, k, v, **self._arguments(scoring))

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
        return _backward(grad, q, k, v, output, logsumexp, **self._arguments(scoring))

    def _arguments(self, scoring: Scoring) -> dict[str, Any]:
        mask = torch.where(self.hidden(scoring.window), -torch.inf, 0.0).float()
        return {"is_causal": False, "attn_mask": mask, "scale": scoring.scale}


class CpuSegmentBlock(Block):
    """One segment, with a causal call for its own nodes and an unmasked one for its prefix.

    One call will not do, since this kernel lines up the first query with the first key.
    """

    def __init__(self, segment: Segment, device: torch.device) -> None:
        super().__init__(segment.start, segment.stop, segment.path, device)
        shared = len(segment.path) - (segment.stop - segment.start)
        self._prefix = slice(0, shared) if shared else None
        self._own = slice(shared, None)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        own, prefix, scale = self._own, self._prefix, scoring.scale
        output, logsumexp = _forward(q, k[own], v[own], is_causal=True, scale=scale)
        if prefix is None:
            return output, logsumexp
        prefix_output, prefix_logsumexp = _forward(q, k[prefix], v[prefix], scale=scale)
        prefix_share = (prefix_logsumexp - logsumexp).sigmoid().T[..., None]
        merged = output.float().lerp(prefix_output.float(), prefix_share)
        return merged.to(q.dtype), torch.logaddexp(logsumexp, prefix_logsumexp)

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
        def through(keys: slice, is_causal: bool) -> Gradients:
            tensors = (grad, q, k[keys], v[keys], output, logsumexp)
            return _backward(*tensors, is_causal=is_causal, scale=scoring.scale)

        own_q, own_k, own_v = through(self._own, is_causal=True)
        if self._prefix is None:
            return own_q, own_k, own_v
        prefix_q, prefix_k, prefix_v = through(self._prefix, is_causal=False)
        return prefix_q + own_q, torch.cat([prefix_k, own_k]), torch.cat([prefix_v, own_v])


def _forward(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
    output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        *_as_batch(q, k, v), **arguments
    )
    return output[0].transpose(0, 1), logsumexp[0]


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    **arguments: Any,
) -> Gradients:
    gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *_as_batch(grad, q, k, v, output), logsumexp[None], dropout_p=0.0, **arguments
    )
    grad_q, grad_k, grad_v = (gradient[0].transpose(0, 1) for gradient in gradients)
    return grad_q, grad_k, grad_v


def _as_batch(*tensors: Tensor) -> list[Tensor]:
    """Views each [nodes, heads, dim] as [1, heads, nodes, dim]."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]
