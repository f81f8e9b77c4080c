"""What a loss is computed from: some rollouts, with their log-probs under the current weights."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollq.pipeline.algorithms.samples import Sample, widened
from rollq.pipeline.models.policy import TokenScores


class MicroBatch:
    """The samples of one forward pass, as tensors of [rollouts, tokens] padded with 0.

    `logprobs`, `entropy` and `values` come from that pass, and have gradients. `old_logprobs` are
    those of the version that sampled. `mask` is true for the tokens in the loss.
    """

    def __init__(self, samples: Sequence[Sample], scores: TokenScores) -> None:
        self.samples = samples
        self._entropy = scores.entropy
        self.logprobs = self._by_rollout(scores.logprobs)
        self.values = None if scores.values is None else self._by_rollout(scores.values)
        self.mask = self.padded(sample.loss_mask for sample in samples).bool()
        self.advantages = self.padded(sample.advantage for sample in samples)
        self.old_logprobs = self.padded(widened(sample, "logprobs") for sample in samples)
        self.sampler_logprobs = self.padded(
            widened(sample, "sampler_logprobs") for sample in samples
        )
        self.ref_logprobs = self.padded(widened(sample, "ref_logprobs") for sample in samples)
        # Sums by name, which `Algorithm.means` turns into the step's metrics.
        self.tallies: dict[str, float] = {}

    @classmethod
    def without_policy(cls, samples: Sequence[Sample]) -> "MicroBatch":
        """Makes a micro-batch with no forward pass, whose `logprobs` are the old ones."""
        logprobs = np.concatenate([widened(sample, "logprobs") for sample in samples])
        return cls(samples, TokenScores(torch.from_numpy(logprobs)))

    @functools.cached_property
    def entropy(self) -> Tensor:
        """The entropy in nats of the distribution over the vocabulary at each token."""
        assert self._entropy is not None, "the algorithm's settings do not declare it"
        return self._by_rollout(self._entropy)

    @functools.cached_property
    def token_ids(self) -> Tensor:
        """The ids of the response tokens."""
        ids = np.concatenate([sample.tokens.response_ids for sample in self.samples])
        return self._by_rollout(torch.from_numpy(ids)).to(self.logprobs.device, torch.int64)

    def padded(self, rows: Iterable[ArrayLike]) -> Tensor:
        """Makes a [rollouts, tokens] tensor of each sample's array, or its one number repeated."""
        table = np.zeros(self.logprobs.shape)
        for target, sample, row in zip(table, self.samples, rows, strict=True):
            target[: len(sample.loss_mask)] = row
        return torch.from_numpy(table).to(self.logprobs)

    def sums(self, per_token: Tensor) -> Tensor:
        """Sums each rollout's tokens in the mask: from [rollouts, tokens] to [rollouts]."""
        return per_token.masked_fill(~self.mask, 0).sum(-1)

    def means(self, per_token: Tensor) -> Tensor:
        """Averages each rollout's tokens in the mask: from [rollouts, tokens] to [rollouts]."""
        token_counts = self.mask.sum(-1).clamp(min=1)
        return self.sums(per_token) / token_counts

    def log_token_mean(self, name: str, per_token: Tensor) -> None:
        """Logs `update/NAME`: the mean over all tokens in the step's loss mask."""
        self.tallies[name] = self.sums(per_token.detach().float()).sum().item()

    def _by_rollout(self, flat: Tensor) -> Tensor:
        """Cuts a value for each token, rollout after rollout, into [rollouts, tokens]."""
        lengths = [len(sample.loss_mask) for sample in self.samples]
        return pad_sequence(list(flat.split(lengths)), batch_first=True)
