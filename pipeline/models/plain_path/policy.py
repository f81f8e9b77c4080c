"""The plain path: the model's own forward pass, on one unpadded sequence at a time."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rollq.pipeline.models.policy import (
    Decoder,
    Head,
    Policy,
    TokenScores,
    entropy_of,
    tempered_logprobs,
)
from rollq.pipeline.models.tokens import Tokens


def plain_attention(config: PreTrainedConfig) -> str | None:
    """Names the attention kernel that a model needs, or None if the default is exact.

    Of transformers' own kernels, only the eager one applies a soft cap to attention.
    """
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


class PlainPolicy(Policy):
    """A policy for any causal model, which runs one rollout at a time."""

    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        head_dtype: torch.dtype | None,
        reason: str,
    ) -> None:
        """`reason` says why the model cannot take the fast path."""
        notice = f"Using the plain path, which is exact but runs one rollout at a time: {reason}."
        super().__init__(model, dtype, head_dtype, notice)

    def score(
        self,
        rollouts: Sequence[Tokens],
        temperature: float,
        entropy: bool = False,
        head: Head | None = None,
    ) -> TokenScores:
        chosen = []
        entropies = []
        values = []
        for rollout in rollouts:
            output = self.forward(rollout.inputs, use_cache=False, output_hidden_states=bool(head))
            # The prompt's last token predicts the response's first.
            first = len(rollout.prompt_ids) - 1
            # [response tokens, vocabulary]
            logprobs = tempered_logprobs(output.logits[0, first:], temperature)
            targets = torch.tensor(rollout.response, device=self.device)
            chosen.append(logprobs.gather(1, targets[:, None])[:, 0])
            if entropy:
                entropies.append(entropy_of(logprobs))
            if head:
                values.append(head(output.hidden_states[-1][0, first:]))
        return TokenScores(
            logprobs=torch.cat(chosen),
            entropy=torch.cat(entropies) if entropy else None,
            values=torch.cat(values) if head else None,
        )

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        return PlainDecoder(self, prompts)

    def forward(self, token_ids: list[int], **options: Any) -> Any:
        """Runs the model on one sequence, as a batch of one."""
        with self.autocast():
            return self.model(input_ids=torch.tensor([token_ids], device=self.device), **options)


class PlainDecoder:
    """The plain path's `Decoder`, in which each slot has a transformers cache of its own."""

    logits: Tensor

    def __init__(self, policy: PlainPolicy, prompts: Sequence[list[int]]) -> None:
        self._policy = policy
        self._run(list(prompts), [None] * len(prompts))

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        children = Counter(parents)
        sequences = []
        caches = []
        for parent, token in zip(parents, tokens, strict=True):
            sequences.append([*self._sequences[parent], token])
            cache = self._caches[parent]
            # A forward pass writes into its cache, so siblings cannot share one.
            caches.append(copy.deepcopy(cache) if children[parent] > 1 else cache)
        self._run(sequences, caches)

    def _run(self, sequences: list[list[int]], caches: list[Any]) -> None:
        """Computes the logits that follow each sequence. A cache covers all but its last token."""
        self._sequences = sequences
        self._caches = []
        logits = []
        for sequence, cache in zip(sequences, caches, strict=True):
            if cache is None:
                output = self._policy.forward(sequence, use_cache=True)
            else:
                output = self._policy.forward(sequence[-1:], use_cache=True, past_key_values=cache)
            logits.append(output.logits[0, -1].clone())
            # A model that keeps its state under another name is run from the start each time.
            self._caches.append(getattr(output, "past_key_values", None))
        self.logits = torch.stack(logits)
