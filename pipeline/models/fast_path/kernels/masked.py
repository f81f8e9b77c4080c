"""Attention for a few queries at a time under a mask, in plain tensor operations on any device."""

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.models.fast_path.kernels.block import Block, Gradients, Scoring
from rollq.pipeline.models.fast_path.tree import PrefixTree

# More would waste work on short rollouts, which do not see each other's keys.
QUERIES_PER_BLOCK = 192


class MaskedBlock(Block):
    """Any consecutive nodes, whose keys are their ancestors and themselves.

    Its mask and its scores are made anew for each call. Kept for all blocks, they would grow with
    the square of the length.
    """

    def __init__(
        self, tree: PrefixTree, start: int, stop: int, window: int | None, nodes: Tensor
    ) -> None:
        # An ancestor from before the block is an ancestor of the block's first node too.
        ancestors = np.flatnonzero(tree.subtree_ends[:start] > start)
        if window:
            first_position_seen = tree.positions[start:stop].min() - window + 1
            ancestors = ancestors[max(0, first_position_seen) :]
        keys = np.concatenate([ancestors, np.arange(start, stop)])
        super().__init__(start, stop, keys, nodes.device)
        self._nodes = nodes

    @classmethod
    def cover(
        cls, tree: PrefixTree, start: int, stop: int, window: int | None, nodes: Tensor
    ) -> list[Block]:
        """Cuts consecutive nodes into blocks. `nodes` is the tree's `node_table`."""
        return [
            cls(tree, first, min(first + QUERIES_PER_BLOCK, stop), window, nodes)
            for first in range(start, stop, QUERIES_PER_BLOCK)
        ]

    def hidden(self, window: int | None) -> Tensor:
        """Returns which keys each query does not see, [queries, keys]."""
        query, query_position, _ = self._nodes[self.queries, None].unbind(-1)
        key, key_position, subtree_end = self.at_keys(self._nodes).T.contiguous()
        # A query sees the keys in whose subtree it lies.
        hidden: Tensor = (query < key) | (query >= subtree_end)
        if window:
            hidden |= key_position <= query_position - window
        return hidden

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        queries = _by_key_head(q, k.shape[1])
        keys, values = k.transpose(0, 1), v.transpose(0, 1)
        scores = self._mask(scoring.scores(queries.float() @ keys.float().mT), scoring)
        logsumexp = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(logsumexp).exp_()
        return _by_query(weights.to(v.dtype) @ values, len(q)), logsumexp.view(-1, len(q))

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
        key_heads = k.shape[1]
        queries, grads, outputs = (_by_key_head(each, key_heads) for each in (q, grad, output))
        keys, values = k.transpose(0, 1), v.transpose(0, 1)
        scores = scoring.scores(queries.float() @ keys.float().mT)
        weights = self._mask(scores - logsumexp.reshape(key_heads, -1, 1), scoring).exp_()
        grad_values = weights.to(v.dtype).mT @ grads

        grad_weights = grads.float() @ values.float().mT
        mean_grad_weight = (grads.float() * outputs).sum(-1, keepdim=True)
        grad_scores = grad_weights.sub_(mean_grad_weight).mul_(weights)
        if scoring.softcap:
            squared_tanh = scores.div_(scoring.softcap).square_()
            grad_scores.addcmul_(grad_scores, squared_tanh, value=-1)
        grad_products = grad_scores.mul_(scoring.scale).to(q.dtype)
        grad_queries = grad_products @ keys
        grad_keys = grad_products.mT @ queries
        return (
            _by_query(grad_queries, len(q)),
            grad_keys.transpose(0, 1),
            grad_values.transpose(0, 1),
        )

    def _mask(self, scores: Tensor, scoring: Scoring) -> Tensor:
        """Sets the scores of hidden keys to -inf, in place."""
        hidden = self.hidden(scoring.window)
        scores.view(-1, *hidden.shape).masked_fill_(hidden, -torch.inf)
        return scores


def node_table(tree: PrefixTree, device: torch.device) -> Tensor:
    """Returns each node's index, position and end of subtree, [nodes, 3]."""
    columns = [np.arange(len(tree.tokens)), tree.positions, tree.subtree_ends]
    return torch.from_numpy(np.stack(columns, axis=1, dtype=np.int32)).to(device)


def masked_blocks(tree: PrefixTree, window: int | None, device: torch.device) -> list[Block]:
    return MaskedBlock.cover(tree, 0, len(tree.tokens), window, node_table(tree, device))


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """Turns [queries, heads, dim] into [key heads, the queries of each of its heads, dim].

    So the query heads that share a key head need no copy of it.
    """
    return tensor.transpose(0, 1).reshape(key_heads, -1, tensor.shape[-1])


def _by_query(tensor: Tensor, queries: int) -> Tensor:
    """Undoes `_by_key_head`."""
    return tensor.view(-1, queries, tensor.shape[-1]).transpose(0, 1)
