"""Loads policies onto the device."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
)

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import DTYPES, find_device
from rollq.pipeline.models.paths import attention_for, policy_for
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.weights.conversion import Conversion
from rollq.pipeline.models.weights.four_bit import BLOCK, put_in_four_bit_layers
from rollq.pipeline.models.weights.tensor_files import TensorFiles, fetch
from rollq.pipeline.models.weights.wrappers import freeze_all_but_text, is_saved_as_wrapper
from rollq.schemas.errors import RollqError

transformers.logging.disable_progress_bar()

CPU = torch.device("cpu")

# A model's tensors, by their names in its `state_dict`.
NamedTensors = Iterable[tuple[str, Tensor]]


def load_start(inputs: Inputs, *, trainable: bool = False) -> Policy:
    """Loads the model that a job starts from, without any adapter."""
    settings = inputs.job.model
    dtype = DTYPES[settings.dtype]
    weights_dtype = torch.float32 if trainable else dtype
    device = find_device()
    if inputs.is_quantised:
        model = empty_start(inputs, weights_dtype)
        _fill(model, read_start(inputs, model), device)
    else:
        model = _move(load_plain_start(inputs, weights_dtype), device)
    return policy_for(model, dtype, DTYPES.get(settings.head_dtype))


def load_plain_start(inputs: Inputs, dtype: torch.dtype) -> Any:
    """Loads the transformers model of version 0 into host memory, with no layer in 4 bits.

    Its weights have the values that the job computes with.
    """
    if not inputs.is_quantised:
        revision = inputs.hub_revision
        return load_model(inputs.model_source, dtype, revision, whole=inputs.keeps_model_whole)
    model = empty_model(inputs.model_folder, dtype, whole=inputs.keeps_model_whole)
    _fill(model, read_files(model, start_files(inputs)), CPU)
    return model


def load_version(inputs: Inputs, folder: Path) -> Policy:
    """Loads the version in a folder, of a job that trains all weights."""
    settings = inputs.job.model
    dtype = DTYPES[settings.dtype]
    if inputs.quantization:
        # Unlike `from_pretrained`, this applies the scales that rollq 0.1 stored in such versions.
        model = empty_start(inputs, dtype)
        _fill(model, read_files(model, TensorFiles(folder)), find_device())
    else:
        model = load_model(str(folder), dtype, None, whole=inputs.keeps_model_whole)
        model = _move(model, find_device())
    return policy_for(model, dtype, DTYPES.get(settings.head_dtype))


def load_policy(
    path: str,
    dtype: torch.dtype,
    revision: str | None = None,
    trainable: bool = False,
    device: torch.device | None = None,
) -> Policy:
    """Loads a policy that computes in `dtype`. A `trainable` one has float32 weights."""
    model = load_model(path, torch.float32 if trainable else dtype, revision)
    return policy_for(_move(model, device or find_device()), dtype)


def load_into(policy: Policy, folder: Path) -> None:
    """Copies the version in a folder into a policy's own tensors, a tensor at a time."""
    _copy(policy.model, read_files(policy.model, TensorFiles(folder)))


def load_start_into(policy: Policy, inputs: Inputs) -> None:
    """Copies version 0 into a policy's own tensors, for a job that trains all weights."""
    _copy(policy.model, read_start(inputs, policy.model))


def empty_start(inputs: Inputs, dtype: torch.dtype | None = None) -> Any:
    """Makes the model that `load_start` would load, on the meta device."""
    dtype = dtype or DTYPES.get(inputs.job.model.dtype)
    model = empty_model(inputs.model_folder, dtype, whole=inputs.keeps_model_whole)
    # A 4-bit checkpoint keeps its own codes, which bitsandbytes takes to be FP4 unless it says so.
    code = inputs.quantization.get("bnb_4bit_quant_type", "fp4") if inputs.is_four_bit else "nf4"
    put_in_four_bit_layers(model, inputs.four_bit_layers, code)
    return model


def empty_model(folder: Path | str, dtype: torch.dtype | None = None, *, whole: bool = True) -> Any:
    """Makes the model that `load_policy` would load from a folder, on the meta device."""
    config = AutoConfig.from_pretrained(folder)
    drop_quantization(config)
    attention = attention_for(config.get_text_config())
    with torch.device("meta"):
        model = _auto_class(config, whole).from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    # As `from_pretrained` does. With a router's bias rounded, tokens would go to other experts.
    for name, buffer in model.named_buffers():
        is_kept = any(part in name for part in model._keep_in_fp32_modules_strict)
        if is_kept and buffer.is_floating_point():
            buffer.data = buffer.data.float()
    if whole:
        freeze_all_but_text(model)
    return model


