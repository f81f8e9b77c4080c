"""Sends JSON and tensors between ranks. torch's own ways of sending objects would pickle."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollq.pipeline.models.devices import find_device


def from_rank(source: int, payload: bytes) -> bytes:
    """Returns, on every rank, the payload that rank `source` passed."""
    size = torch.tensor(len(payload), device=find_device())
    dist.broadcast(size, source)
    if dist.get_rank() == source:
        data = torch.frombuffer(bytearray(payload), dtype=torch.uint8).to(find_device())
    else:
        data = torch.empty(int(size), dtype=torch.uint8, device=find_device())
    dist.broadcast(data, source)
    return data.cpu().numpy().tobytes()


def from_first(value: Any) -> Any:
    """Returns, on every rank, the first rank's value as JSON gives it back."""
    return json.loads(from_rank(0, json.dumps(value).encode()))


def from_all(values: list[Any]) -> list[Any]:
    """Returns, on every rank, all the ranks' lists joined in the order of the ranks."""
    payload = json.dumps(values).encode()
    joined = []
    for rank in range(dist.get_world_size()):
        joined += json.loads(from_rank(rank, payload))
    return joined


def tensors_from_first(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields the first rank's tensors on every rank, one at a time, so that none has them all."""
    remaining = iter(named)
    while True:
        # A name of None tells the other ranks that there are no more.
        name, tensor = next(remaining, (None, torch.empty(0)))
        dtype_name = str(tensor.dtype).removeprefix("torch.")
        name, shape, dtype_name = from_first([name, tensor.shape, dtype_name])
        if name is None:
            return
        if dist.get_rank() != 0:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype_name))
        tensor = tensor.to(find_device())
        dist.broadcast(tensor, 0)
        yield name, tensor
