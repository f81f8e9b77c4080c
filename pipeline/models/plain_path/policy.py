"""The plain path: the model's own forward pass, which scores one unpadded rollout at a time."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rollq.pipeline.models.devices import find_device
from rollq.pipeline.models.plain_path.architectures import (
    PADDED_MODEL_TYPES,
    missing_kernels,
    rope_limits,
)
from rollq.pipeline.models.plain_path.attention import attend_in_blocks
from rollq.pipeline.models.plain_path.decoder import PlainDecoder
from rollq.pipeline.models.plain_path.own_head import BodyOutput, Needs, WholeModel, own_head
from rollq.pipeline.models.plain_path.shared_casts import sharing_casts
from rollq.pipeline.models.policy import Decoder, Head, Policy, TokenScores
from rollq.pipeline.models.tokens import Tokens, all_segments


def plain_attention(config: PreTrainedConfig) -> str | None:
    """Names the attention kernel that a model needs, or None if the default is exact.

    Of transformers' own kernels, only the eager one applies a soft cap to attention.
    """
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


class PlainPolicy(Policy):
    """A policy for any causal model. It scores each rollout in one forward pass of its own.

    So no state can leak from one rollout into the next, whatever the model's layers are.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        head_dtype: torch.dtype | None,
        reason: str,
    ) -> None:
        """`reason` says why the model cannot take the fast path."""
        super().__init__(model, dtype, head_dtype)
        attends_in_blocks = attend_in_blocks(self.body)
        self._head = own_head(self)
        has_dynamic_rope = "dynamic" in rope_limits(self.config)
        rotary = [module for module in model.modules() if hasattr(module, "original_max_seq_len")]
        self._dynamic_ropes = rotary if has_dynamic_rope else []
        self.notice = self._notice(reason, attends_in_blocks)

    def score_at_once(
        self, rollouts: Sequence[Tokens], temperature: float, entropy: bool, head: Head | None
    ) -> TokenScores:
        states, values = self._predicting_states(rollouts, head)
        targets = np.concatenate([rollout.response_ids for rollout in rollouts], dtype=np.int64)
        scores = self._head.score(states, np.arange(len(targets)), targets, temperature, entropy)
        return scores._replace(values=values)

    def values_at_once(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        _, values = self._predicting_states(rollouts, head)
        assert values is not None
        return values

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        return PlainDecoder(self, prompts, new_tokens)

    def run_body(self, ids: NDArray[Any], needs: Needs, **options: Any) -> BodyOutput:
        """Runs the model on [batch, tokens], without its output head if it can."""
        for rope in self._dynamic_ropes:
            _forget_lengths(rope)
        with self.autocast():
            return self._head.run_body(self.tensor(ids), needs, **options)

    def logits(self, states: Tensor) -> Tensor:
        """Applies the output head to [rows, width], and returns [rows, vocabulary] in float32."""
        with self.autocast():
            return self._head.logits(states)

    def tensor(self, indices: NDArray[Any]) -> Tensor:
        """Puts a copy of indices on the policy's device."""
        return torch.from_numpy(indices.astype(np.int64)).to(self.device)

    def _predicting_states(
        self, rollouts: Sequence[Tokens], head: Head | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the states that predict the response tokens, and their values if asked."""
        states = []
        values = []
        needs: Needs = "states and hidden" if head else "states"
        segments = all_segments(rollouts)
        has_many_casts = self.dtype != torch.float32 and len(segments) > 1
        with sharing_casts() if has_many_casts else contextlib.nullcontext():
            for segment in segments:
                result = self.run_body(segment.input_ids[None], needs, use_cache=False)
                # The prompt's last token predicts the response's first.
                first = len(segment.prompt_ids) - 1
                states.append(result.states[0, first:])
                if head:
                    assert result.hidden is not None
                    values.append(head(result.hidden[0, first:]))
        return torch.cat(states), torch.cat(values) if head else None

    def _notice(self, reason: str, attends_in_blocks: bool) -> str:
        """Says how the model is run, and all that makes it slower or larger than it could be."""
        sentences = [
            f"Using the plain path, which is exact but trains on one rollout at a time: {reason}."
        ]
        if self.config.model_type not in PADDED_MODEL_TYPES:
            sentences.append(
                "The transformers engine samples rollouts together only if their prompts are "
                "equally long, and one at a time if the model has no cache of the usual kind."
            )
        elif rope_limits(self.config):
            sentences.append(
                "The transformers engine samples rollouts that may pass "
                f"{min(rope_limits(self.config).values())} tokens together only if their prompts "
                "are equally long."
            )
        if not attends_in_blocks:
            sentences.append("Its attention may take memory by the square of a rollout's length.")
        if isinstance(self._head, WholeModel):
            sentences.append("It keeps the logits of all of a micro-batch's tokens in memory.")
        # Not the model's device, which is `meta` while ranks load it.
        missing = missing_kernels(self.body) if find_device().type == "cuda" else []
        if missing:
            sentences.append(
                "Some of its layers lack their GPU kernels, and are slower for it: "
                f"`pip install {' '.join(missing)}` on each GPU worker."
            )
        return " ".join(sentences)


def _forget_lengths(rope: nn.Module) -> None:
    """Resets a dynamic rotary embedding, which keeps the angles of the longest sequence so far."""
    for name, original in list(rope.named_buffers(recurse=False, remove_duplicate=False)):
        if name.endswith("original_inv_freq"):
            layer_type = name.removesuffix("original_inv_freq")
            setattr(rope, f"{layer_type}inv_freq", original)
            setattr(rope, f"{layer_type}max_seq_len_cached", rope.original_max_seq_len)
