"""Adds, saves and merges LoRA adapters, with peft."""

import json
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from rollq.pipeline.inputs import ADAPTER_CONFIG, Inputs
from rollq.pipeline.models.devices import DTYPES
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.pipeline.models.sharding import whole
from rollq.pipeline.models.weights.exporting import extra_weights
from rollq.pipeline.models.weights.loading import load_plain_start
from rollq.pipeline.models.weights.lora_targets import ALL_LINEAR, peft_targets
from rollq.pipeline.models.weights.saving import Weights, save_weights
from rollq.pipeline.seeds import derive_seed
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job import Job
from rollq.schemas.sections.lora import DEFAULT_RANK

WEIGHTS_FILE = "adapter_model.safetensors"
# The ways to initialise an adapter that also change the weights of the model under it.
INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def add_adapter(model: PreTrainedModel, inputs: Inputs) -> Any:
    """Puts version 0's adapter into the model's layers, and returns peft's wrapper of the model.

    The adapter is float32, and all other weights are frozen.
    """
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2.
        # Only the CPU's generator is seeded, as that is where peft draws the new weights.
        torch.default_generator.manual_seed(derive_seed("lora", inputs.job.seed))
        wrapped: Any = peft.get_peft_model(model, _peft_config(model, inputs))
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    if inputs.has_adapter:
        _load_users_adapter(wrapped, inputs)
    return wrapped.eval()


def adapter_weights(wrapped: Any) -> Weights:
    """Copies the adapter's weights to host memory."""
    weights = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    return {name: whole(tensor).to("cpu", copy=True) for name, tensor in weights.items()}


def adapter_parameters(wrapped: Any) -> Weights:
    """Returns the adapter's own parameters, by the names that a stored version has for them."""
    own = wrapped.state_dict(keep_vars=True)
    return dict(peft.get_peft_model_state_dict(wrapped, own, save_embedding_layers=False))


def as_published(weights: Weights, job: Job) -> Weights:
    """Rounds an adapter's weights to the job's dtype, as a stored version has them."""
    return {name: tensor.to(DTYPES[job.model.dtype]) for name, tensor in weights.items()}


def save_adapter(wrapped: Any, weights: Weights, job: Job, folder: Path) -> None:
    """Writes what peft's `save_pretrained` does, but with the same bytes in every process."""
    save_file(as_published(weights, job), folder / WEIGHTS_FILE, metadata={"format": "pt"})
    config = wrapped.active_peft_config.to_dict() | {
        "inference_mode": True,
        "base_model_name_or_path": job.model.path,
        "revision": job.model.revision,
    }
    # `default` sorts the sets in it, whose order differs from one process to the next.
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
    (folder / ADAPTER_CONFIG).write_text(text, encoding="utf-8")


def save_merged(inputs: Inputs, adapter: Path, folder: Path) -> None:
    """Writes the job's model with an adapter merged into its weights.

    It merges on the CPU, and holds the model once, in the job's dtype.
    """
    job = inputs.job
    dtype = DTYPES[job.model.dtype]
    model = load_plain_start(inputs, dtype)
    _untie_adapted_embeddings(model, adapter)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|All adapters are already merged")
        wrapped: Any = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        for name, layer in wrapped.named_modules():
            if isinstance(layer, LoraLayer):
                _merge_layer(name, layer, job)
        merged = wrapped.merge_and_unload()
    save_weights(merged, dtype, folder, extra_weights(inputs))


def _merge_layer(name: str, layer: Any, job: Job) -> None:
    """Merges one layer's adapter in float32, so that the sum is rounded only once."""
    base = layer.get_base_layer().float().requires_grad_()
    # Else rounding would drop each change that is under half a bfloat16 step. It goes by the
    # weights' names, so the layer is given its own.
    spread_master_weights(torch.nn.ModuleDict({name.replace(".", "/"): base}), job)
    layer.merge()
    base.to(DTYPES[job.model.dtype])


def _untie_adapted_embeddings(model: Any, adapter: Path) -> None:
    """Gives the output head a weight of its own, if the adapter is on it or on the embedding.

    What is merged into one of two tied weights would change the other too.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in (embedding, head)]
    with safe_open(adapter / WEIGHTS_FILE, framework="pt") as tensors:
        keys = tensors.keys()
    is_adapted = any(f".{name}." in key for name in names for key in keys)
    if is_adapted and embedding.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _peft_config(model: PreTrainedModel, inputs: Inputs) -> Any:
    """Returns the configuration of the user's adapter, or else that of a new one."""
    if inputs.has_adapter:
        config: Any = peft.PeftConfig.from_pretrained(str(inputs.adapter_folder))
        init = str(getattr(config, "init_lora_weights", True))
        if not isinstance(config, peft.LoraConfig) or init.startswith(INITS_THAT_CHANGE_THE_BASE):
            raise InputError(
                "lora.adapter: only a LoRA adapter on the unchanged model can be trained further. "
                "Merge this one into its model, and name that as `model`."
            )
        config.inference_mode = False
        config.base_model_name_or_path = None
        return config
    lora = inputs.job.lora
    assert lora
    rank = lora.rank or DEFAULT_RANK
    options: dict[str, Any] = {"r": rank, "lora_alpha": lora.alpha or 2 * rank}
    if inputs.keeps_model_whole:
        options |= peft_targets(model, lora.target_modules)
    else:
        options["target_modules"] = lora.target_modules or ALL_LINEAR
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


def _load_users_adapter(wrapped: Any, inputs: Inputs) -> None:
    weights = load_file(inputs.adapter_folder / WEIGHTS_FILE)
    expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    # peft saves a copy of an embedding that has an adapter, in case it was changed.
    base_copies = [name for name in weights if ".base_layer." in name and name not in expected]
    for name in base_copies:
        saved = weights.pop(name)
        base = wrapped.get_parameter(name)
        if not base.is_meta and not torch.equal(saved.to(base), base):
            raise RollqError(f"lora.adapter: it has its own {name}. Merge it into its model first.")
    # peft would leave the layers that the file lacks as they were drawn, with only a warning.
    unmatched = sorted(set(weights) ^ set(expected))
    if unmatched:
        raise ValueError(f"the adapter and the model differ in {unmatched[0]}.")
    peft.set_peft_model_state_dict(wrapped, weights)
