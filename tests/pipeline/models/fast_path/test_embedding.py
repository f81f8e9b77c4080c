"""The embedding's gradient by rows, against autograd's own."""

import pytest
import torch
from torch import nn

from rollq.pipeline.models.fast_path.embedding import gradient_by_rows
from tests.devices import relative_error


@pytest.mark.parametrize("use", ["lookup", "tied head", "weight", "lookup and weight"])
def test_an_embeddings_gradient_by_rows_is_autograds_own(device, use):
    torch.manual_seed(0)
    embedding = nn.Embedding(9, 4, padding_idx=2).to(device.type)
    weight = embedding.weight
    other_head = torch.randn_like(weight)
    ids = torch.tensor([[1, 2, 7, 1, 1]], device=device.type)
    # A tied head keeps the weight that it was given. `embedding.weight` is read during the pass.
    forward = {
        "lookup": lambda: embedding(ids) @ other_head.T,
        "tied head": lambda: embedding(ids) @ weight.T,
        "weight": lambda: embedding.weight[3],
        "lookup and weight": lambda: embedding(ids) @ embedding.weight.T,
    }[use]

    (expected,) = torch.autograd.grad(forward().square().sum(), weight)
    for _ in range(2):
        with gradient_by_rows(embedding):
            forward().square().sum().backward()
    assert embedding.weight is weight
    assert relative_error([weight.grad], [2 * expected]) < 1e-6
    torch.testing.assert_close(weight.grad, 2 * expected)
