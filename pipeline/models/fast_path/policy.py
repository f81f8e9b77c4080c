"""The fast path: no padding, no shared token run twice, and logits only where they are needed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollq.pipeline.models.fast_path.attention import Layout, TreeLayout
from rollq.pipeline.models.fast_path.kv_cache import SlotCache
from rollq.pipeline.models.fast_path.tree import Indices, build_tree, shared_prefix
from rollq.pipeline.models.policy import (
    Decoder,
    Head,
    Policy,
    Tokens,
    TokenScores,
    entropy_of,
    tempered_logprobs,
)

LOGITS_PER_CHUNK = 2**25


class FastPolicy(Policy):
    def score(
        self,
        rollouts: Sequence[Tokens],
        temperature: float,
        entropy: bool = False,
        head: Head | None = None,
    ) -> TokenScores:
        targets = np.concatenate([rollout.response for rollout in rollouts])
        with self.autocast():
            hidden, rows = self._predicting_states(rollouts)
            scores = self._score_targets(hidden, rows, targets, temperature, entropy)
        return scores._replace(values=head(hidden).gather(0, self.tensor(rows))) if head else scores

    def values(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        with self.autocast():
            hidden, rows = self._predicting_states(rollouts)
        return head(hidden).gather(0, self.tensor(rows))

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        return FastDecoder(self, prompts, rollouts, new_tokens)

    def added_tokens(self, previous: Tokens | None, rollout: Tokens) -> int:
        inputs = rollout.inputs
        return len(inputs) - (shared_prefix(previous.inputs, inputs) if previous else 0)

    def hidden_states(self, tokens: Indices, positions: Indices, layout: Layout) -> Tensor:
        output = self.model.base_model(
            input_ids=self.tensor(tokens)[None],
            position_ids=self.tensor(positions)[None],
            use_cache=False,
            layout=layout,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.get_output_embeddings()(hidden).float()
        if cap := getattr(self.model.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.device)

    def _predicting_states(self, rollouts: Sequence[Tokens]) -> tuple[Tensor, Indices]:
        """Hidden states, and for each response token the row of the one that predicts it."""
        tree = build_tree([rollout.inputs for rollout in rollouts])
        predicting = [
            path[len(r.prompt) - 1 :] for r, path in zip(rollouts, tree.paths, strict=True)
        ]
        # One node may predict several targets, as a prompt's last token does for its whole group.
        nodes, rows = np.unique(np.concatenate(predicting), return_inverse=True)
        hidden = self.hidden_states(tree.tokens, tree.positions, TreeLayout(tree, self.device))
        return hidden.index_select(0, self.tensor(nodes)), rows

    def _score_targets(
        self, hidden: Tensor, rows: Indices, targets: Indices, temperature: float, entropy: bool
    ) -> TokenScores:
        """Scores `targets[i]` under the logits of `hidden[rows[i]]`, a chunk of rows at a time."""

        def score_chunk(chunk: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = tempered_logprobs(self.logits(chunk), temperature)
            chosen = logprobs.flatten().gather(0, rows * logprobs.shape[1] + targets)
            return chosen, entropy_of(logprobs)[rows] if entropy else chosen.detach()

        rows_per_chunk = max(1, LOGITS_PER_CHUNK // self.model.config.vocab_size)
        chunks = hidden.split(rows_per_chunk)
        members = [np.flatnonzero(rows // rows_per_chunk == index) for index in range(len(chunks))]
        scored = []
        for chunk, member in zip(chunks, members, strict=True):
            inputs = chunk, self.tensor(rows[member] % rows_per_chunk), self.tensor(targets[member])
            # The backward pass redoes each chunk but the last, so that only one is ever held.
            redo = chunk.requires_grad and chunk is not chunks[-1]
            scored.append(
                checkpoint(score_chunk, *inputs, use_reentrant=False)
                if redo
                else score_chunk(*inputs)
            )
        order = self.tensor(np.argsort(np.concatenate(members)))
        logprobs, entropies = (
            torch.cat(parts).index_select(0, order) for parts in zip(*scored, strict=True)
        )
        return TokenScores(logprobs, entropies if entropy else None)


class FastDecoder:
    def __init__(
        self, policy: FastPolicy, prompts: Sequence[list[int]], rollouts: int, new_tokens: int
    ) -> None:
        self._policy = policy
        tree = build_tree(prompts)
        self._cache = SlotCache(tree, rollouts, new_tokens, policy.device)
        last_nodes = np.array([path[-1] for path in tree.paths])
        with policy.autocast():
            hidden = policy.hidden_states(tree.tokens, tree.positions, self._cache)
            self.logits = policy.logits(hidden[policy.tensor(last_nodes)])

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        positions = self._cache.advance(parents)
        with self._policy.autocast():
            hidden = self._policy.hidden_states(np.array(tokens), positions, self._cache)
            self.logits = self._policy.logits(hidden)
