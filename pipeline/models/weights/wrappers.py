"""Finds the text model inside a multimodal model, which is its wrapper."""

from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    PreTrainedConfig,
)


def is_saved_as_wrapper(config: PreTrainedConfig) -> bool:
    """Whether a checkpoint holds a multimodal model around a causal text model."""
    if "text_config" not in config.sub_configs:
        return False
    text_config = config.get_text_config()
    if config.is_encoder_decoder or text_config.is_encoder_decoder:
        return False
    # Some checkpoints have a wrapper's configuration, but only its text model.
    text_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text_config), None)
    if text_class and config.architectures == [text_class.__name__]:
        return False
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING


def is_wrapper(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that text passes through, by name, outermost first."""
    if not is_wrapper(model):
        return dict(model.named_modules())
    inside = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def name_of(module: nn.Module, model: nn.Module) -> str:
    return str(next(name for name, candidate in model.named_modules() if candidate is module))


def freeze_all_but_text(model: Any) -> None:
    """Keeps the optimiser off a wrapper's other parts, which weight decay would wear away."""
    modules = text_modules(model).values()
    in_text = {weight for module in modules for weight in module.parameters(recurse=False)}
    for weight in model.parameters():
        if weight not in in_text:
            weight.requires_grad_(False)
