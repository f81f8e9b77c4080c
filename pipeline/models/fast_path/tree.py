"""Merges sequences into a prefix tree, so that a shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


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


def build_tree(sequences: Sequence[list[int]]) -> PrefixTree:
    tokens: list[int] = []
    positions: list[int] = []
    subtree_ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
    path: Indices = np.zeros(0, dtype=np.int64)
    paths = [path] * len(sequences)
    previous: list[int] = []
    # In sorted order, no earlier sequence shares more with this one than the previous does.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_prefix(previous, sequence)
        new_nodes = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
        path = np.concatenate([path[:shared], new_nodes])
        paths[index] = path
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        subtree_ends[path] = len(tokens)
        previous = sequence
    return PrefixTree(np.array(tokens), np.array(positions), subtree_ends[: len(tokens)], paths)


def shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Counts the tokens at the start that two sequences have in common."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
