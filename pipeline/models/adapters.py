"""The models of a LoRA job: one frozen model, into which each version's adapter is copied."""

import functools

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.loading import DTYPES, load_policy
from rollq.pipeline.models.lora import (
    WEIGHTS_FILE,
    adapter_weights,
    add_adapter,
    as_published,
    save_adapter,
)
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.saving import Weights
from rollq.pipeline.versions import START, Save, Version


class Adapters:
    def __init__(self, inputs: Inputs) -> None:
        self._job = job = inputs.job
        self._policy = load_policy(inputs.model_source, DTYPES[job.model.dtype], job.model.revision)
        self._peft = add_adapter(self._policy.model, inputs)
        self._start = adapter_weights(self._peft)
        # The weights in training, while other weights may be in the model.
        self._trained: Weights = {}
        self._trained_key: str | None = None
        self._held_key: str | None = START.key

    def policy(self, version: Version) -> Policy:
        if version.key != self._held_key:
            if version.key == self._trained_key:
                self._write(as_published(self._trained, self._job))
            elif version.open is None:
                self._write(self._start)
            else:
                with version.open() as folder:
                    self._write(load_file(folder / WEIGHTS_FILE))
            self._held_key = version.key
        return self._policy

    def start_training(self) -> Policy:
        self._trained = self._start
        self.resume_training()
        return self._policy

    def resume_training(self) -> None:
        self._trained_key = None
        self._write(self._trained)

    def mark_trained(self, key: str) -> None:
        self._trained, self._trained_key = adapter_weights(self._peft), key

    def copy_weights(self) -> Save:
        return functools.partial(save_adapter, self._peft, self._trained, self._job)

    def stop_training(self) -> None:
        self._trained, self._trained_key = {}, None

    def move_to(self, device: torch.device) -> None:
        self._peft.to(device)

    def _write(self, weights: Weights) -> None:
        self._held_key = None
        set_peft_model_state_dict(self._peft, dict(weights))
