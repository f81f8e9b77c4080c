"""AdamW with its schedule and gradient clipping."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch.nn import Parameter

from rollq.pipeline.models.sharding import whole
from rollq.schemas.job import TrainConfig


def schedule_factor(train: TrainConfig, step: int) -> float:
    """The share of the peak learning rate. Neither the first step nor the last gets 0."""
    if step <= train.warmup_steps:
        return step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[train.schedule]


class Optimiser:
    """Each part is some parameters with their peak rate, and has its gradient clipped alone."""

    def __init__(
        self, parts: Sequence[tuple[Iterable[Parameter], float]], train: TrainConfig
    ) -> None:
        self._max_norm = train.max_grad_norm
        self._parts = [[p for p in parameters if p.requires_grad] for parameters, _ in parts]
        groups = [
            {
                "params": [p for p in parameters if (p.ndim >= 2) == is_matrix],
                "weight_decay": train.weight_decay * is_matrix,
                "peak": peak,
            }
            for parameters, (_, peak) in zip(self._parts, parts, strict=True)
            for is_matrix in (True, False)
        ]
        betas = (train.adam_beta1, train.adam_beta2)
        self._adamw = torch.optim.AdamW(groups, betas=betas, eps=train.adam_epsilon, fused=True)

    def drop_gradients(self) -> None:
        self._adamw.zero_grad()

    def step(self, factor: float) -> float:
        """Returns the first part's gradient norm, or NaN if any is not finite and none applied."""
        norms = [whole(torch.nn.utils.get_total_norm(map(_gradient, p))) for p in self._parts]
        finite = all(norm.isfinite() for norm in norms)
        if finite:
            for part, norm in zip(self._parts, norms, strict=True):
                if 0 < self._max_norm < norm:
                    torch.nn.utils.clip_grads_with_norm_(part, self._max_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = group["peak"] * factor
            self._adamw.step()
        self.drop_gradients()
        return float(norms[0]) if finite else math.nan

    def state_of(self, parameter: Parameter) -> dict[str, torch.Tensor]:
        """AdamW's own dictionary, which is empty before its first step."""
        state: dict[str, torch.Tensor] = self._adamw.state[parameter]
        return state

    def move_to(self, device: torch.device) -> None:
        for state in self._adamw.state.values():
            state.update({name: tensor.to(device) for name, tensor in state.items()})


def _gradient(parameter: Parameter) -> torch.Tensor:
    # AdamW passes over a missing gradient, but moves by its momentum on a zero one.
    # Leaving out rollouts that have no gradient must not change the result.
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
