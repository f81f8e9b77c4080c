"""Adds an embedding's gradient row by row, where autograd would make one of its full size."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def gradient_by_rows(embedding: nn.Module) -> Iterator[None]:
    """Has a backward pass give only the rows that were looked up, and then adds them to `grad`.

    Meanwhile the lookup reads a twin of the weight. If that is also the output head's, autograd
    would else keep the head's gradient aside for the whole pass, to add the lookup's to it.
    """
    if not isinstance(embedding, nn.Embedding) or not embedding.weight.requires_grad:
        yield
        return
    weight = embedding.weight
    twin = nn.Parameter(weight.detach())
    embedding.weight = twin
    embedding.sparse = True
    try:
        yield
    finally:
        embedding.weight = weight
        embedding.sparse = False
    if twin.grad is None:
        return
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    if twin.grad.is_sparse:
        weight.grad.index_add_(0, twin.grad._indices()[0], twin.grad._values())
    else:
        # The model has also read the weight other than by a lookup.
        weight.grad.add_(twin.grad)
