"""A block of a tree's queries with the keys that they see, which is what a kernel works on."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.models.fast_path.tree import Indices

Gradients = tuple[Tensor, Tensor, Tensor]


class Scoring(NamedTuple):
    """How a layer scores a key for a query."""

    scale: float
    # How many keys a query sees at most, its own included.
    window: int | None = None
    softcap: float | None = None

    def scores(self, products: Tensor) -> Tensor:
        """Turns the products of queries and keys into scores, in place."""
        if self.softcap:
            return products.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return products.mul_(self.scale)


class Block(ABC):
    """Consecutive nodes as queries, and the nodes of their keys.

    Queries, keys, values and outputs are [nodes, heads, dim]. The logsumexp of each query's scores
    is [heads, nodes], in float32.
    """

    def __init__(self, start: int, stop: int, keys: Indices, device: torch.device) -> None:
        self.queries = slice(start, stop)
        consecutive = bool((np.diff(keys) == 1).all())
        # A slice where one will do, as it needs no copy of the keys.
        self._keys: slice | Tensor = (
            slice(int(keys[0]), int(keys[-1]) + 1)
            if consecutive
            else torch.from_numpy(keys).to(device)
        )

    def at_keys(self, nodes: Tensor) -> Tensor:
        """Picks the rows of the block's keys from a tensor with a row for each node."""
        if isinstance(self._keys, slice):
            return nodes[self._keys]
        return nodes.index_select(0, self._keys)

    def add_at_keys(self, nodes: Tensor, rows: Tensor) -> None:
        """Adds a row for each of the block's keys to a tensor with a row for each node."""
        if isinstance(self._keys, slice):
            nodes[self._keys].add_(rows)
        else:
            nodes.index_add_(0, self._keys, rows.to(nodes.dtype))

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Returns the output and the logsumexp."""

    @abstractmethod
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
        """Returns the gradients of `q`, `k` and `v`, from that of the output.

        The output and the logsumexp may include more than these keys, such as a sink.
        """
