"""The models of a LoRA job: one frozen model, into which each version's adapter is copied."""

from pathlib import Path

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.loading import DTYPES, load_policy
from rollq.pipeline.models.lora import WEIGHTS_FILE, add_adapter, save_adapter
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.versions import START, Version

Weights = dict[str, Tensor]


class Adapters:
    def __init__(self, inputs: Inputs) -> None:
        self._job = job = inputs.job
        self._policy = load_policy(inputs.model_source, DTYPES[job.model.dtype], job.model.revision)
        self._peft = add_adapter(self._policy.model, inputs)
        self._start = self._read()
        # The weights in training, while other weights may be in the model.
        self._trained: Weights = {}
        self._trained_checksum: str | None = None
        self._held_checksum: str | None = START.checksum

    def policy(self, version: Version) -> Policy:
        if version.checksum != self._held_checksum:
            if version.checksum == self._trained_checksum:
                self._write(self._as_published(self._trained))
            elif version.open is None:
                self._write(self._start)
            else:
                with version.open() as folder:
                    self._write(load_file(folder / WEIGHTS_FILE))
            self._held_checksum = version.checksum
        return self._policy

    def start_training(self) -> Policy:
        self._trained = self._start
        self.resume_training()
        return self._policy

    def resume_training(self) -> None:
        self._trained_checksum = None
        self._write(self._trained)

    def mark_trained(self, checksum: str) -> None:
        self._trained, self._trained_checksum = self._read(), checksum

    def save_trained(self, folder: Path) -> None:
        save_adapter(self._peft, self._as_published(self._read()), self._job, folder)

    def stop_training(self) -> None:
        self._trained, self._trained_checksum = {}, None

    def move_to(self, device: torch.device) -> None:
        self._peft.to(device)

    def _as_published(self, weights: Weights) -> Weights:
        return {name: tensor.to(self._policy.dtype) for name, tensor in weights.items()}

    def _read(self) -> Weights:
        weights = get_peft_model_state_dict(self._peft, save_embedding_layers=False)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}

    def _write(self, weights: Weights) -> None:
        self._held_checksum = None
        set_peft_model_state_dict(self._peft, dict(weights))
