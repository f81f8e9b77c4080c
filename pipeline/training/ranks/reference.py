"""The reference model on ranks, which the fused plan's logprob stage needs."""

import contextlib
import functools
from collections.abc import Iterator

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.sharding import local_part
from rollq.pipeline.system.memory import refusing_if_out_of_memory
from rollq.pipeline.training.ranks.sharded_policy import ShardedPolicy
from rollq.pipeline.training.ranks.start import start_reference


class ShardedReference:
    """A rank's `Reference`: the policy with its first adapter put back, or else a second model."""

    def __init__(self, inputs: Inputs, untrained: ShardedPolicy) -> None:
        self._inputs = inputs
        self._policy = untrained
        swaps_adapters = inputs.job.lora and inputs.job.needs_reference
        # This rank's shard of each weight of the adapter that is not in the model at the moment.
        self._other_adapter = {
            name: local_part(weight.detach())[0].clone()
            for name, weight in untrained.model.named_parameters()
            if swaps_adapters and weight.requires_grad
        }

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Policy]:
        if not self._inputs.job.lora:
            yield self._second_model
            return
        self._swap_adapters()
        yield self._policy
        self._swap_adapters()

    @functools.cached_property
    def _second_model(self) -> ShardedPolicy:
        with refusing_if_out_of_memory("the reference model"):
            return start_reference(self._inputs)

    def _swap_adapters(self) -> None:
        weights = dict(self._policy.model.named_parameters())
        for name, other in self._other_adapter.items():
            shard, _first_index = local_part(weights[name].detach())
            self._other_adapter[name] = shard.clone()
            shard.copy_(other)
