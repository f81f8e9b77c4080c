"""Runs as the main program of a reward's process."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import InputSize, LoadedReward, Outcome, Rollout
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.pipeline.rewards.registry import load_reward
from rollq.pipeline.system.child import serve
from rollq.schemas.job import Job


class Server:
    """The object whose methods `RewardProcess` calls from the parent."""

    _reward: LoadedReward
    _folder: Path

    def load(self, job: dict[str, Any], folder: str, index: int) -> dict[str, Any]:
        """Loads one of the job's rewards, and returns its `Needs` as a dictionary."""
        self._folder = Path(folder)
        inputs = Inputs(Job.model_validate(job), self._folder)
        self._reward = load_reward(inputs, index)
        if inputs.model_folder.exists():
            self._reward.warm_up()
        return dataclasses.asdict(self._reward.needs)

    def measure(self, rollouts: Sequence[Any]) -> list[InputSize]:
        return [self._reward.measure(self._whole(rollout)) for rollout in rollouts]

    def score(self, rollouts: Sequence[Any]) -> list[Outcome]:
        scores = self._reward.function([self._whole(rollout) for rollout in rollouts])
        return outcomes_of(scores, len(rollouts))

    def _whole(self, sent: Any) -> Rollout:
        """Makes a `Rollout` of what was sent. Each gets a row of its own, which it may change."""
        if "place" not in sent:
            return cast(Rollout, sent)
        name, start, end = sent["place"]
        with (self._folder / name).open("rb") as file:
            file.seek(start)
            row = json.loads(file.read(end - start))
        rollout = Rollout(
            finished_steps=sent["finished_steps"],
            group=sent["group"],
            finish_reason=sent["finish_reason"],
            data=row,
            response=sent["response"],
            response_ids=memoryview(sent["response_ids"]).cast("i").tolist(),
        )
        if "chat" in sent:
            rollout["chat"] = sent["chat"]
        return rollout


if __name__ == "__main__":
    serve(Server())
