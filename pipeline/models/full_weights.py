"""The models of a job that trains all weights: the trained one, the sampler, the reference."""

from pathlib import Path

import torch

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.memory import release_memory
from rollq.pipeline.models.loading import DTYPES, load_policy, save_weights
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.versions import START, Version


class FullWeights:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._dtype = DTYPES[inputs.job.model.dtype]
        self._reference: Policy | None = None
        self._sampler: Policy | None = None
        self._trainable: Policy | None = None
        # Which version's weights the last two hold. None while they are changing.
        self._sampler_checksum: str | None = None
        self._trainable_checksum: str | None = None

    def policy(self, version: Version) -> Policy:
        if version.checksum == START.checksum and self._inputs.job.needs_reference:
            self._reference = self._reference or self._load(START)
            return self._reference
        trained = self._trainable if self._trainable_checksum == version.checksum else None
        if trained and self._dtype == torch.float32:
            return trained
        if self._sampler and self._sampler_checksum == version.checksum:
            return self._sampler
        self._sampler_checksum = None
        if self._sampler and trained:
            self._sampler.model.load_state_dict(trained.model.state_dict())
        else:
            self._sampler = None
            release_memory()
            self._sampler = self._load(version)
        self._sampler_checksum = version.checksum
        return self._sampler

    def start_training(self) -> Policy:
        self.stop_training()
        if self._sampler_checksum == START.checksum and self._dtype == torch.float32:
            self._trainable, self._sampler, self._sampler_checksum = self._sampler, None, None
        self._trainable = self._trainable or self._load(START, trainable=True)
        return self._trainable

    def stop_training(self) -> None:
        self._trainable = self._trainable_checksum = None

    def resume_training(self) -> None:
        self._trainable_checksum = None

    def mark_trained(self, checksum: str) -> None:
        self._trainable_checksum = checksum

    def save_trained(self, folder: Path) -> None:
        assert self._trainable
        save_weights(self._trainable.model, self._dtype, folder)

    def move_to(self, device: torch.device) -> None:
        for policy in filter(None, (self._reference, self._sampler, self._trainable)):
            torch.nn.Module.to(policy.model, device)

    def _load(self, version: Version, trainable: bool = False) -> Policy:
        if version.open is None:
            revision = self._inputs.job.model.revision
            return load_policy(self._inputs.model_source, self._dtype, revision, trainable)
        with version.open() as folder:
            return load_policy(str(folder), self._dtype)
