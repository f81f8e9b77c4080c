"""Rollouts in the form that an algorithm takes them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollq.pipeline.models.policy import Tokens

PerToken = NDArray[np.float64]


@dataclass
class Sample:
    """One rollout. The arrays have a value for each response token."""

    group: int
    tokens: Tokens
    # Less any length penalty. None if it is unscored.
    reward: float | None
    truncated: bool
    loss_mask: NDArray[np.bool_]
    logprobs: PerToken
    sampler_logprobs: PerToken
    # Equal to `logprobs` if the job has no reference.
    ref_logprobs: PerToken
    entropy: PerToken
    advantage: float | PerToken = 0.0
    # The critic's estimates and their targets, if there is one.
    values: float | PerToken = 0.0
    returns: float | PerToken = 0.0

    @property
    def in_loss(self) -> bool:
        return bool(self.loss_mask.any())

    @property
    def log_ratios(self) -> PerToken:
        """Of the version that sampled to the reference, and 0 outside the loss mask."""
        return np.where(self.loss_mask, self.logprobs - self.ref_logprobs, 0.0)

    def rebase(self, logprobs: PerToken) -> None:
        """Takes the same version's log-probs as rounded elsewhere, and keeps the log-ratios."""
        self.ref_logprobs = self.ref_logprobs + (logprobs - self.logprobs)
        self.logprobs = logprobs

    def leave_out(self) -> None:
        self.loss_mask[:] = False


def samples_of(rollouts: pa.Table) -> list[Sample]:
    return [
        Sample(
            group=row["group"],
            tokens=Tokens(row["prompt_ids"], row["response_ids"]),
            reward=row["reward"],
            truncated=row["finish_reason"] == "length",
            # A replayed step comes with the mask that its update left.
            loss_mask=np.ones(len(row["response_ids"]), dtype=bool),
            logprobs=np.array(row["logprobs"]),
            sampler_logprobs=np.array(row["sampler_logprobs"]),
            ref_logprobs=np.array(row.get("ref_logprobs", row["logprobs"])),
            entropy=np.array(row["entropy"]),
        )
        for row in rollouts.to_pylist()
    ]


def by_group(samples: Iterable[Sample]) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return [groups[group] for group in sorted(groups)]
