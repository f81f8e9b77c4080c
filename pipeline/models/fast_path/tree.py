"""Merges sequences into a prefix tree, so that a shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollq.pipeline.models.tokens import shared_prefix, sort_key

Indices = NDArray[np.int64]


class Segment(NamedTuple):
    """The nodes that one sequence adds to a tree, from `start` up to `stop`, which end its path."""

    start: int
    stop: int
    path: Indices


@dataclass(frozen=True)
class PrefixTree:
    """Sequences merged into a tree, with a node for each distinct prefix.

    Nodes are in depth-first order: j is i or an ancestor of it when j <= i < subtree_ends[j].
    """

    # For each node: its token, its position in a sequence, and the first node after its subtree.
    tokens: Indices
    positions: Indices
    subtree_ends: Indices
    # For each sequence, the node of each of its tokens.
    paths: list[Indices]
    # In the order of their nodes. A sequence that adds no node, such as a duplicate, has none.
    segments: list[Segment]


def build_tree(sequences: Sequence[ArrayLike]) -> PrefixTree:
    arrays = [np.asarray(sequence, dtype=np.int32) for sequence in sequences]
    tokens = []
    positions = []
    segments = []
    size = 0
    subtree_ends = np.zeros(sum(map(len, arrays)), dtype=np.int64)
    path: Indices = np.zeros(0, dtype=np.int64)
    paths = [path] * len(arrays)
    previous = arrays[0][:0]
    # In sorted order, no earlier sequence shares more with this one than the previous does.
    for index in sorted(range(len(arrays)), key=lambda index: sort_key(arrays[index])):
        sequence = arrays[index]
        shared = shared_prefix(previous, sequence)
        new_nodes = np.arange(size, size + len(sequence) - shared)
        size += len(new_nodes)
        path = np.concatenate([path[:shared], new_nodes])
        paths[index] = path
        if len(new_nodes):
            segments.append(Segment(size - len(new_nodes), size, path))
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        subtree_ends[path] = size
        previous = sequence
    all_tokens = np.concatenate(tokens, dtype=np.int64)
    return PrefixTree(all_tokens, np.concatenate(positions), subtree_ends[:size], paths, segments)
