"""Decides whether tensors that leave the GPU for a while wait in pinned memory."""

import torch

from rollq.pipeline.system.cgroups import host_memory

# torch rounds each pinned block up to a power of two.
MOST_ROUNDING = 2
# Pinned memory cannot be swapped, and the machine's other workers want some too.
MOST_PINNED_SHARE = 0.25


def may_pin() -> bool:
    """Says whether the host has room to pin all that this process has on its GPU."""
    if not torch.cuda.is_initialized():
        return False
    needed = MOST_ROUNDING * torch.cuda.memory_allocated()
    # torch keeps the blocks that it has pinned before, and uses them again.
    pinned = int(torch.cuda.host_memory_stats().get("allocated_bytes.current", 0))
    return needed <= MOST_PINNED_SHARE * (host_memory().available + pinned)
