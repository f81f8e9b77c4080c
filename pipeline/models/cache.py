"""The models that one process holds for one job. Stages share them, and none is loaded twice."""

from typing import Protocol

import torch

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.full_weights import FullWeights
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.versions import Save, Version


class Models(Protocol):
    """A policy that it gives is valid until the next call."""

    def policy(self, version: Version) -> Policy:
        """That version, for forward passes. Version 0 is the reference."""

    def start_training(self) -> Policy:
        """Version 0 with float32 weights to train, which the caller will change."""

    def resume_training(self) -> None:
        """Makes that policy valid again. Its weights are no version until `mark_trained`."""

    def mark_trained(self, key: str) -> None:
        """Says which version the trained weights now are."""

    def copy_weights(self) -> Save:
        """Takes that version off the device, to be written while the device works on."""

    def stop_training(self) -> None: ...

    def move_to(self, device: torch.device) -> None:
        """To the CPU while vLLM has the GPU, and back."""


def models_for(inputs: Inputs) -> Models:
    if inputs.job.lora:
        from rollq.pipeline.models.adapters import Adapters

        return Adapters(inputs)
    return FullWeights(inputs)
