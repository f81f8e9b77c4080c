"""The models of a LoRA job: one frozen model, into which each version's adapter is copied."""

import functools

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.pipeline.models.weights.loading import load_start
from rollq.pipeline.models.weights.lora import (
    WEIGHTS_FILE,
    adapter_weights,
    add_adapter,
    as_published,
    save_adapter,
)
from rollq.pipeline.models.weights.saving import Weights
from rollq.pipeline.system.memory import refusing_if_out_of_memory
from rollq.pipeline.versions import START, Save, Version


class Adapters:
    """The `Models` of a LoRA job, which are one frozen model with one adapter loaded at a time."""

    def __init__(self, inputs: Inputs) -> None:
        self._job = inputs.job
        with refusing_if_out_of_memory("the model's weights"):
            self._policy = load_start(inputs)
            self._peft_model = add_adapter(self._policy.model, inputs)
        self._start_weights = adapter_weights(self._peft_model)
        # The adapter in training is kept here, as another one may take its place in the model.
        self._trained_weights: Weights = {}
        self._trained_key: str | None = None
        # The version that is in the model. None while the adapter there is being trained.
        self._loaded_key: str | None = START.key

    def policy(self, version: Version) -> Policy:
        if version.key == self._loaded_key:
            return self._policy
        if version.key == self._trained_key:
            self._load(as_published(self._trained_weights, self._job))
        elif version.open is None:
            self._load(self._start_weights)
        else:
            with version.open() as folder:
                self._load(load_file(folder / WEIGHTS_FILE))
        self._loaded_key = version.key
        return self._policy

    def reference(self) -> Policy:
        return self.policy(START)

    def start_training(self) -> Policy:
        self._trained_key = None
        self._load(self._start_weights)
        spread_master_weights(self._peft_model, self._job)
        self._trained_weights = adapter_weights(self._peft_model)
        return self._policy

    def resume_training(self) -> None:
        self._load(self._trained_weights)

    def mark_changing(self) -> None:
        self._trained_key = None

    def mark_trained(self, key: str) -> None:
        self._trained_weights = adapter_weights(self._peft_model)
        self._trained_key = key

    def copy_weights(self) -> Save:
        return functools.partial(save_adapter, self._peft_model, self._trained_weights, self._job)

    def stop_training(self) -> None:
        self._trained_weights = {}
        self._trained_key = None

    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        self._peft_model.to(device, non_blocking=non_blocking)

    def _load(self, weights: Weights) -> None:
        """Copies an adapter's weights into the model."""
        self._loaded_key = None
        set_peft_model_state_dict(self._peft_model, dict(weights))
