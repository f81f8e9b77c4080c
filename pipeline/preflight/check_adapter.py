"""Tries a job's LoRA adapter on its model without weights, and finds whether vLLM can serve it."""

import json
import warnings
from typing import Any

from safetensors.torch import load_file, save_file

from rollq.pipeline.inputs import ADAPTER_CONFIG, Inputs
from rollq.pipeline.models.weights.loading import empty_start
from rollq.pipeline.models.weights.lora import WEIGHTS_FILE, add_adapter
from rollq.pipeline.models.weights.lora_targets import (
    fused_experts,
    has_experts,
    matches,
    why_vllm_cannot_adapt,
)
from rollq.pipeline.models.weights.wrappers import is_wrapper, name_of, text_modules
from rollq.schemas.errors import InputError, suggest

# What peft puts before the name of each of an adapter's tensors.
PEFT_PREFIX = "base_model.model."
ATTENTION_ONLY = (
    "lora: on a mixture of experts the adapter is only on the attention layers. To adapt the "
    "experts, name them in lora.target_modules; then transformers samples, not vLLM."
)


def check_adapter(inputs: Inputs) -> None:
    """Refuses an adapter that does not fit the model, and adds what it learns to the findings."""
    lora = inputs.job.lora
    assert lora
    model = empty_start(inputs)
    if inputs.has_adapter and is_wrapper(model):
        _move_into_wrapper(inputs, model)
    wrapped = _try_adapter(inputs)
    findings = inputs.read_findings()
    if (
        inputs.keeps_model_whole
        and has_experts(model)
        and not (lora.target_modules or lora.adapter)
    ):
        findings.notes["model_lora_default"] = ATTENTION_ONLY
    layers = wrapped.targeted_module_names
    findings.adapted_layers = sorted({name.rpartition(".")[2] for name in layers})
    findings.why_not_vllm = _why_not_vllm(model, layers, wrapped.targeted_parameter_names)
    inputs.write_findings(findings)


def _try_adapter(inputs: Inputs) -> Any:
    """Returns peft's wrapper of the adapted model, on the meta device."""
    assert inputs.job.lora
    targets = inputs.job.lora.target_modules or []
    model = empty_start(inputs)
    modules = text_modules(model) if inputs.keeps_model_whole else dict(model.named_modules())
    layers = [name for name, module in modules.items() if hasattr(module, "weight")]
    layers += fused_experts(model)
    try:
        with warnings.catch_warnings(action="ignore"):
            wrapped = add_adapter(model, inputs)
    except (ValueError, RuntimeError, TypeError) as error:
        if "because they are fused" not in str(error):
            _refuse_unknown_targets(targets, layers)
        raise InputError(
            f"lora: peft cannot put it on {inputs.job.model.path}: {str(error)[:300]} "
            "Name linear layers, or an adapter that was made for this model."
        ) from None
    # peft would pass over a misspelt name if another one matches. It translates those of experts.
    config = wrapped.active_peft_config
    translated = set(targets) - set(config.target_modules) if config.target_parameters else set()
    _refuse_unknown_targets([name for name in targets if name not in translated], layers)
    return wrapped


def _refuse_unknown_targets(targets: list[str], layers: list[str]) -> None:
    for target in targets:
        if not matches(target, layers):
            fix = suggest(target, {name.rpartition(".")[2] for name in layers})
            raise InputError(f"lora.target_modules: the model has no layer '{target}'. {fix}")


def _why_not_vllm(model: Any, layers: list[str], fused_weights: list[str]) -> str | None:
    if fused_weights:
        return "rollq cannot give vLLM an adapter on experts or on their router"
    in_text_model = text_modules(model)
    for name in layers:
        if name not in in_text_model:
            return f"vLLM runs only the text model, and the adapter is also on {name}"
        reason = why_vllm_cannot_adapt(model, name)
        if reason:
            return reason
    return None


def _move_into_wrapper(inputs: Inputs, model: Any) -> None:
    """Renames the job's copy of an adapter that was made for the text model on its own."""
    folder = inputs.adapter_folder
    weights = load_file(folder / WEIGHTS_FILE)
    alone = f"{PEFT_PREFIX}model."
    inside = f"{PEFT_PREFIX}{name_of(model.get_decoder(), model)}."
    if not any(name.startswith(f"{alone}layers.") for name in weights):
        return
    # Copies, as the file is about to be replaced.
    weights = {name.replace(alone, inside, 1): tensor.clone() for name, tensor in weights.items()}
    (folder / WEIGHTS_FILE).unlink()  # It may be a link to a file that other jobs have too.
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    adapted = {name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in weights}
    modules = text_modules(model)
    layers = sorted(name for name in adapted if hasattr(modules.get(name), "weight"))
    config = inputs.adapter_config | {"target_modules": layers}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
