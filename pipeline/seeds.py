"""Seeds every random choice by what it is for, never by when or where it is made."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """Hashes the parts to a seed of 63 bits."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def rollout_seed(job_seed: int, step: int, group: int, rollout: int, turn: int = 0) -> int:
    return derive_seed("rollout", job_seed, step, group, rollout, turn)


def permutation(size: int, *seed_parts: int | str) -> NDArray[np.int64]:
    """Shuffles the numbers below `size`, in an order that depends on the seed's parts alone."""
    # NumPy keeps RandomState's stream the same in every release, which it does not for Generator.
    stream = np.random.RandomState(np.random.MT19937(derive_seed(*seed_parts)))
    return stream.permutation(size)
