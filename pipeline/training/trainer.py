"""What holds a job's optimiser: this process, or a group of ranks."""

from pathlib import Path
from typing import Protocol

import pyarrow as pa

from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.versions import Save
from rollq.schemas.errors import RollqError
from rollq.schemas.report import Report


class StartOver(Exception):
    """The trainer lost its state to a lack of memory, and will use smaller micro-batches."""


class NodeAway(RollqError):
    """One of its nodes does not answer, which is not the job's fault."""


class Trainer(Protocol):
    """It starts from version 0 when first used, and again after `stop`."""

    @property
    def is_alive(self) -> bool:
        """Whether it still has all that it was given."""

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table: ...

    def mark_trained(self, key: str) -> None:
        """Says which version the weights now are."""

    def copy_weights(self) -> Save:
        """Of that version."""

    def save_checkpoint(self, folder: Path) -> None: ...

    def load_checkpoint(self, folder: Path) -> None: ...

    def stop(self) -> None: ...


class LocalTrainer:
    """Shares its model with the other stages of this process."""

    is_alive = True

    def __init__(self, stages: JobStages) -> None:
        self._stages = stages

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table:
        return self._stages.training()(rollouts, report, steps)

    def mark_trained(self, key: str) -> None:
        self._stages.models.mark_trained(key)

    def copy_weights(self) -> Save:
        return self._stages.models.copy_weights()

    def save_checkpoint(self, folder: Path) -> None:
        from rollq.pipeline.training.checkpoint import save_checkpoint

        save_checkpoint(self._stages.training(), folder)

    def load_checkpoint(self, folder: Path) -> None:
        from rollq.pipeline.training.checkpoint import read_algorithm_state, read_tensors, restore

        restore(self._stages.training(), read_algorithm_state(folder), read_tensors(folder))

    def stop(self) -> None:
        self._stages.stop_training()
