"""The fast path: no padding, a shared prefix run once a pass, and logits only where needed."""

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
    """A policy that merges rollouts into a prefix tree, and runs that as one sequence."""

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
        if not head:
            return scores
        values = head(hidden).gather(0, self.tensor(rows))
        return scores._replace(values=values)

    def values(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        with self.autocast():
            hidden, rows = self._predicting_states(rollouts)
        return head(hidden).gather(0, self.tensor(rows))

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        return FastDecoder(self, prompts, rollouts, new_tokens)

    def added_tokens(self, previous: Tokens | None, rollout: Tokens) -> int:
        inputs = rollout.inputs
        shared = shared_prefix(previous.inputs, inputs) if previous else 0
        return len(inputs) - shared

    def hidden_states(self, tokens: Indices, positions: Indices, layout: Layout) -> Tensor:
        """Runs the model without its output head, and returns [tokens, width]."""
        output = self.model.base_model(
            input_ids=self.tensor(tokens)[None],
            position_ids=self.tensor(positions)[None],
            use_cache=False,
            layout=layout,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output head to [rows, width], and returns [rows, vocabulary] in float32."""
        logits: Tensor = self.model.get_output_embeddings()(hidden).float()
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        if cap:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def tensor(self, indices: Indices) -> Tensor:
        """Puts indices on the policy's device."""
        return torch.from_numpy(indices).to(self.device)

    def _predicting_states(self, rollouts: Sequence[Tokens]) -> tuple[Tensor, Indices]:
        """Returns the hidden states that predict a response token, and each token's row in them."""
        tree = build_tree([rollout.inputs for rollout in rollouts])
        predicting = [
            path[len(rollout.prompt) - 1 :]
            for rollout, path in zip(rollouts, tree.paths, strict=True)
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
            """Returns the targets' log-probs, and their entropies or a stand-in for them."""
            logprobs = tempered_logprobs(self.logits(chunk), temperature)
            vocabulary = logprobs.shape[1]
            chosen = logprobs.flatten().gather(0, rows * vocabulary + targets)
            entropies = entropy_of(logprobs)[rows] if entropy else chosen.detach()
            return chosen, entropies

        rows_per_chunk = max(1, LOGITS_PER_CHUNK // self.model.config.vocab_size)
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


class FastDecoder:
    """The fast path's `Decoder`, which runs the prompts as a tree and then all slots at once."""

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
