"""Scores a batch with one reward. A failure costs only the rollout that caused it."""

import itertools
from collections.abc import Sequence

from rollq.pipeline.data.columns import matches
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import Outcome, Rollout
from rollq.pipeline.rewards.process import RewardProcess
from rollq.pipeline.system.child import ChildFailure, ChildTimeout
from rollq.pipeline.system.memory import Budget, in_micro_batches
from rollq.schemas.errors import RewardFailing, RollqError

# After this many in a row a reward has hung, and is not given a whole time-out for every rollout.
TIMEOUTS_BEFORE_ANY_ANSWER, TIMEOUTS_LATER = 4, 16


class Scorer:
    def __init__(self, inputs: Inputs, index: int) -> None:
        self.name, self._reward = inputs.job.reward_names[index], inputs.job.rewards[index]
        size = max(self._reward.micro_batch_size, getattr(self._reward, "concurrency", 0))
        self.budget = Budget(size, "Use a smaller reward.")
        self._process = RewardProcess(inputs, index)
        self._has_answered = False
        self._timeouts = 0

    def applies_to(self, rollout: Rollout) -> bool:
        return matches(rollout["data"], self._reward.when)

    def score(self, rollouts: Sequence[Rollout]) -> tuple[list[Outcome], int]:
        """The outcomes, and how many rollouts were too long to be read whole."""
        given = {index: row for index, row in enumerate(rollouts) if self.applies_to(row)}
        sizes = dict.fromkeys(given, (0, False))
        try:
            if given and self._reward.type == "model":
                measured = self._process.call("measure", list(given.values()))
                sizes = dict(zip(given, measured, strict=True))
            # Longest first: little padding, and a lack of memory shows in the first call.
            order = sorted(given, key=lambda index: -sizes[index][0])
            ordered = [rollouts[index] for index in order]
            parts = in_micro_batches(self._score_micro_batch, ordered, self.budget)
        except RollqError as error:
            raise type(error)(f"reward '{self.name}'{self._origin}: {error}") from None
        placed = dict(zip(order, itertools.chain(*parts), strict=True))
        outcomes = [placed.get(index, Outcome()) for index in range(len(rollouts))]
        return outcomes, sum(cut for _, cut in sizes.values())

    def close(self) -> None:
        self._process.close()

    @property
    def _origin(self) -> str:
        reward = self._reward
        return f" ({reward.function.rpartition('/')[2]})" if reward.type == "python" else ""

    def _score_micro_batch(self, rollouts: Sequence[Rollout]) -> list[Outcome]:
        try:
            outcomes = self._process.call("score", rollouts)
        except MemoryError as error:
            # Of a function, it may be the doing of the response that it ran.
            if len(rollouts) > 1 or self._reward.type == "model":
                raise
            return [Outcome(error=str(error))]
        except ChildFailure as failure:
            timed_out = isinstance(failure, ChildTimeout) or "ReadTimeout" in str(failure)
            self._timeouts = self._timeouts + 1 if timed_out else 0
            limit = TIMEOUTS_LATER if self._has_answered else TIMEOUTS_BEFORE_ANY_ANSWER
            if self._timeouts >= limit and self._reward.max_failed_fraction < 1:
                self._timeouts = 0
                what = "stopped answering" if self._has_answered else "never answered"
                raise RewardFailing(f"it has {what}: {failure}.") from None
            if len(rollouts) == 1:
                return [Outcome(error=str(failure))]
            return [self._score_micro_batch([rollout])[0] for rollout in rollouts]
        self._has_answered, self._timeouts = True, 0
        return [Outcome(*outcome) for outcome in outcomes]
