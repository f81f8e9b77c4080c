"""The trainer, which runs a job's optimiser in this process or on a group of ranks."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import pyarrow as pa

from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.system.memory import DoesNotFit, is_out_of_memory
from rollq.pipeline.versions import Save
from rollq.schemas.errors import ServiceAway
from rollq.schemas.report import Report

# Not at run time, so that a reward worker never loads torch.
if TYPE_CHECKING:
    from rollq.pipeline.models.policy import Policy
    from rollq.pipeline.stages.update import UpdateStage

Result = TypeVar("Result")


class StartOver(Exception):
    """The trainer lost its state to a lack of memory, which is remedied for its next start."""


class NodeAway(ServiceAway):
    """One of the trainer's nodes does not answer, which is not the job's fault."""


class Trainer(Protocol):
    """What runs a job's updates. It starts from version 0 when first used, and after `stop`."""

    @property
    def is_alive(self) -> bool:
        """Whether the trainer still has the state that its updates and checkpoints gave it."""

    def add_batch(self, batch: pa.Table, report: Report) -> pa.Table:
        """Runs the fused plan's logprob stage on a batch of the next step. No weight changes."""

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

    def add_batch(self, batch: pa.Table, report: Report) -> pa.Table:
        return self._run_or_make_room(
            lambda stage: stage.fused(batch, self._reference, report), changes_weights=False
        )

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table:
        return self._run_or_make_room(lambda stage: stage(rollouts, report, steps))

    def mark_trained(self, key: str) -> None:
        self._stages.models.mark_trained(key)

    def copy_weights(self) -> Save:
        return self._stages.models.copy_weights()

    def save_checkpoint(self, folder: Path) -> None:
        from rollq.pipeline.training.checkpoint import save_checkpoint

        save_checkpoint(self._stages.training(), folder)

    def load_checkpoint(self, folder: Path) -> None:
        from rollq.pipeline.training.checkpoint import load_checkpoint

        self._run_or_make_room(lambda stage: load_checkpoint(stage, folder))

    def stop(self) -> None:
        self._stages.stop_training()

    @contextlib.contextmanager
    def _reference(self) -> Iterator["Policy"]:
        yield self._stages.models.reference()
        self._stages.models.resume_training()

    def _run_or_make_room(
        self, work: Callable[["UpdateStage"], Result], *, changes_weights: bool = True
    ) -> Result:
        """Runs `work`. If that runs out of memory beside vLLM, sends vLLM away and starts over.

        It cannot just be run again, as it may have changed some of the weights.
        """
        stage = self._stages.training()
        if changes_weights:
            self._stages.models.mark_changing()
        try:
            return work(stage)
        except Exception as error:
            lacks_memory = isinstance(error, DoesNotFit) or is_out_of_memory(error)
            if not (lacks_memory and stage.passes.make_room()):
                raise
        # Else the traceback would keep the weights in memory while they are being freed.
        del stage
        raise StartOver
