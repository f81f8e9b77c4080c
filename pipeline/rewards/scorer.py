"""Scores a batch with one reward. A failure costs only the rollout that caused it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rollq.pipeline.child import ChildFailure, ChildTimeout
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.memory import Budget, in_micro_batches
from rollq.pipeline.rewards.functions import Rollout
from rollq.pipeline.rewards.process import RewardProcess
from rollq.schemas.errors import RollqError

# A function that has never answered is not given a whole time-out for every rollout.
TIMEOUTS_BEFORE_ANY_ANSWER = 4


@dataclass(frozen=True)
class Failed:
    cause: str


# None where the reward does not apply to the rollout.
Outcome = float | Failed | None


class Scorer:
    def __init__(self, inputs: Inputs, index: int) -> None:
        self.name = inputs.job.reward_names[index]
        self.budget = Budget(inputs.job.rewards[index].micro_batch_size, "Use a smaller reward.")
        self._process = RewardProcess(inputs, index)
        self._is_model = inputs.job.rewards[index].type == "model"
        self._has_answered = False
        self._timeouts = 0

    def score(self, rollouts: Sequence[Rollout]) -> tuple[list[Outcome], int]:
        """The outcomes, and how many rollouts were too long to be read whole."""
        try:
            sizes = [(0, False)] * len(rollouts)
            if self._is_model:
                sizes = self._process.call("measure", rollouts)
            # Longest first: little padding, and a lack of memory shows in the first call.
            order = sorted(range(len(rollouts)), key=lambda index: -sizes[index][0])
            ordered = [rollouts[index] for index in order]
            parts = in_micro_batches(self._score_micro_batch, ordered, self.budget)
        except RollqError as error:
            raise RollqError(f"reward '{self.name}': {error}") from None
        placed = dict(zip(order, itertools.chain(*parts), strict=True))
        return [placed[index] for index in range(len(rollouts))], sum(cut for _, cut in sizes)

    def close(self) -> None:
        self._process.close()

    def _score_micro_batch(self, rollouts: Sequence[Rollout]) -> list[Outcome]:
        try:
            scores = self._process.call("score", rollouts)
        except ChildFailure as failure:
            self._timeouts += isinstance(failure, ChildTimeout)
            if self._timeouts >= TIMEOUTS_BEFORE_ANY_ANSWER and not self._has_answered:
                raise RollqError(
                    f"it has never answered: {failure}. Fix it, or allow more."
                ) from None
            if len(rollouts) == 1:
                return [Failed(str(failure))]
            return [self._score_micro_batch([rollout])[0] for rollout in rollouts]
        self._has_answered = True
        return [
            score if score is None or math.isfinite(score) else Failed(f"it returned {score}")
            for score in scores
        ]
