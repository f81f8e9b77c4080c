"""The plain path: the model's own forward pass, on one unpadded sequence at a time."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollq.pipeline.models.policy import (
    Decoder,
    Head,
    Policy,
    Tokens,
    TokenScores,
    entropy_of,
    tempered_logprobs,
)


class PlainPolicy(Policy):
    def score(
        self,
        rollouts: Sequence[Tokens],
        temperature: float,
        entropy: bool = False,
        head: Head | None = None,
    ) -> TokenScores:
        chosen, entropies, values = [], [], []
        for rollout in rollouts:
            output = self.forward(rollout.inputs, use_cache=False, output_hidden_states=bool(head))
            first = len(rollout.prompt) - 1
            logprobs = tempered_logprobs(output.logits[0, first:], temperature)
            targets = torch.tensor(rollout.response, device=self.device)
            chosen.append(logprobs.gather(1, targets[:, None])[:, 0])
            if entropy:
                entropies.append(entropy_of(logprobs))
            if head:
                values.append(head(output.hidden_states[-1][0, first:]))
        return TokenScores(
            torch.cat(chosen),
            torch.cat(entropies) if entropy else None,
            torch.cat(values) if head else None,
        )

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        return PlainDecoder(self, prompts)

    def forward(self, token_ids: list[int], **options: Any) -> Any:
        with self.autocast():
            return self.model(input_ids=torch.tensor([token_ids], device=self.device), **options)


class PlainDecoder:
    logits: Tensor

    def __init__(self, policy: PlainPolicy, prompts: Sequence[list[int]]) -> None:
        self._policy = policy
        self._run(list(prompts), [None] * len(prompts))

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        children = Counter(parents)
        caches = [self._caches[parent] for parent in parents]
        self._run(
            [[*self._sequences[p], token] for p, token in zip(parents, tokens, strict=True)],
            # A forward pass writes into its cache, so siblings cannot share one.
            [
                copy.deepcopy(c) if children[p] > 1 else c
                for p, c in zip(parents, caches, strict=True)
            ],
        )

    def _run(self, sequences: list[list[int]], caches: list[Any]) -> None:
        logits, self._caches, self._sequences = [], [], sequences
        for sequence, cache in zip(sequences, caches, strict=True):
            if cache is None:
                output = self._policy.forward(sequence, use_cache=True)
            else:
                output = self._policy.forward(sequence[-1:], use_cache=True, past_key_values=cache)
            logits.append(output.logits[0, -1].clone())
            # A model that keeps its state under another name is run from the start each time.
            self._caches.append(getattr(output, "past_key_values", None))
        self.logits = torch.stack(logits)
