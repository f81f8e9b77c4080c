"""Every random choice is seeded by what it is for, never by when or where it is made."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def rollout_seed(job_seed: int, step: int, group: int, rollout: int, turn: int = 0) -> int:
    return derive_seed("rollout", job_seed, step, group, rollout, turn)


def permutation(size: int, *seed_parts: int | str) -> NDArray[np.int64]:
    # NumPy keeps RandomState's stream the same in every release, which it does not for Generator.
    return np.random.RandomState(np.random.MT19937(derive_seed(*seed_parts))).permutation(size)
