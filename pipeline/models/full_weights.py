"""The models of a job that trains all weights: the trained one, the sampler, the reference."""

import functools

import torch

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import DTYPES
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.pipeline.models.weights.loading import (
    load_into,
    load_start,
    load_start_into,
    load_version,
)
from rollq.pipeline.models.weights.saving import weights_of, write_weights
from rollq.pipeline.system.memory import refusing_if_out_of_memory
from rollq.pipeline.versions import START, Save, Version
from rollq.schemas.plans import plan_of


class FullWeights:
    """The `Models` of a job without LoRA: up to three whole models, each loaded on demand."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._dtype = DTYPES[inputs.job.model.dtype]
        self._reference: Policy | None = None
        self._sampler: Policy | None = None
        self._trainable: Policy | None = None
        # The version that each of the last two has loaded. None while its weights are changing.
        self._sampler_key: str | None = None
        self._trainable_key: str | None = None

    def policy(self, version: Version) -> Policy:
        job = self._inputs.job
        # Under the fused plan only the holder has a use for the reference.
        if version.key == START.key and job.needs_reference and plan_of(job) == "separate":
            return self.reference()
        trained = self._trainable if self._trainable_key == version.key else None
        if trained and self._dtype == torch.float32:
            return trained
        if self._sampler and self._sampler_key == version.key:
            return self._sampler
        self._sampler_key = None
        if trained:
            # Copied from the trained model, as the version may not be in the store yet.
            self._sampler = self._sampler or self._load(START)
            self._sampler.model.load_state_dict(trained.model.state_dict())
        elif self._sampler is None:
            self._sampler = self._load(version)
        elif version.open is None:
            load_start_into(self._sampler, self._inputs)
        else:
            with version.open() as folder:
                load_into(self._sampler, folder)
        self._sampler_key = version.key
        return self._sampler

    def reference(self) -> Policy:
        self._reference = self._reference or self._load(START)
        return self._reference

    def start_training(self) -> Policy:
        self.stop_training()
        if self._sampler_key == START.key and self._dtype == torch.float32:
            # The sampler is already what training starts from, so it is handed over.
            self._trainable = self._sampler
            self._sampler = None
            self._sampler_key = None
        self._trainable = self._trainable or self._load(START, trainable=True)
        spread_master_weights(self._trainable.model, self._inputs.job)
        self._trainable_key = START.key
        return self._trainable

    def stop_training(self) -> None:
        self._trainable = None
        self._trainable_key = None

    def resume_training(self) -> None:
        """Does nothing, as no other version is ever loaded into the trained model."""

    def mark_changing(self) -> None:
        self._trainable_key = None

    def mark_trained(self, key: str) -> None:
        self._trainable_key = key

    def copy_weights(self) -> Save:
        assert self._trainable
        model = self._trainable.model
        weights = weights_of(model, self._dtype)
        return functools.partial(write_weights, model, weights, self._dtype)

    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        for policy in (self._reference, self._sampler, self._trainable):
            if policy:
                torch.nn.Module.to(policy.model, device, non_blocking=non_blocking)

    @refusing_if_out_of_memory("the model's weights")
    def _load(self, version: Version, trainable: bool = False) -> Policy:
        if version.open is None:
            return load_start(self._inputs, trainable=trainable)
        with version.open() as folder:
            return load_version(self._inputs, folder)
