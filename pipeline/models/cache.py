"""The models that one process has loaded for one job. Stages share them, so none loads twice."""

from typing import Protocol

import torch

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.full_weights import FullWeights
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.versions import Save, Version


class Models(Protocol):
    """A job's loaded models. A policy that it returns is valid until the next call."""

    def policy(self, version: Version) -> Policy:
        """Returns the policy of a version, for forward passes."""

    def reference(self) -> Policy:
        """Returns the reference model, which is version 0."""

    def start_training(self) -> Policy:
        """Returns version 0 with float32 weights to train, which the caller will change."""

    def resume_training(self) -> None:
        """Makes the policy in training valid again."""

    def mark_changing(self) -> None:
        """Records that the trained weights are no version, until `mark_trained`."""

    def mark_trained(self, key: str) -> None:
        """Records which version the trained weights have become."""

    def copy_weights(self) -> Save:
        """Copies the trained weights to host memory, and returns what writes them.

        The device can work on while they are written.
        """

    def stop_training(self) -> None:
        """Forgets the trained weights."""

    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        """Moves every loaded model: to the CPU while vLLM has the GPU, and back."""


def models_for(inputs: Inputs) -> Models:
    if inputs.job.lora:
        from rollq.pipeline.models.adapters import Adapters

        return Adapters(inputs)
    return FullWeights(inputs)
