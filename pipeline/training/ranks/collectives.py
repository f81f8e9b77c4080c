"""Sends JSON and tensors between ranks. torch's own ways of sending objects would pickle."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rollq.pipeline.models.devices import find_device

Bytes = NDArray[np.uint8]

# NCCL sends only what is on the GPU, which should not need room for a whole step.
BYTES_AT_ONCE = 2**26


def from_rank(source: int, payload: bytes | pa.Buffer) -> Bytes:
    """Returns, on every rank, the payload that rank `source` passed."""
    device = find_device()
    size = torch.tensor(len(payload), device=device)
    dist.broadcast(size, source)
    is_source = dist.get_rank() == source
    data = np.frombuffer(payload, np.uint8) if is_source else np.empty(int(size), np.uint8)
    for start in range(0, len(data), BYTES_AT_ONCE):
        piece = data[start : start + BYTES_AT_ONCE]
        sent = torch.tensor(piece, device=device)
        dist.broadcast(sent, source)
        if not is_source:
            piece[:] = sent.cpu().numpy()
    return data


def from_first(value: Any) -> Any:
    """Returns, on every rank, the first rank's value as JSON gives it back."""
    return json.loads(from_rank(0, json.dumps(value).encode()).tobytes())


def from_all(values: list[Any]) -> list[Any]:
    """Returns, on every rank, all the ranks' lists joined in the order of the ranks."""
    payload = json.dumps(values).encode()
    joined = []
    for rank in range(dist.get_world_size()):
        joined += json.loads(from_rank(rank, payload).tobytes())
    return joined


def largest(count: int) -> int:
    """Returns, on every rank, the largest of the ranks' counts."""
    counts = torch.tensor(count, device=find_device())
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return int(counts)


def ranks_where(condition: bool) -> list[int]:
    """Returns, on every rank, the ranks that passed True."""
    votes = torch.zeros(dist.get_world_size(), device=find_device())
    votes[dist.get_rank()] = condition
    dist.all_reduce(votes)
    return votes.nonzero().flatten().tolist()


def rows_from_all(own_rows: Mapping[int, Tensor], lengths: Sequence[int]) -> Tensor:
    """Returns rows of these lengths end to end, in float32 on the host. Each is from one rank."""
    joined = torch.zeros(sum(lengths), device=find_device())
    places = joined.split(list(lengths))
    for index, row in own_rows.items():
        places[index].copy_(row)
    # The other ranks add zeros, so the sum is exact.
    dist.all_reduce(joined)
    return joined.cpu()
