"""The output head, which turns hidden states into log-probs a chunk of rows at a time."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollq.pipeline.models.policy import Policy, TokenScores, entropy_of, tempered_logprobs

Indices = NDArray[np.int64]

LOGITS_PER_CHUNK = 2**25


def logits_per_chunk(device_bytes: int | None) -> int:
    """Returns how many logits are computed at once on a GPU of so many bytes, or on a CPU."""
    return LOGITS_PER_CHUNK


class OutputHead:
    """A policy's output head. Its methods are called under the policy's autocast."""

    def __init__(self, policy: Policy) -> None:
        self.model = policy.model
        self._config = policy.config

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output head to [rows, width], and returns [rows, vocabulary] in float32."""
        logits: Tensor = self.model.get_output_embeddings()(hidden).float()
        cap = getattr(self._config, "final_logit_softcapping", None)
        if cap:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def score(
        self, hidden: Tensor, rows: Indices, targets: Indices, temperature: float, entropy: bool
    ) -> TokenScores:
        """Scores `targets[i]` under the logits of `hidden[rows[i]]`, a chunk of rows at a time."""

        def score_chunk(chunk: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            """Returns the targets' log-probs, and their entropies or a stand-in for them."""
            logprobs = tempered_logprobs(self.logits(chunk), temperature)
            vocabulary = logprobs.shape[1]
            chosen = logprobs.flatten().gather(0, rows * vocabulary + targets)
            entropies = entropy_of(logprobs)[rows] if entropy else chosen.detach()
            return chosen, entropies

        rows_per_chunk = max(1, LOGITS_PER_CHUNK // self._config.vocab_size)
        chunks = hidden.split(rows_per_chunk)
        chunk_of_target, row_in_chunk = np.divmod(rows, rows_per_chunk)
        # For each chunk, the places in `targets` of those that it predicts.
        places_by_chunk = [np.flatnonzero(chunk_of_target == index) for index in range(len(chunks))]
        scored = []
        for chunk, places in zip(chunks, places_by_chunk, strict=True):
            inputs = (chunk, self.tensor(row_in_chunk[places]), self.tensor(targets[places]))
            # The backward pass redoes each chunk but the last, so only one's logits are in memory.
            if chunk.requires_grad and chunk is not chunks[-1]:
                scored.append(checkpoint(score_chunk, *inputs, use_reentrant=False))
            else:
                scored.append(score_chunk(*inputs))
        logprobs_by_chunk, entropies_by_chunk = zip(*scored, strict=True)
        target_order = self.tensor(np.argsort(np.concatenate(places_by_chunk)))
        logprobs = torch.cat(logprobs_by_chunk).index_select(0, target_order)
        if not entropy:
            return TokenScores(logprobs)
        return TokenScores(logprobs, torch.cat(entropies_by_chunk).index_select(0, target_order))

    def tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.model.device)
