"""Runs one reward in a child process, which is replaced if it hangs or dies."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import Needs, ToScore
from rollq.pipeline.system.child import Child, ChildDied, ChildFailure, ChildTimeout
from rollq.pipeline.system.output import Output
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job import Job
from rollq.schemas.redaction import passwords_in
from rollq.schemas.sections.remote_rewards import RemoteReward
from rollq.schemas.sections.rewards import Reward

SERVER = "rollq.pipeline.rewards.server"
LOAD_TIMEOUT_SECONDS = 1800
# An async function's calls time out within its process, unless one blocks it for this much longer.
AWAITED_GRACE_SECONDS = 5
LOAD_ADVICE = {
    "python": "Fix the code, install what it imports, or name the files it reads in `include`.",
    "model": "Check that the model fits in memory, and try its other `engine`.",
}
# The variables that give rollq, Celery, MLflow and fsspec's stores addresses and credentials.
WITHHELD = re.compile(
    r"(ROLLQ|REDIS|REDISCLI|VALKEY|CELERY|MLFLOW|DATABRICKS|FSSPEC|AWS|S3|MINIO|GCSFS|OSS)_"
    r"|AZURE_(STORAGE|CLIENT|TENANT|FEDERATED)_|GOOGLE_APPLICATION_CREDENTIALS"
)


class LoadInterrupted(Exception):
    """A reward's process died, hung or ran out of memory while it loaded, which may not recur."""


def reward_environment() -> dict[str, str]:
    """Returns the environment for a reward's process, without rollq's own credentials.

    Any other variable that repeats one of the withheld passwords is left out too.
    """
    withheld = {name: value for name, value in os.environ.items() if WITHHELD.match(name.upper())}
    secrets = passwords_in(withheld)
    return {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and not any(secret in value for secret in secrets)
    }


def missing_key(reward: Reward) -> str | None:
    """Names the variable with a reward's API key, if the reward's process would lack it."""
    name = reward.api_key_env if isinstance(reward, RemoteReward) else None
    return name if name and not reward_environment().get(name) else None


def check_keys(job: Job) -> None:
    """Checks that the API keys of a job's servers are set, for a job that runs on this machine."""
    for index, reward in enumerate(job.rewards):
        name = missing_key(reward)
        if name:
            fix = "Rewards are not given it: use another." if os.environ.get(name) else "Export it."
            raise InputError(f"rewards.{index}.api_key_env: {name} is not set for rewards. {fix}")
    name = getattr(job.algorithm.taught_by, "api_key_env", None)
    if name and not os.environ.get(name):
        raise InputError(f"algorithm.teacher.api_key_env: {name} is not set. Export it.")


class RewardProcess:
    """The child process of one reward. It is started when a call finds none alive."""

    def __init__(self, inputs: Inputs, index: int) -> None:
        self._inputs = inputs
        self._index = index
        self._reward = inputs.job.rewards[index]
        self._child: Child | None = None
        self._needs: Needs | None = None
        self._output = Output(f"Reward '{inputs.job.reward_names[index]}'")

    @property
    def needs(self) -> Needs:
        """What the reward said of itself when it was loaded, which this does if need be."""
        return self._needs or self.start()

    def start(self) -> Needs:
        """Starts a new process, loads the reward in it, and returns what that reads of a row."""
        self.close()
        job = self._inputs.job.model_dump()
        folder = self._inputs.folder
        self._child = Child(SERVER, folder, reward_environment(), self._output)
        try:
            needs = self._child.call(
                "load", LOAD_TIMEOUT_SECONDS, job=job, folder=str(folder), index=self._index
            )
        except BaseException as error:
            self.close()
            if isinstance(error, ChildDied | ChildTimeout | MemoryError):
                raise LoadInterrupted(f"loading it {_interruption(error)}") from None
            if isinstance(error, ChildFailure):
                advice = LOAD_ADVICE.get(self._reward.type, "")
                raise RollqError(f"loading it failed: {error}. {advice}") from None
            raise
        self._needs = Needs(**needs)
        return self._needs

    def call(self, method: str, rollouts: Sequence[ToScore], seconds: float | None = None) -> Any:
        """Calls a method of the reward's `Server`, within so many seconds or its own limit."""
        if self._child is None or not self._child.is_alive:
            self.start()
        assert self._child
        note_progress()  # The call has a time limit of its own.
        timeout = seconds or self._time_limit(len(rollouts))
        try:
            return self._child.call(method, timeout, rollouts=list(map(_to_send, rollouts)))
        except (ChildFailure, MemoryError):
            # An error leaves vLLM's engine dead, though its process lives.
            if self._reward.type == "model" and self._reward.engine == "vllm":
                self.close()
            raise

    def interrupt(self) -> None:
        """Makes the call that another thread is waiting for fail at once."""
        child = self._child
        if child:
            child.interrupt()

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _time_limit(self, rollouts: int) -> float | None:
        reward = self._reward
        if isinstance(reward, RemoteReward):
            return None  # Each of its requests has the limit, and it may wait between them.
        if reward.type == "code":
            return None  # Each response has the limit, in which a busy machine does not count.
        if self.needs.calls == "awaited":
            return reward.timeout_seconds + AWAITED_GRACE_SECONDS
        # A group may be larger than the micro-batch for which the limit was chosen.
        return reward.timeout_seconds * math.ceil(rollouts / reward.micro_batch_size)


def _interruption(error: Exception) -> str:
    """Says what cut the loading of a reward short, and what to look at if it does so again."""
    if isinstance(error, ChildTimeout):
        return f"took over {LOAD_TIMEOUT_SECONDS} s. See what it waits for."
    cause = str(error) or "MemoryError"
    return f"was cut short: {cause}. If that recurs, check that it fits in memory."


def _to_send(rollout: ToScore) -> Mapping[str, Any]:
    """Returns a rollout without its row, if the reward's process can read that itself."""
    return {**rollout, "data": None} if "place" in rollout else rollout
