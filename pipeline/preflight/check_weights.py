"""Compares a checkpoint's tensors with its model by name, and refuses what cannot be trained."""

import importlib.util
import inspect
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.pytorch_utils import Conv1D

from rollq.pipeline.inputs import (
    MODEL_CONFIG,
    Inputs,
    ModelFindings,
    quantization_of,
    read_model_config,
)
from rollq.pipeline.models.weights.conversion import Conversion
from rollq.pipeline.models.weights.four_bit import INSTALL_ADVICE
from rollq.pipeline.models.weights.hub import SINGLE_FILE, file_names, read_index
from rollq.pipeline.models.weights.loading import empty_model, refuse_missing_weights
from rollq.pipeline.models.weights.lora_targets import has_experts
from rollq.pipeline.models.weights.quantised import endings_by_tensor, is_four_bit
from rollq.pipeline.models.weights.tensor_files import TensorFiles
from rollq.pipeline.models.weights.wrappers import is_saved_as_wrapper, is_wrapper, text_modules
from rollq.schemas.errors import InputError, RollqError

# The ends of the names of architectures that are no language models to sample from.
OTHER_TASKS = ("Classification", "MaskedLM", "QuestionAnswering")
# The values of `quant_method` that rollq dequantises, besides bitsandbytes in 4 bits.
DEQUANTISED = {"fp8": "FP8", "mxfp4": "MXFP4"}
UNQUANTISED_ADVICE = (
    "Name the model's unquantised checkpoint, and to train it in 4 bits set model.quantize=nf4 "
    "with lora."
)

# The endings of each plain tensor's parts, by its name.
Endings = dict[str, list[str]]


def check_language_model(folder: Path, key: str, path: str) -> Any:
    """Returns the configuration in a folder, or refuses the job's `key` if that writes no text."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    saved_as = (config.architectures or [config.model_type])[0]
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_saved_as_wrapper(config)
    if not is_causal or saved_as.endswith(OTHER_TASKS):
        raise InputError(
            f"{key}: {path} is a {saved_as}, not a causal language model. "
            "Name one that AutoModelForCausalLM loads, or a multimodal model around one."
        )
    return config


def check_loadable(folder: Path, key: str, path: str) -> None:
    """Refuses a model that is only to be run, if rollq cannot undo its quantisation."""
    quantization = quantization_of(folder)
    if quantization and quantization.get("quant_method") not in DEQUANTISED:
        raise InputError(
            f"{key}: {path} is quantised in a way that rollq cannot undo. Name its unquantised "
            "checkpoint, or serve it with vLLM."
        )


def check_weights(inputs: Inputs) -> None:
    """Refuses a checkpoint that cannot be trained faithfully, and stores how this one is loaded."""
    stored_as = _check_quantisation(inputs)
    model = empty_model(inputs.model_folder)
    _check_that_it_runs_on_text(inputs, model)
    findings = inputs.read_findings()
    findings.model = ModelFindings()
    if inputs.awaits_weights:
        inputs.write_findings(findings)
        return  # They are checked once they are there.
    stored_names = _stored_names(inputs)
    if stored_names is None:
        findings.notes["model_unlisted"] = _on_unlisted_tensors(inputs)
    else:
        endings = endings_by_tensor(stored_names)
        conversion = Conversion(model, endings)
        _check_tensors(inputs, model, endings, conversion)
        is_local = not inputs.hub_revision
        if is_local and conversion.has_own_head(TensorFiles(inputs.model_folder)):
            _untie_embeddings(inputs.model_folder)
        findings.model.extra_tensors = conversion.extra
        if inputs.job.model.quantize:
            findings.model.four_bit_layers = _four_bit_layers(inputs, model, endings, conversion)
    if inputs.job.model.quantize:
        findings.notes["model_quantised"] = _on_four_bits(inputs, model)
    elif stored_as:
        findings.notes["model_quantised"] = (
            f"model: the checkpoint is in {stored_as}. It is dequantised, so it is trained, "
            "sampled and exported at the size of model.dtype."
        )
    inputs.write_findings(findings)


def _check_quantisation(inputs: Inputs) -> str | None:
    """Refuses a quantisation that rollq cannot undo, and returns the name of one that it can."""
    model = inputs.job.model
    if (model.quantize or inputs.is_four_bit) and not importlib.util.find_spec("bitsandbytes"):
        cause = (
            f"model: {model.path} is in 4 bits, which" if inputs.is_four_bit else "model.quantize"
        )
        raise InputError(f"{cause} needs bitsandbytes. {INSTALL_ADVICE}")
    if inputs.is_four_bit:
        return "4 bits"
    quantization = inputs.quantization
    method = quantization.get("quant_method")
    if method in DEQUANTISED:
        return DEQUANTISED[method]
    if quantization.get("load_in_8bit"):
        method = "bitsandbytes in 8 bits"
    elif (inputs.model_folder / "hf_quant_config.json").exists():
        method = "ModelOpt"
    elif read_model_config(inputs.model_folder).get("quantization"):
        method = method or "MLX"
    if method or quantization:
        raise InputError(
            f"model: {model.path} is quantised with {method or 'an unnamed method'}, which rollq "
            f"can neither train nor undo. {UNQUANTISED_ADVICE}"
        )
    return None


def _check_that_it_runs_on_text(inputs: Inputs, model: Any) -> None:
    if not is_wrapper(model):
        return
    images = inspect.signature(model.forward).parameters.get("pixel_values")
    needs_images = images is not None and images.default is inspect.Parameter.empty
    if needs_images or model.get_decoder() is model:
        raise InputError(
            f"model: {inputs.job.model.path} is a {type(model).__name__}, which does not run on "
            "text alone. Name its text model."
        )


def _stored_names(inputs: Inputs) -> list[str] | None:
    """Lists the names in the checkpoint's files, or returns None if the hub does not tell them."""
    model = inputs.job.model
    folder = inputs.model_folder
    if not inputs.hub_revision:
        absent = [name for name in file_names(folder) if not (folder / name).exists()]
        if absent:
            raise InputError(f"model: {model.path} has no {absent[0]}. Use a complete checkpoint.")
        return TensorFiles(folder).stored_names
    if read_index(folder):
        return list(read_index(folder))
    file: dict[str, Any] = {
        "repo_id": model.path,
        "filename": SINGLE_FILE,
        "revision": model.revision,
    }
    cached = huggingface_hub.try_to_load_from_cache(**file)
    if isinstance(cached, str):
        return TensorFiles(Path(cached).parent).stored_names
    try:
        return list(huggingface_hub.parse_safetensors_file_metadata(**file).tensors)
    except Exception:
        return None


