"""Makes a mixture of experts compute under autocast in the precisions that a sampler uses.

Left alone, autocast misses the experts' products, which belong in bfloat16, and rounds those of
a router that asks for float32.
"""

import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

# The name under which transformers knows `_grouped_experts`.
AUTOCAST_EXPERTS = "rollq_grouped_mm"
# transformers keeps no table of the routers that multiply in float32.
FLOAT32_PRODUCT = re.compile(r"linear\(\s*hidden_states\.(float\(\)|type\(torch\.float32\))")


def set_expert_precisions(model: nn.Module) -> None:
    """Puts a model's experts under autocast, and takes its float32 routers out of it, in place."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "_experts_implementation", None) == "grouped_mm":
            config._experts_implementation = {"": AUTOCAST_EXPERTS}
        if _is_float32_router(type(module)):
            module.forward = functools.partial(_route_without_autocast, module)


class _CastExperts:
    """Stands in for a layer's experts, with their matrices cast to another precision."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts = experts
        self._dtype = dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        is_stack_of_matrices = isinstance(value, Tensor) and value.ndim == 3
        return value.to(self._dtype) if is_stack_of_matrices else value


def _grouped_experts(experts: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs transformers' grouped products, which follow the weights, in autocast's precision."""
    device = hidden_states.device.type
    if torch.is_autocast_enabled(device):
        experts = _CastExperts(experts, torch.get_autocast_dtype(device))
    return grouped_mm_experts_forward(experts, hidden_states, *args, **kwargs)


def _is_float32_router(kind: type[nn.Module]) -> bool:
    is_router = kind.__name__.endswith("Router")
    return is_router and bool(FLOAT32_PRODUCT.search(inspect.getsource(kind.forward)))


def _route_without_autocast(router: nn.Module, hidden_states: Tensor, *args: Any) -> Any:
    """Runs a router as it is written. In bfloat16, close scores tie and pick other experts."""
    with torch.autocast(hidden_states.device.type, enabled=False):
        return type(router).forward(router, hidden_states, *args)


ExpertsInterface.register(AUTOCAST_EXPERTS, _grouped_experts)
