"""The embedding's gradient by rows, against autograd's own."""

import contextlib

import pytest
import torch
from torch import nn

from rollq.pipeline.models.fast_path.embedding import gradient_by_rows
from tests.devices import relative_error

IDS = torch.tensor([3, 1, 3, 0])
USES = {
    "lookup": lambda embedding: embedding(IDS),
    "weight": lambda embedding: embedding.weight[2],
    "both": lambda embedding: embedding(IDS) @ embedding.weight.T,
}


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embeddings_gradient_by_rows_is_autograds_own(device, is_tied):
    torch.manual_seed(0)
    embedding = nn.Embedding(9, 4, padding_idx=2).to(device.type)
    weight = embedding.weight
    head = weight if is_tied else torch.randn_like(weight)
    ids = torch.tensor([[1, 2, 7, 1, 1]], device=device.type)

    def loss():
        return (embedding(ids) @ head.T).square().sum()

    (expected,) = torch.autograd.grad(loss(), weight)
    for _ in range(2):
        with gradient_by_rows(embedding):
            loss().backward()
    assert embedding.weight is weight
    assert relative_error([weight.grad], [2 * expected]) < 1e-6


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_gradient_is_autograds_however_the_model_reads_the_weight(use):
    def gradient_of_two_passes(around):
        torch.manual_seed(0)
        embedding = nn.Embedding(5, 3)
        for _ in range(2):
            with around(embedding):
                use(embedding).square().sum().backward()
        return embedding.weight.grad

    expected = gradient_of_two_passes(contextlib.nullcontext)
    torch.testing.assert_close(gradient_of_two_passes(gradient_by_rows), expected)
