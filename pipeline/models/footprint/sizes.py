"""Counts what decides a model's memory, by walking its modules. It needs no weights."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import DTYPES
from rollq.pipeline.models.fast_path.architectures import why_not_fast
from rollq.pipeline.models.layers import layers_of
from rollq.pipeline.models.weights.four_bit import FourBitLinear
from rollq.pipeline.models.weights.loading import empty_model, empty_start
from rollq.schemas.sections.algorithms.teacher import TeacherModel

# The part of a parameter's or a module's name that marks it as an adapter's.
ADAPTER = "lora_"


class LayerSizes(NamedTuple):
    """One decoder layer: its weights, and the numbers for each token that pass its parts."""

    weights: int
    # Of those, the matrices of linear layers and of experts. Autocast copies them.
    linear_weights: int
    expert_weights: int
    # The inputs and the outputs of its linear layers, and of the experts that a token goes to.
    linear_numbers: int
    expert_numbers: int
    norm_numbers: int
    # The width of its recurrent part, which linear attention and state space layers have.
    recurrent_channels: int


@dataclass(frozen=True)
class ModelSizes:
    """The counts of one model. Those of activations are of its text model alone."""

    # Without any adapter.
    weights: int
    four_bit_weights: int
    # The adapter's, if it has one. A multimodal model's other parts are never trained.
    trained_weights: int
    layers: list[LayerSizes]
    # Whether the backward pass can run the layers again. If not, `layers` has all as one.
    can_checkpoint: bool
    width: int
    vocabulary: int
    # The most tokens that the model takes, or 0 if it states no limit.
    context: int
    # The numbers that a token leaves in the cache of one layer: a key and a value.
    cached_per_layer: int
    # For each layer with attention, its sliding window or None.
    windows: list[int | None]
    # Whether its architecture takes the fast path.
    is_fast: bool


def measure_job(inputs: Inputs) -> ModelSizes:
    """Measures a job's policy, with its adapter if it has one."""
    with warnings.catch_warnings(action="ignore"):
        model = empty_start(inputs)
        if inputs.job.lora:
            from rollq.pipeline.models.weights.lora import add_adapter

            add_adapter(model, inputs)
    return measure(model)


def teacher_bytes(inputs: Inputs) -> int:
    """Returns the bytes of the weights of a job's teacher, or 0 if no worker loads one."""
    job = inputs.job
    teacher = job.algorithm.taught_by
    if not isinstance(teacher, TeacherModel):
        return 0
    dtype = DTYPES[job.model.dtype_of_other(teacher.dtype)]
    return int(empty_model(inputs.teacher_folder).num_parameters()) * dtype.itemsize


def measure(model: Any) -> ModelSizes:
    """Measures a transformers model, which may be empty, quantised or sharded."""
    config = model.config.get_text_config()
    body = model.base_model if config is model.config else model.get_decoder()
    layers = layers_of(body)
    heads = _setting(config, "num_attention_heads") or 1
    width = _setting(config, "hidden_size")
    head_width = _setting(config, "head_dim") or width // heads
    key_width = head_width * (_setting(config, "num_key_value_heads") or heads)
    # These norms have one head's weights, and run on all heads.
    norm_widths = {"q_norm": heads * head_width, "k_norm": key_width}
    experts = _setting(config, "num_experts_per_tok") or _setting(config, "top_k_experts") or 1
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return ModelSizes(
        weights=_count_weights(model),
        four_bit_weights=_count_four_bit_weights(model),
        trained_weights=sum(weight.numel() for weight in trained),
        layers=[_measure_layer(layer, norm_widths, experts) for layer in layers or [body]],
        can_checkpoint=bool(layers),
        width=width,
        vocabulary=config.vocab_size,
        context=_setting(config, "max_position_embeddings"),
        cached_per_layer=2 * key_width,
        windows=_windows(config, body),
        is_fast=why_not_fast(config) is None,
    )


def _measure_layer(layer: nn.Module, norm_widths: dict[str, int], experts: int) -> LayerSizes:
    linear_weights = expert_weights = 0
    linear_numbers = expert_numbers = norm_numbers = recurrent_channels = 0
    for name, module in layer.named_modules():
        if ADAPTER in name or isinstance(module, nn.Embedding):
            continue
        if isinstance(module, nn.Conv1d):
            recurrent_channels += module.in_channels
            continue
        if isinstance(module, FourBitLinear):
            linear_numbers += module.in_features + module.out_features
            continue
        for weight_name, weight in module.named_parameters(recurse=False):
            shape = tuple(weight.shape)
            if len(shape) == 3:
                expert_weights += math.prod(shape)
                expert_numbers += experts * sum(shape[1:])
            elif weight_name != "weight":
                continue
            elif len(shape) == 2:
                linear_weights += math.prod(shape)
                linear_numbers += sum(shape)
            else:
                norm_numbers += norm_widths.get(name.rpartition(".")[2], shape[0])
    return LayerSizes(
        weights=_count_weights(layer),
        linear_weights=linear_weights,
        expert_weights=expert_weights,
        linear_numbers=linear_numbers,
        expert_numbers=expert_numbers,
        norm_numbers=norm_numbers,
        recurrent_channels=recurrent_channels,
    )


def _windows(config: Any, body: nn.Module) -> list[int | None]:
    attentions = sum(type(module).__name__.endswith("Attention") for module in body.modules())
    # Some architectures wrap one attention module in another.
    attentions = min(attentions, _setting(config, "num_hidden_layers"))
    sliding = list(getattr(config, "layer_types", None) or []).count("sliding_attention")
    window = _setting(config, "sliding_window") or None
    return [window if index < sliding else None for index in range(attentions)]


def _setting(config: Any, name: str) -> int:
    """Reads a whole number of a configuration, or 0 if it has none for all of its layers."""
    try:
        value = getattr(config, name)
    except (AttributeError, RuntimeError):
        return 0
    return value if isinstance(value, int) else 0


def _count_weights(module: nn.Module) -> int:
    named = module.named_parameters()
    unpacked = sum(weight.numel() for name, weight in named if ADAPTER not in name)
    return unpacked + _count_four_bit_weights(module)


def _count_four_bit_weights(module: nn.Module) -> int:
    layers = [layer for layer in module.modules() if isinstance(layer, FourBitLinear)]
    return sum(layer.in_features * layer.out_features for layer in layers)
