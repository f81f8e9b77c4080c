"""Shards a policy's weights over the ranks, with FSDP2."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from rollq.pipeline.models.layers import layers_of
from rollq.pipeline.models.parts import Columns, Part, in_parts, parts_of
from rollq.pipeline.models.plain_path.policy import PlainPolicy
from rollq.pipeline.models.policy import Decoder, Head, Policy, TokenScores
from rollq.pipeline.models.tokens import Tokens, all_segments
from rollq.pipeline.training.ranks.collectives import largest
from rollq.pipeline.training.ranks.parameters import empty_twin, own_shard, replace_parameters

# What a rank runs when it has no rollout left, as the others need its part of every layer.
FILLER = [Tokens([0], [0])]


class _Root(nn.Module):
    """A wrapper of the model that takes FSDP's hooks.

    They would not fire on the model itself, as the fast path calls its parts.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class ShardedPolicy(Policy):
    """A policy whose weights are spread over the ranks. All ranks must make each call."""

    def __init__(self, policy: Policy, mesh: DeviceMesh) -> None:
        """Shards the weights, of which some may be so already."""
        model = policy.model
        self._root: Any = _Root(model)
        shards = {name: own_shard(parameter, mesh) for name, parameter in model.named_parameters()}
        # FSDP takes only whole weights, so it is shown empty ones.
        replace_parameters(model, {name: empty_twin(shards[name], "meta") for name in shards})
        # In bfloat16 a layer is gathered as such. Autocast would keep a cast of every layer.
        precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
        for module in (*layers_of(model), self._root):
            fully_shard(module, mesh=mesh, mp_policy=precision)
            assert isinstance(module, FSDPModule)
            # Each loss is already divided by the denominator of the whole minibatch.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            # A short rollout may leave a weight unused, but all ranks must reduce the same ones.
            module.set_reduce_scatter_unused_params(True, recurse=False)
        replace_parameters(model, shards)
        super().__init__(model, policy.dtype, policy.head_dtype, policy.notice)
        self._policy = policy
        policy.device = self.device

    @property
    def runs_one_at_a_time(self) -> bool:
        """Whether the model runs once for each rollout, and not once for a micro-batch."""
        return isinstance(self._policy, PlainPolicy)

    def score_at_once(
        self, rollouts: Sequence[Tokens], temperature: float, entropy: bool, head: Head | None
    ) -> TokenScores:
        padded = self._padded(rollouts)
        scores = self._run(self._policy.score_at_once, padded, temperature, entropy, head)
        return TokenScores._make(_without_filler(scores, rollouts))

    def values_at_once(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        values: Tensor = self._run(self._policy.values_at_once, self._padded(rollouts), head)
        tokens = sum(len(rollout.response_ids) for rollout in rollouts)
        return values[:tokens]

    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        raise TypeError("ranks only train")

    def added_tokens(self, previous: Tokens | None, rollout: Tokens) -> int:
        return self._policy.added_tokens(previous, rollout)

    def _in_parts(self, compute: Callable[[Part], Columns], rollouts: Sequence[Tokens]) -> Columns:
        """Adds fillers, until this rank has as many parts as any other."""
        parts = parts_of(rollouts, self.added_tokens)
        missing = largest(len(parts)) - len(parts)
        return _without_filler(in_parts(compute, [*parts, *[FILLER] * missing]), rollouts)

    def _padded(self, rollouts: Sequence[Tokens]) -> Sequence[Tokens]:
        """Adds fillers on the plain path, until this rank has as many segments as any other.

        That path runs the model once for each, and every rank must do so equally often.
        """
        if not self.runs_one_at_a_time:
            return rollouts
        segments = len(all_segments(rollouts))
        missing = largest(segments) - segments
        return [*rollouts, *FILLER * missing]

    def _run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the wrapped policy inside FSDP's hooks."""
        result = self._root(lambda: method(*arguments))
        if not torch.is_grad_enabled():
            self._root.reshard()  # Else it waits for a backward pass to do so.
        return result


def _without_filler(columns: Columns, rollouts: Sequence[Tokens]) -> Columns:
    tokens = sum(len(rollout.response_ids) for rollout in rollouts)
    return tuple(None if column is None else column[:tokens] for column in columns)
