"""AdamW with its schedule and gradient clipping."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from rollq.pipeline.models.sharding import whole
from rollq.schemas.sections.train import TrainConfig

# As in torch's own `clip_grad_norm_`.
NORM_EPSILON = 1e-6


def schedule_factor(train: TrainConfig, step: int) -> float:
    """Returns a step's share of the peak learning rate. Neither the first nor the last gets 0."""
    if step <= train.warmup_steps:
        return step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    if train.schedule == "linear":
        return 1 - progress
    if train.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0


class Optimiser:
    """AdamW over one or more parts, such as the policy and PPO's value head.

    A part is some parameters with their peak learning rate. Each part's gradient is clipped alone.
    """

    def __init__(
        self, parts: Sequence[tuple[Iterable[Parameter], float]], train: TrainConfig
    ) -> None:
        self._max_norm = train.max_grad_norm
        self._parts: list[list[Parameter]] = []
        groups: list[dict[str, Any]] = []
        for parameters, peak in parts:
            trained = [parameter for parameter in parameters if parameter.requires_grad]
            self._parts.append(trained)
            matrices = [parameter for parameter in trained if parameter.ndim >= 2]
            biases_and_scales = [parameter for parameter in trained if parameter.ndim < 2]
            groups.append({"params": matrices, "weight_decay": train.weight_decay, "peak": peak})
            groups.append({"params": biases_and_scales, "weight_decay": 0.0, "peak": peak})
        betas = (train.adam_beta1, train.adam_beta2)
        self._adamw = torch.optim.AdamW(groups, betas=betas, eps=train.adam_epsilon, fused=True)

    def drop_gradients(self) -> None:
        self._adamw.zero_grad()

    def step(self, factor: float, divisor: float = 1.0) -> float:
        """Divides, clips and applies the gradients, at `factor` times each part's peak rate.

        Returns the first part's gradient norm. If any part's norm is not finite, it changes no
        weight and returns NaN.
        """
        norms = [_gradient_norm(part) / divisor for part in self._parts]
        if not all(norm.isfinite() for norm in norms):
            self.drop_gradients()
            return math.nan
        for part, norm in zip(self._parts, norms, strict=True):
            is_clipped = 0 < self._max_norm < norm
            clipping = float(self._max_norm / (norm + NORM_EPSILON)) if is_clipped else 1.0
            # One sweep over the gradients does both.
            if clipping != divisor:
                torch._foreach_mul_(list(map(_ensure_gradient, part)), clipping / divisor)
        for group in self._adamw.param_groups:
            group["lr"] = group["peak"] * factor
        self._adamw.step()
        self.drop_gradients()
        return float(norms[0])

    def state_of(self, parameter: Parameter) -> dict[str, torch.Tensor]:
        """Returns AdamW's own dictionary for a parameter, which is empty before the first step."""
        state: dict[str, torch.Tensor] = self._adamw.state[parameter]
        return state

    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        for state in self._adamw.state.values():
            for name, tensor in state.items():
                state[name] = tensor.to(device, non_blocking=non_blocking)


def _gradient_norm(parameters: Iterable[Parameter]) -> torch.Tensor:
    return whole(torch.nn.utils.get_total_norm(map(_ensure_gradient, parameters)))


def _ensure_gradient(parameter: Parameter) -> torch.Tensor:
    """Returns a parameter's gradient, after setting a missing one to zeros.

    AdamW passes over a missing gradient, but moves by its momentum on a zero one. Leaving out
    rollouts that have no gradient must not change the result.
    """
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