def load_model(path: str, dtype: torch.dtype, revision: str | None, *, whole: bool = True) -> Any:
    """Loads a transformers model into host memory, dequantised, and refuses an incomplete one.

    A `whole` multimodal model has the checkpoint's class, and only its text model is trained.
    Else it is what `AutoModelForCausalLM` makes of it, with nothing frozen.
    """
    # Not by its name: without the hub, transformers would say that the model has no weights.
    folder = fetch(path, revision)
    config = AutoConfig.from_pretrained(folder)
    if drop_quantization(config):
        model = empty_model(folder, dtype, whole=whole)
        _fill(model, read_files(model, TensorFiles(folder)), CPU)
        return model
    model, loading = _auto_class(config, whole).from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation=attention_for(config.get_text_config()),
        # Sampling follows the job alone, and a checkpoint's own settings may refuse to be saved.
        generation_config=GenerationConfig(),
        output_loading_info=True,
    )
    refuse_missing_weights(path, loading)
    if whole:
        freeze_all_but_text(model)
    return model


def start_files(inputs: Inputs, only: Collection[str] | None = None) -> TensorFiles:
    """Opens the checkpoint that a job starts from, or the part of it with the named tensors."""
    folder = fetch(inputs.model_source, inputs.hub_revision, only)
    return TensorFiles(folder, in_four_bits=inputs.four_bit_layers.values())


def read_start(inputs: Inputs, model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor of `empty_start`'s model from version 0, whole and in host memory.

    It also tells `model` how the checkpoint names them, for when it is saved.
    """
    files = start_files(inputs)
    if not files.names:
        # The hub has some models only in torch's own format, which is read all at once.
        loaded = load_plain_start(inputs, model.dtype)
        model._weight_conversions = loaded._weight_conversions
        tensors: dict[str, Tensor] = loaded.state_dict()
        return iter(tensors.items())
    plain_model = empty_model(inputs.model_folder, whole=inputs.keeps_model_whole)
    conversion = _convert(plain_model, files)
    model._weight_conversions = conversion.used_rules
    return _read_with_four_bits(conversion, files, inputs.four_bit_layers)


def read_files(model: Any, files: TensorFiles) -> Iterator[tuple[str, Tensor]]:
    """Yields each of a model's tensors from some files, and tells it how those name them."""
    conversion = _convert(model, files)
    model._weight_conversions = conversion.used_rules
    return conversion.read(files)


def compute_buffers(model: Any, device: torch.device) -> None:
    """Gives a model on the meta device the buffers that no file has, such as rotary frequencies."""
    for _, buffer in model.named_non_persistent_buffers():
        torch.utils.swap_tensors(buffer, torch.empty_like(buffer, device=CPU))
    # It draws nothing for weights on the meta device. On the CPU, as `from_pretrained` computes.
    model.initialize_weights()
    for _, buffer in model.named_non_persistent_buffers():
        buffer.data = buffer.data.to(device)


def refuse_missing_weights(path: str, loading: dict[str, Any]) -> None:
    missing = sorted(loading["missing_keys"])
    if missing:
        raise RollqError(
            f"the checkpoint {path} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}, which would start out random. Use a complete checkpoint."
        )


def _auto_class(config: Any, whole: bool) -> Any:
    is_multimodal = whole and is_saved_as_wrapper(config)
    return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def drop_quantization(config: Any) -> bool:
    """Makes a configuration that of the dequantised model, and returns whether it changed."""
    dropped = [
        vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())
    ]
    return any(dropped)


def _convert(model: Any, files: TensorFiles) -> Conversion:
    conversion = Conversion(model, files.names)
    refuse_missing_weights(f"in {files.folder}", {"missing_keys": conversion.missing})
    return conversion


def _read_with_four_bits(
    conversion: Conversion, files: TensorFiles, layers: dict[str, str]
) -> Iterator[tuple[str, Tensor]]:
    yield from conversion.read(files, without={f"{layer}.weight" for layer in layers})
    for layer, stored_name in layers.items():
        matrix = files.read_four_bit(stored_name)
        conversion.check_shape(f"{layer}.weight", matrix.shape)
        if matrix.block != BLOCK:
            raise RollqError(
                f"the checkpoint's {stored_name} has blocks of {matrix.block} weights, not "
                f"{BLOCK}. Use the model's unquantised checkpoint."
            )
        yield f"{layer}.packed", matrix.packed
        yield f"{layer}.absmax", matrix.absmax


def _fill(model: Any, tensors: NamedTensors, device: torch.device) -> None:
    """Gives a model on the meta device its tensors. What is tied or frozen stays so."""
    compute_buffers(model, device)
    targets = model.state_dict(keep_vars=True)
    for name, tensor in tensors:
        target = targets[name]
        placed = tensor.to(device, target.dtype, copy=True, memory_format=torch.contiguous_format)
        if isinstance(target, torch.nn.Parameter):
            placed = torch.nn.Parameter(placed, target.requires_grad)
        torch.utils.swap_tensors(target, placed)


@torch.no_grad()
def _copy(model: Any, tensors: NamedTensors) -> None:
    targets = model.state_dict(keep_vars=True)
    for name, tensor in tensors:
        targets[name].copy_(tensor)


def _move(model: Any, device: torch.device) -> Any:
    for parameter in model.parameters():
        # A copy even on the CPU: where a mapped file puts a matrix can change how it is rounded.
        parameter.data = parameter.data.to(device, copy=True)
    return model.to(device)
