"""Rollouts in the form that an algorithm takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollq.pipeline.models.tokens import Tokens

PerToken = NDArray[np.float64]


@dataclass
class Sample:
    """One rollout, as an algorithm takes it. The arrays have a value for each response token."""

    group: int
    tokens: Tokens
    # The reward less any length penalty. None if the rollout is unscored.
    reward: float | None
    truncated: bool
    loss_mask: NDArray[np.bool_]
    # From a forward pass of the version that sampled.
    logprobs: PerToken
    # As the engine gave them while it sampled.
    sampler_logprobs: PerToken
    # From the reference model. Equal to `logprobs` if the job has none.
    ref_logprobs: PerToken
    entropy: PerToken
    advantage: float | PerToken = 0.0
    # The critic's estimates and their targets, if the algorithm has a critic.
    values: float | PerToken = 0.0
    returns: float | PerToken = 0.0

    @property
    def in_loss(self) -> bool:
        """Whether any of the rollout's tokens is in the loss."""
        return bool(self.loss_mask.any())

    @property
    def log_ratios(self) -> PerToken:
        """The log-ratios of the version that sampled to the reference, 0 outside the loss mask."""
        return np.where(self.loss_mask, self.logprobs - self.ref_logprobs, 0.0)

    def rebase(self, logprobs: PerToken) -> None:
        """Replaces `logprobs` with the same version's log-probs as another model rounds them.

        The reference's move by as much, so that the log-ratios stay.
        """
        self.ref_logprobs = self.ref_logprobs + (logprobs - self.logprobs)
        self.logprobs = logprobs

    def leave_out(self) -> None:
        """Takes all of the rollout's tokens out of the loss."""
        self.loss_mask[:] = False


def in_order(rollouts: pa.Table) -> pa.Table:
    """Sorts a step's rollouts by their group, and by their number within it."""
    return rollouts.sort_by([("group", "ascending"), ("rollout", "ascending")])


def samples_of(rollouts: pa.Table) -> list[Sample]:
    """Makes a sample of each row, with every token in the loss."""
    return [
        Sample(
            group=row["group"],
            tokens=Tokens(row["prompt_ids"], row["response_ids"]),
            reward=row["reward"],
            truncated=row["finish_reason"] == "length",
            # Not the row's own mask: a replayed step comes with the one that its update left.
            loss_mask=np.ones(len(row["response_ids"]), dtype=bool),
            logprobs=np.array(row["logprobs"]),
            sampler_logprobs=np.array(row["sampler_logprobs"]),
            ref_logprobs=np.array(row.get("ref_logprobs", row["logprobs"])),
            entropy=np.array(row["entropy"]),
        )
        for row in rollouts.to_pylist()
    ]


def columns_of(samples: Sequence[Sample]) -> dict[str, Sequence[object]]:
    """Returns the columns that the update adds to the samples' rollouts, or replaces in them."""
    return {
        "advantage": [float(np.mean(sample.advantage)) for sample in samples],
        # Adding zeros repeats a rollout's one advantage for each of its tokens.
        "token_advantages": [
            sample.advantage + np.zeros(len(sample.loss_mask)) for sample in samples
        ],
        "values": [sample.values for sample in samples],
        "loss_mask": [sample.loss_mask for sample in samples],
    }


def by_group(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Gathers samples into their groups, in the order of the groups' numbers."""
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return [groups[group] for group in sorted(groups)]
