"""Finds a model's decoder layers, and puts activation checkpointing on them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from rollq.schemas.errors import RollqError


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_activations(model: nn.Module) -> None:
    """Makes the backward pass run each layer again, in place of keeping its activations.

    transformers' own switch needs training mode, which would turn dropout on.
    """
    layers = layers_of(model)
    if not layers:
        raise RollqError(
            "train.activation_checkpointing: transformers marks no layer of this model as one "
            "that can be run again. Turn it off."
        )
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, type(layer).forward, layer)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