def _on_unlisted_tensors(inputs: Inputs) -> str:
    problem = f"model: the hub does not list the safetensors weights of {inputs.job.model.path}"
    if inputs.job.model.quantize or inputs.quantization:
        raise InputError(f"{problem}. Load it, call save_pretrained, and name that folder.")
    return f"{problem}, so an export will lack any tensor that transformers does not load."


def _check_tensors(inputs: Inputs, model: Any, endings: Endings, conversion: Conversion) -> None:
    """Refuses a checkpoint that lacks weights, or whose weights are not as config.json says."""
    path = inputs.job.model.path
    has_scales = any(found != [""] for found in endings.values())
    if has_scales and not inputs.quantization:
        raise InputError(
            f"model: {path} has quantised weights, but its config.json does not say how. "
            f"{UNQUANTISED_ADVICE}"
        )
    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())
    if inputs.quantization and (is_transposed or not has_scales):
        raise InputError(
            f"model: {path} is quantised in a layout that rollq cannot undo. {UNQUANTISED_ADVICE}"
        )
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [
        name
        for name in conversion.missing
        if not any(re.search(pattern, name) for pattern in optional)
    ]
    try:
        refuse_missing_weights(path, {"missing_keys": missing})
    except RollqError as error:
        raise InputError(f"model: {error}") from None


def _untie_embeddings(folder: Path) -> None:
    """Makes the job's config.json say what `from_pretrained` concludes from the weights."""
    config = read_model_config(folder)
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    # It may be a link to the user's own file.
    (folder / MODEL_CONFIG).unlink()
    (folder / MODEL_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _four_bit_layers(
    inputs: Inputs, model: Any, endings: Endings, conversion: Conversion
) -> dict[str, str]:
    """Picks the text model's linear layers but the head. A 4-bit checkpoint has picked its own."""
    stored_names = conversion.renamed
    head = model.get_output_embeddings()
    layers = {
        name: stored_names[f"{name}.weight"]
        for name, module in text_modules(model).items()
        if type(module) is nn.Linear and module is not head and f"{name}.weight" in stored_names
    }
    if inputs.is_four_bit:
        layers = {name: stored for name, stored in layers.items() if is_four_bit(endings[stored])}
    if not layers:
        raise InputError(
            f"model.quantize: {inputs.job.model.path} has no layer that rollq can keep in 4 bits. "
            "Remove it."
        )
    return layers


def _on_four_bits(inputs: Inputs, model: Any) -> str:
    note = "model.quantize: the frozen linear layers are kept in 4 bits"
    if has_experts(model):
        note += ", but not the fused experts, which are most of this model"
    if inputs.job.generate.engine == "transformers":
        return f"{note}."
    return (
        f"{note}. vLLM samples from the same weights at the size of model.dtype: if they do not "
        "fit, set generate.engine=transformers."
    )
