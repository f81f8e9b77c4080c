"""Attention over a prefix tree, with memory that is linear in its size on every device."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from rollq.pipeline.models.fast_path.kernels.block import Block, Scoring
from rollq.pipeline.models.fast_path.kernels.cpu import cpu_blocks
from rollq.pipeline.models.fast_path.kernels.fused import fused_blocks
from rollq.pipeline.models.fast_path.kernels.masked import masked_blocks
from rollq.pipeline.models.fast_path.tree import PrefixTree

# Cuts a tree into blocks, for the layers with a sliding window or with none.
Kernel = Callable[[PrefixTree, int | None, torch.device], list[Block]]


class TreeLayout:
    """The `Layout` of a prefix tree, in which each node sees itself and its ancestors."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, fused_head_sizes: Collection[int] = ()
    ) -> None:
        self._tree = tree
        self._device = device
        self._fused_head_sizes = fused_head_sizes
        # By kernel and sliding window. The layers with the same of both share their blocks.
        self._blocks: dict[tuple[Kernel, int | None], list[Block]] = {}

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        kernel = self._kernel(q.shape[-1], scoring)
        kind = (kernel, scoring.window)
        if kind not in self._blocks:
            self._blocks[kind] = kernel(self._tree, scoring.window, self._device)
        return _attend_in_blocks(q, k, v, sinks, self._blocks[kind], scoring)

    def _kernel(self, head_size: int, scoring: Scoring) -> Kernel:
        if scoring.softcap:
            return masked_blocks
        if head_size in self._fused_head_sizes:
            return fused_blocks
        return cpu_blocks if self._device.type == "cpu" else masked_blocks


class _Attention(torch.autograd.Function):
    """Runs blocks one after another, and keeps only tensors with a row for each node.

    The backward pass gathers each block's keys again, so a shared prefix is kept once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        blocks: list[Block],
        scoring: Scoring,
    ) -> Tensor:
        # The kernels choose the precision of each product themselves.
        with torch.autocast(q.device.type, enabled=False):
            results = [
                block.forward(q[block.queries], block.at_keys(k), block.at_keys(v), scoring)
                for block in blocks
            ]
        output = _join([output for output, _ in results], dim=0)
        logsumexp = _join([logsumexp for _, logsumexp in results], dim=1)
        if sinks is not None:
            sink_scores = sinks.float()[:, None]
            share_of_keys = (logsumexp - sink_scores).sigmoid()
            output.mul_(share_of_keys.T[..., None])
            logsumexp = torch.logaddexp(logsumexp, sink_scores)
        ctx.save_for_backward(q, k, v, sinks, output, logsumexp)
        ctx.blocks = blocks
        ctx.scoring = scoring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, logsumexp = ctx.saved_tensors
        grad = grad.contiguous()
        grad_queries = []
        # In float32, since every rollout of a group adds to its prompt's.
        grad_k = torch.zeros_like(k, dtype=torch.float32)
        grad_v = torch.zeros_like(v, dtype=torch.float32)
        with torch.autocast(q.device.type, enabled=False):
            for block in ctx.blocks:
                rows = block.queries
                inputs = (q[rows], block.at_keys(k), block.at_keys(v))
                results = (output[rows], logsumexp[:, rows])
                of_q, of_k, of_v = block.backward(grad[rows], *inputs, *results, ctx.scoring)
                grad_queries.append(of_q)
                block.add_at_keys(grad_k, of_k)
                block.add_at_keys(grad_v, of_v)
        grad_sinks = None
        if sinks is not None and sinks.requires_grad:
            share_of_sink = (sinks.float()[:, None] - logsumexp).exp()
            mean_grad_weight = (grad.float() * output).sum(-1).T
            grad_sinks = -(share_of_sink * mean_grad_weight).sum(-1)
        return _join(grad_queries, dim=0), grad_k, grad_v, grad_sinks, None, None


_attend_in_blocks: Callable[..., Tensor] = _Attention.apply


def _join(parts: list[Tensor], dim: int) -> Tensor:
    """Concatenates tensors, with no copy of a single one that is contiguous."""
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)
