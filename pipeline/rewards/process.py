"""Runs one reward in a child process, which is replaced if it hangs or dies."""

import os
from collections.abc import Sequence
from typing import Any

from rollq.pipeline.child import Child, ChildFailure
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.progress import note_progress
from rollq.pipeline.rewards.functions import Rollout
from rollq.schemas.errors import RollqError

LOAD_TIMEOUT_SECONDS = 1800
LOAD_ADVICE = {
    "python": "Fix the code, install what it imports, or name the files it reads in `include`.",
    "model": "Check that the model fits in memory, and try its other `engine`.",
}


class RewardProcess:
    def __init__(self, inputs: Inputs, index: int) -> None:
        self._inputs, self._index = inputs, index
        self._config = inputs.job.rewards[index]
        self._child: Child | None = None

    def start(self) -> list[str]:
        """Loads the reward, and returns the data columns that it requires."""
        self.close()
        job, folder = self._inputs.job.model_dump(), self._inputs.folder
        self._child = Child("rollq.pipeline.rewards.server", folder, os.environ)
        try:
            required: list[str] = self._child.call(
                "load", LOAD_TIMEOUT_SECONDS, job=job, folder=str(folder), index=self._index
            )
        except BaseException as error:
            self.close()
            if isinstance(error, ChildFailure | MemoryError):
                advice = LOAD_ADVICE.get(self._config.type, "")
                raise RollqError(f"loading it failed: {error}. {advice}") from None
            raise
        return required

    def call(self, method: str, rollouts: Sequence[Rollout]) -> Any:
        if self._child is None or not self._child.is_alive:
            self.start()
        assert self._child
        note_progress()  # The call has a time limit of its own.
        try:
            return self._child.call(method, self._config.timeout_seconds, rollouts=list(rollouts))
        except (ChildFailure, MemoryError):
            # An error leaves vLLM's engine dead, though its process lives.
            if self._config.type == "model" and self._config.engine == "vllm":
                self.close()
            raise

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
