"""Saves and loads a checkpoint on all ranks at once.

The folder is on the worker's node. Ranks on another node use it only if that shares the disk.
"""

import functools
import os
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from rollq.pipeline.models.sharding import is_sharded, local_part, rows_of_rank
from rollq.pipeline.stages.update import UpdateStage
from rollq.pipeline.training import checkpoint
from rollq.pipeline.training.checkpoint import Contents
from rollq.pipeline.training.ranks.collectives import from_first, ranks_where


def save(stage: UpdateStage, folder: Path) -> None:
    """Has each rank that can reach the folder write a share of the checkpoint's files."""
    rank = dist.get_rank()
    writers = ranks_where(rank == 0 or os.access(folder, os.W_OK))
    files = checkpoint.write_shards(stage, folder, rank, writers)
    dist.barrier()
    if rank == 0:
        checkpoint.write_state(stage.algorithm.state, folder)
        # The worker stores the files that it finds, and would not miss one.
        unseen = set(files) - set(folder.iterdir())
        if unseen:
            raise FileNotFoundError(f"node 0 does not see {min(unseen)}, which another node wrote.")


def load(stage: UpdateStage, folder: Path) -> None:
    """Has each rank read its own rows of a checkpoint, or get them from one that can."""
    is_first = dist.get_rank() == 0
    contents = Contents(*from_first(checkpoint.read_contents(folder) if is_first else None))
    files = set(contents.files.values())
    readers = ranks_where(is_first or all(os.access(folder / file, os.R_OK) for file in files))
    reader_of = [
        rank if rank in readers else readers[rank % len(readers)]
        for rank in range(dist.get_world_size())
    ]
    checkpoint.restore(stage, contents, functools.partial(_fill, folder, contents, reader_of))


def _fill(folder: Path, contents: Contents, reader_of: list[int], key: str, target: Tensor) -> None:
    """Copies a tensor of the checkpoint into `target`, with each rank's part read by its reader."""
    own_rank = dist.get_rank()
    own_part, _ = local_part(target.detach())
    for rank, reader in enumerate(reader_of):
        rows = rows_of_rank(len(target), rank, len(reader_of)) if is_sharded(target) else None
        if rows and rows.start == rows.stop:
            continue
        if reader == own_rank:
            part = checkpoint.read_tensor(folder, contents, key, rows)
            if rank == own_rank:
                own_part.copy_(part)
            else:
                dist.send(part.to(own_part), rank)
        elif rank == own_rank:
            dist.recv(own_part, reader)
