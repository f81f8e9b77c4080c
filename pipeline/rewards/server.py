"""The main program of a reward's process."""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollq.pipeline.child import serve
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.functions import LoadedReward, Rollout, load_python_reward
from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job


class Server:
    _reward: LoadedReward

    def load(self, job: dict[str, Any], folder: str, index: int) -> Sequence[str]:
        self._reward = _load_reward(Inputs(Job.model_validate(job), Path(folder)), index)
        return self._reward.required_columns

    def measure(self, rollouts: Sequence[Rollout]) -> list[tuple[int, bool]]:
        return [self._reward.measure(rollout) for rollout in rollouts]

    def score(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        result = self._reward.function(rollouts)
        scores = result.tolist() if hasattr(result, "tolist") else result
        fix = "Return a list with a number, or None, for each completion."
        if not isinstance(scores, list | tuple):
            raise RollqError(f"it returned {reprlib.repr(result)}. {fix}")
        if len(scores) != len(rollouts):
            raise RollqError(
                f"it returned {len(scores)} scores for {len(rollouts)} rollouts. {fix}"
            )
        for score in scores:
            if score is not None and not hasattr(score, "__float__"):
                raise RollqError(f"it returned the score {reprlib.repr(score)}. {fix}")
        return [None if score is None else float(score) for score in scores]


def _load_reward(inputs: Inputs, index: int) -> LoadedReward:
    """Imports only what this type needs: math-verify and torch each take seconds."""
    reward = inputs.job.rewards[index]
    if reward.type == "math":
        from rollq.pipeline.rewards.math_answer import score_answer

        column = reward.answer_column
        return LoadedReward(
            lambda rows: [score_answer(r["response"], r["data"][column]) for r in rows], [column]
        )
    if reward.type == "model":
        from rollq.pipeline.rewards.model import load_model_reward

        return load_model_reward(inputs, index)
    return load_python_reward(
        inputs.job, reward.function, inputs.reward_folder(index), inputs.columns
    )


if __name__ == "__main__":
    serve(Server())
