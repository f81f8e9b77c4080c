"""Sends JSON and tensors between ranks. torch's own ways of sending objects would pickle."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollq.pipeline.models.loading import find_device


def from_rank(source: int, payload: bytes) -> bytes:
    """What that rank passed."""
    size = torch.tensor(len(payload), device=find_device())
    dist.broadcast(size, source)
    if dist.get_rank() == source:
        data = torch.frombuffer(bytearray(payload), dtype=torch.uint8).to(find_device())
    else:
        data = torch.empty(int(size), dtype=torch.uint8, device=find_device())
    dist.broadcast(data, source)
    return data.cpu().numpy().tobytes()


def from_first(value: Any) -> Any:
    return json.loads(from_rank(0, json.dumps(value).encode()))


def from_all(values: list[Any]) -> list[Any]:
    """Every rank's list, joined in the order of the ranks."""
    payload = json.dumps(values).encode()
    ranks = range(dist.get_world_size())
    return [value for rank in ranks for value in json.loads(from_rank(rank, payload))]


def tensors_from_first(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that no rank holds them all."""
    mine = iter(named)
    while True:
        name, tensor = next(mine, (None, torch.empty(0)))
        name, shape, dtype = from_first([name, tensor.shape, str(tensor.dtype).partition(".")[2]])
        if name is None:
            return
        if dist.get_rank():
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        dist.broadcast(tensor := tensor.to(find_device()), 0)
        yield name, tensor
