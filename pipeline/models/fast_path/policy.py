"""The fast path: no padding, a shared prefix run once a pass, and logits only where needed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollq.pipeline.models.devices import find_device
from rollq.pipeline.models.fast_path.architectures import logit_scale
from rollq.pipeline.models.fast_path.attention import Layout
from rollq.pipeline.models.fast_path.cpu_linear import PackedWeights
from rollq.pipeline.models.fast_path.embedding import gradient_by_rows
from rollq.pipeline.models.fast_path.kv_cache import SlotCache
from rollq.pipeline.models.fast_path.self_check import choose_kernels
from rollq.pipeline.models.fast_path.tree import Indices, PrefixTree, build_tree
from rollq.pipeline.models.fast_path.tree_layout import TreeLayout
from rollq.pipeline.models.output_head import OutputHead
from rollq.pipeline.models.policy import (
    Decoder,
    Head,
    Policy,
    TokenScores,
)
from rollq.pipeline.models.tokens import Tokens, all_segments, distinct_inputs


class FastPolicy(Policy):
    """A policy that merges rollouts into a prefix tree, and runs that as one sequence."""

    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, head_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(model, dtype, head_dtype)
        # A rank makes its policy on the meta device, and then loads its shards.
        device = find_device() if self.device.type == "meta" else self.device
        self.fused_head_sizes, self.notice = choose_kernels(self.body, device, dtype)

    def accumulating(self) -> AbstractContextManager[None]:
        return gradient_by_rows(self.model.get_input_embeddings())

    def score_at_once(
        self, rollouts: Sequence[Tokens], temperature: float, entropy: bool, head: Head | None
    ) -> TokenScores:
        targets = np.concatenate([rollout.response_ids for rollout in rollouts], dtype=np.int64)
        with self.autocast():
            hidden, rows = self._predicting_states(rollouts)
            scores = ScaledHead(self).score(hidden, rows, targets, temperature, entropy)
        if not head:
            return scores
        values = head(hidden).gather(0, self.tensor(rows))
        return scores._replace(values=values)

    def values_at_once(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        with self.autocast():
            hidden, rows = self._predicting_states(rollouts)
        return head(hidden).gather(0, self.tensor(rows))

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        return FastDecoder(self, prompts, rollouts, new_tokens)

    def added_tokens(self, previous: Tokens | None, rollout: Tokens) -> int:
        before = [previous] if previous else []
        return distinct_inputs([*before, rollout]) - distinct_inputs(before)

    def layout(self, tree: PrefixTree) -> Layout:
        """Lays a tree out for the kernels that this policy has chosen."""
        return TreeLayout(tree, self.device, self.fused_head_sizes)

    def hidden_states(self, tokens: Indices, positions: Indices, layout: Layout) -> Tensor:
        """Runs the model without its output head, and returns [tokens, width]."""
        output = self.body(
            input_ids=self.tensor(tokens)[None],
            position_ids=self.tensor(positions)[None],
            use_cache=False,
            layout=layout,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output head to [rows, width], and returns [rows, vocabulary] in float32."""
        return ScaledHead(self).logits(hidden)

    def tensor(self, indices: Indices) -> Tensor:
        """Puts indices on the policy's device."""
        return torch.from_numpy(indices).to(self.device)

    def _predicting_states(self, rollouts: Sequence[Tokens]) -> tuple[Tensor, Indices]:
        """Returns the hidden states that predict a response token, and each token's row in them."""
        segments = all_segments(rollouts)
        tree = build_tree([segment.input_ids for segment in segments])
        predicting = [
            path[len(segment.prompt_ids) - 1 :]
            for segment, path in zip(segments, tree.paths, strict=True)
        ]
        # One node may predict several targets, as a prompt's last token does for its whole group.
        nodes, rows = np.unique(np.concatenate(predicting), return_inverse=True)
        hidden = self.hidden_states(tree.tokens, tree.positions, self.layout(tree))
        return hidden.index_select(0, self.tensor(nodes)), rows


class ScaledHead(OutputHead):
    """The output head, with the factor that some architectures put on their logits."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._scale = logit_scale(policy.config)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        return logits if self._scale == 1 else logits * self._scale


class FastDecoder:
    """The fast path's `Decoder`, which runs new prompts as a tree and then all slots at once."""

    can_add = True

    def __init__(
        self, policy: FastPolicy, prompts: Sequence[list[int]], rollouts: int, new_tokens: int
    ) -> None:
        self._policy = policy
        self._cache = SlotCache(rollouts, new_tokens, policy.device)
        self.logits = self._run_prompts(prompts)
        self._weights = PackedWeights(policy.model, rollouts, new_tokens)

    def add(self, prompts: Sequence[list[int]]) -> None:
        self.logits = torch.cat([self.logits, self._run_prompts(prompts)])

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        positions = self._cache.advance(parents)
        with self._policy.autocast(), self._weights.in_use():
            hidden = self._policy.hidden_states(np.array(tokens), positions, self._cache)
            self.logits = self._policy.logits(hidden)

    def _run_prompts(self, prompts: Sequence[list[int]]) -> Tensor:
        """Puts prompts in new slots, and returns the logits of the token after each."""
        policy = self._policy
        tree = build_tree(prompts)
        layout = self._cache.add(tree, policy.layout(tree))
        last_nodes = np.array([path[-1] for path in tree.paths])
        with policy.autocast():
            hidden = policy.hidden_states(tree.tokens, tree.positions, layout)
            return policy.logits(hidden[policy.tensor(last_nodes)])
