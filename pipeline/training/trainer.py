"""The trainer, which runs a job's optimiser in this process or on a group of ranks."""

from pathlib import Path
from typing import Protocol

import pyarrow as pa

from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.versions import Save
from rollq.schemas.errors import RollqError
from rollq.schemas.report import Report


class StartOver(Exception):
    """The trainer lost its state to a lack of memory, and will use less from here on."""


class NodeAway(RollqError):
    """One of the trainer's nodes does not answer, which is not the job's fault."""


class Trainer(Protocol):
    """What runs a job's updates. It starts from version 0 when first used, and after `stop`."""

    @property
    def is_alive(self) -> bool:
        """Whether the trainer still has the state that its updates and checkpoints gave it."""

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table:
        """Runs the update stage on a step's rollouts, in a schedule of so many steps."""

    def mark_trained(self, key: str) -> None:
        """Records which version the trained weights have become."""

    def copy_weights(self) -> Save:
        """Returns what writes the trained weights, which is valid until the next update."""

    def save_checkpoint(self, folder: Path) -> None:
        """Writes all that training carries from one step to the next."""

    def load_checkpoint(self, folder: Path) -> None:
        """Replaces the state of training with a checkpoint's."""

    def stop(self) -> None:
        """Frees the optimiser and the trained weights."""


class LocalTrainer:
    """The `Trainer` in this process, which shares its model with the other stages."""

    is_alive = True

    def __init__(self, stages: JobStages) -> None:
        self._stages = stages

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table:
        update_stage = self._stages.training()
        return update_stage(rollouts, report, steps)

    def mark_trained(self, key: str) -> None:
        self._stages.models.mark_trained(key)

    def copy_weights(self) -> Save:
        return self._stages.models.copy_weights()

    def save_checkpoint(self, folder: Path) -> None:
        from rollq.pipeline.training.checkpoint import save_checkpoint

        save_checkpoint(self._stages.training(), folder)

    def load_checkpoint(self, folder: Path) -> None:
        from rollq.pipeline.training.checkpoint import load_checkpoint

        load_checkpoint(self._stages.training(), folder)

    def stop(self) -> None:
        self._stages.stop_training()
