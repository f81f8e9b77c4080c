"""The child process that has a job's environment loaded, and forks for each episode."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rollq.pipeline.episodes.protocol import Opening
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.process import LOAD_TIMEOUT_SECONDS, LoadInterrupted, reward_environment
from rollq.pipeline.system.child import Child, ChildDied, ChildFailure, ChildTimeout
from rollq.pipeline.system.forks import Fork
from rollq.pipeline.system.output import Output
from rollq.schemas.errors import RollqError

HOST = "rollq.pipeline.episodes.playing.host"
FORK_TIMEOUT_SECONDS = 60
# A fork hangs in OpenMP if its parent has used several threads. Episodes fill the cores anyway.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Description(NamedTuple):
    """What an environment's code turns out to have."""

    tool_schemas: list[dict[str, Any]]
    gives_reward: bool


class EnvironmentProcess:
    """The process of one job's environment. It is started when a call finds none alive."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._child: Child | None = None
        self._output = Output("The environment")

    def describe(self) -> Description:
        try:
            return Description(*self._loaded().call("describe", LOAD_TIMEOUT_SECONDS))
        except ChildFailure as error:
            raise RollqError(f"environment: making an instance failed: {error}.") from None

    def begin(self, opening: Opening) -> Fork:
        """Starts an episode in a process of its own."""
        try:
            return self._fork(opening)
        except ChildDied:
            return self._fork(opening)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _fork(self, opening: Opening) -> Fork:
        child = self._loaded()
        return Fork(child, self._scratch, "begin", FORK_TIMEOUT_SECONDS, opening=opening)

    def _loaded(self) -> Child:
        if self._child and self._child.is_alive:
            return self._child
        self.close()
        folder = self._inputs.folder
        self._scratch = Path(tempfile.mkdtemp(prefix="rollq-episodes-"))
        variables = reward_environment() | ONE_THREAD | {"TMPDIR": str(self._scratch)}
        self._child = Child(HOST, folder, variables, self._output)
        job = self._inputs.job.model_dump()
        try:
            self._child.call("load", LOAD_TIMEOUT_SECONDS, job=job, folder=str(folder))
        except BaseException as error:
            self.close()
            if isinstance(error, ChildDied | ChildTimeout | MemoryError):
                raise LoadInterrupted(f"environment: loading it was cut short: {error}.") from None
            if isinstance(error, ChildFailure):
                raise RollqError(
                    f"environment: loading it failed: {error}. Fix the code, install what it "
                    "imports, or name the files it reads in environment.include."
                ) from None
            raise
        return self._child
