"""Runs as the main program of a reward's process."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import InputSize, LoadedReward, Outcome, Rollout
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.pipeline.rewards.registry import load_reward
from rollq.pipeline.system.child import serve
from rollq.schemas.job import Job


class Server:
    """The object whose methods `RewardProcess` calls from the parent."""

    _reward: LoadedReward

    def load(self, job: dict[str, Any], folder: str, index: int) -> dict[str, Any]:
        """Loads one of the job's rewards, and returns its `Needs` as a dictionary."""
        self._reward = load_reward(Inputs(Job.model_validate(job), Path(folder)), index)
        return dataclasses.asdict(self._reward.needs)

    def measure(self, rollouts: Sequence[Rollout]) -> list[InputSize]:
        return [self._reward.measure(rollout) for rollout in rollouts]

    def score(self, rollouts: Sequence[Rollout]) -> list[Outcome]:
        return outcomes_of(self._reward.function(rollouts), len(rollouts))


if __name__ == "__main__":
    serve(Server())
