"""The output head, which turns hidden states into log-probs a chunk of rows at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import GradientEdge, get_gradient_edge

from rollq.pipeline.models.devices import gpu_bytes
from rollq.pipeline.models.float32_head import multiply_in_float32
from rollq.pipeline.models.policy import Policy, TokenScores

Indices = NDArray[np.int64]

# On a CPU, and the least on a GPU.
LOGITS_PER_CHUNK = 2**25
# Larger chunks make the product no faster.
MOST_LOGITS_PER_CHUNK = 2**29
# A chunk takes up to 16 bytes a logit at its peak, and may have an eighth of a GPU.
GPU_BYTES_PER_LOGIT = 16 * 8
# The log-probs of so many chunks wait for the backward pass, at 4 of those bytes each.
KEPT_CHUNKS = 2
# A chunk's entropy is computed in so many parts, which keeps its temporaries small.
ENTROPY_PARTS = 16


def logits_per_chunk(device_bytes: int | None) -> int:
    """Returns how many logits are computed at once on a GPU of so many bytes, or on a CPU."""
    if device_bytes is None:
        return LOGITS_PER_CHUNK
    fitting = max(LOGITS_PER_CHUNK, device_bytes // GPU_BYTES_PER_LOGIT)
    # A power of two, so that cards of about the same size cut, and so round, in the same way.
    return min(MOST_LOGITS_PER_CHUNK, 1 << (fitting.bit_length() - 1))


class Chunk(NamedTuple):
    """Consecutive hidden states, and the targets that they predict."""

    span: slice
    # For each of those targets: its place among all, its row in the chunk, and its token.
    places: Tensor
    rows: Tensor
    targets: Tensor


class OutputHead:
    """A policy's output head, whose last layer it puts in the policy's `head_dtype`."""

    def __init__(self, policy: Policy) -> None:
        self.model = policy.model
        self._config = policy.config
        self._dtype = policy.dtype
        if policy.head_dtype != policy.dtype:
            multiply_in_float32(self.model.get_output_embeddings())

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output head to [rows, width], and returns [rows, vocabulary] in float32.

        It is called under the policy's autocast.
        """
        logits: Tensor = self.model.get_output_embeddings()(hidden).float()
        cap = getattr(self._config, "final_logit_softcapping", None)
        if cap:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def parameters(self) -> list[nn.Parameter]:
        """Lists all that `logits` may read, with the bias and any adapter."""
        return list(self.model.get_output_embeddings().parameters())

    def score(
        self, hidden: Tensor, rows: Indices, targets: Indices, temperature: float, entropy: bool
    ) -> TokenScores:
        """Scores `targets[i]` under the logits of `hidden[rows[i]]`, a chunk of rows at a time."""
        is_reduced = self._dtype != torch.float32
        autocast = functools.partial(torch.autocast, hidden.device.type, torch.bfloat16, is_reduced)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        keeps_graph = torch.is_grad_enabled() and (hidden.requires_grad or bool(trained))
        chunks = self._chunks(hidden, rows, targets)
        # A soft cap keeps its own result as well, and so takes twice the memory.
        is_capped = getattr(self._config, "final_logit_softcapping", None)
        most_kept = KEPT_CHUNKS // 2 if is_capped else KEPT_CHUNKS
        kept = most_kept if keeps_graph else 0
        work = _Work(self.logits, autocast, temperature, chunks, len(targets), entropy, kept)
        logprobs, entropies = _score_in_chunks(work, hidden, *trained)
        return TokenScores(logprobs, entropies if entropy else None)

    def _chunks(self, hidden: Tensor, rows: Indices, targets: Indices) -> list[Chunk]:
        size = max(1, logits_per_chunk(gpu_bytes(hidden.device)) // self._config.vocab_size)
        chunks = []
        for start in range(0, len(hidden), size):
            places = np.flatnonzero((start <= rows) & (rows < start + size))
            indices = np.stack([places, rows[places] - start, targets[places]])
            on_device = torch.from_numpy(indices).to(hidden.device)
            chunks.append(Chunk(slice(start, start + size), *on_device.unbind()))
        return chunks


class _Work(NamedTuple):
    """What `_ScoreInChunks` needs besides the tensors that get a gradient."""

    logits: Callable[[Tensor], Tensor]
    autocast: Callable[[], torch.autocast]
    temperature: float
    chunks: list[Chunk]
    target_count: int
    entropy: bool
    # How many of the last chunks are kept for the backward pass.
    kept_chunks: int


class _Graph(NamedTuple):
    """The way from a chunk's hidden states to its logits, which does not keep those in memory."""

    states: Tensor
    logits: GradientEdge


class _ScoreInChunks(torch.autograd.Function):
    """Log-probs and entropies of targets, with only a few chunks' logits in memory at a time.

    The backward pass makes the logits' gradient of a chunk's log-probs, in place. It computes
    those again only for the chunks before the kept ones. It sums the parameters' gradients itself,
    as autograd would sum them in bfloat16, and round after every chunk.
    """

    @staticmethod
    def forward(ctx: Any, work: _Work, hidden: Tensor, *trained: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = hidden.new_zeros(work.target_count, dtype=torch.float32)
        entropies = torch.zeros_like(logprobs)
        first_kept = len(work.chunks) - work.kept_chunks
        ctx.kept = []
        with work.autocast():
            for index, chunk in enumerate(work.chunks):
                if index == first_kept:
                    # A cast of the weights that was made without gradients would pass none on.
                    torch.clear_autocast_cache()
                table, graph = _log_softmax(work, hidden[chunk.span], index >= first_kept)
                logprobs[chunk.places] = table[chunk.rows, chunk.targets]
                if work.entropy:
                    entropies[chunk.places] = _entropy(table)[chunk.rows]
                if graph:
                    ctx.kept.append((table, graph))
                del table
        ctx.work = work
        ctx.trained = trained
        ctx.save_for_backward(hidden)
        # So that an entropy which no loss reads costs the backward pass nothing.
        ctx.set_materialize_grads(False)
        return logprobs, entropies

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, of_logprobs: Tensor | None, of_entropies: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        work: _Work = ctx.work
        (hidden,) = ctx.saved_tensors
        if of_logprobs is None:
            of_logprobs = hidden.new_zeros(work.target_count, dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        sums: list[Tensor | None] = [None] * len(ctx.trained)
        for chunk in reversed(work.chunks):
            if ctx.kept:
                table, graph = ctx.kept.pop()
            else:
                with work.autocast():
                    table, graph = _log_softmax(work, hidden[chunk.span], with_graph=True)
            weights = of_logprobs[chunk.places] / work.temperature
            if of_entropies is None:
                _turn_into_gradient(table, chunk, weights)
            else:
                entropy_weights = of_entropies[chunk.places] / work.temperature
                _turn_into_gradient_with_entropy(table, chunk, weights, entropy_weights)
            hidden_gradient[chunk.span], *parts = torch.autograd.grad(
                [graph.logits], [graph.states, *ctx.trained], [table], allow_unused=True
            )
            del table
            sums = list(map(_add_in_float32, sums, parts))
            del parts
        return None, hidden_gradient, *sums


_score_in_chunks: Callable[..., tuple[Tensor, Tensor]] = _ScoreInChunks.apply


def _log_softmax(work: _Work, hidden: Tensor, with_graph: bool) -> tuple[Tensor, _Graph | None]:
    """Returns the tempered log-probs of [rows, width] over the vocabulary, with no gradient."""
    with torch.set_grad_enabled(with_graph):
        states = hidden.detach().requires_grad_(with_graph)
        logits = work.logits(states)
    graph = _Graph(states, get_gradient_edge(logits)) if with_graph else None
    # Not `tempered_logprobs`, during which the untempered logits would stay in memory too.
    logits = logits.detach() if work.temperature == 1 else logits.detach() / work.temperature
    return logits.log_softmax(-1), graph


def _entropy(logprobs: Tensor) -> Tensor:
    """Returns the entropy of each row of [rows, vocabulary], with no temporary of that size."""
    # A log-prob of -inf would make its term 0 * -inf, which is NaN.
    lowest = torch.finfo(logprobs.dtype).min
    parts = (part.clamp(min=lowest) for part in logprobs.chunk(ENTROPY_PARTS))
    return -torch.cat([part.exp().mul_(part).sum(-1) for part in parts])


def _turn_into_gradient(table: Tensor, chunk: Chunk, weights: Tensor) -> None:
    """Makes a chunk's log-probs the gradient, by its logits, of its targets' weighted sum.

    For each target that is its weight times: 1 at the target, less the probabilities of its row.
    """
    table.exp_().mul_(-_by_row(table, chunk, weights))
    _add_at_targets(table, chunk, weights)


def _turn_into_gradient_with_entropy(
    table: Tensor, chunk: Chunk, weights: Tensor, entropy_weights: Tensor
) -> None:
    """Does what `_turn_into_gradient` does, for a sum that has the targets' entropies too.

    The gradient of a row's entropy H by its logits is -p * (log p + H).
    """
    table.clamp_(min=torch.finfo(table.dtype).min)
    by_row = (table, _by_row(table, chunk, weights), _by_row(table, chunk, entropy_weights))
    parts = (rows.chunk(ENTROPY_PARTS) for rows in by_row)
    for part, weight, entropy_weight in zip(*parts, strict=True):
        probabilities = part.exp()
        terms = part.mul_(probabilities)
        entropy = -terms.sum(-1, keepdim=True)
        terms.mul_(-entropy_weight).addcmul_(probabilities, -weight - entropy_weight * entropy)
    _add_at_targets(table, chunk, weights)


def _by_row(table: Tensor, chunk: Chunk, weights: Tensor) -> Tensor:
    """Sums the weights of the targets that each row predicts, to [rows, 1]."""
    return weights.new_zeros(len(table)).index_add_(0, chunk.rows, weights)[:, None]


def _add_at_targets(table: Tensor, chunk: Chunk, weights: Tensor) -> None:
    table.view(-1).index_add_(0, chunk.rows * table.shape[1] + chunk.targets, weights)


def _add_in_float32(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if part is None:
        return total
    return part.float() if total is None else total.add_(part)
