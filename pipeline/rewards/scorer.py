"""Scores a batch with one reward. A failure costs only the rollout that caused it."""

import itertools
from collections.abc import Sequence

from rollq.pipeline.data.columns import matches
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import InputSize, Outcome, ToScore
from rollq.pipeline.rewards.process import LoadInterrupted, RewardProcess
from rollq.pipeline.system.child import ChildDied, ChildFailure, ChildTimeout
from rollq.pipeline.system.memory import Budget, in_micro_batches
from rollq.schemas.errors import RewardFailing, RollqError

# After this many in a row a reward has hung, and is not given a whole time-out for every rollout.
TIMEOUTS_BEFORE_ANY_ANSWER = 4
TIMEOUTS_LATER = 16


class Scorer:
    """One reward as the reward stage uses it: in micro-batches, through its child process."""

    def __init__(self, inputs: Inputs, index: int) -> None:
        self.name = inputs.job.reward_names[index]
        self._reward = inputs.job.rewards[index]
        size = max(self._reward.micro_batch_size, getattr(self._reward, "concurrency", 0))
        self.budget = Budget(size, "Use a smaller reward.")
        self._process = RewardProcess(inputs, index)
        self._has_answered = False
        self._timeouts_in_a_row = 0

    def applies_to(self, rollout: ToScore) -> bool:
        return matches(rollout["data"], self._reward.when)

    def score(self, rollouts: Sequence[ToScore]) -> tuple[list[Outcome], int]:
        """Returns each rollout's outcome, and how many were too long to be read whole."""
        indices = [index for index, rollout in enumerate(rollouts) if self.applies_to(rollout)]
        try:
            measured = self._measure([rollouts[index] for index in indices])
            sizes = dict(zip(indices, measured, strict=True))
            # Longest first: little padding, and a lack of memory shows in the first call.
            order = sorted(indices, key=lambda index: -sizes[index].tokens)
            ordered = [rollouts[index] for index in order]
            parts = in_micro_batches(self._score_micro_batch, ordered, self.budget)
        except (RollqError, LoadInterrupted) as error:
            raise type(error)(f"reward '{self.name}'{self._origin}: {error}") from None
        by_index = dict(zip(order, itertools.chain(*parts), strict=True))
        outcomes = [by_index.get(index, Outcome()) for index in range(len(rollouts))]
        truncated = [size for size in measured if size.is_truncated]
        return outcomes, len(truncated)

    def close(self) -> None:
        self._process.close()

    @property
    def _origin(self) -> str:
        """The file and name of a user's function, to follow the reward's name in an error."""
        if self._reward.type != "python":
            return ""
        return f" ({self._reward.function.rpartition('/')[2]})"

    def _measure(self, rollouts: Sequence[ToScore]) -> list[InputSize]:
        """Returns how much of each rollout a reward model reads. To other rewards all are alike."""
        if not rollouts or self._reward.type != "model":
            return [InputSize()] * len(rollouts)
        return [InputSize(*size) for size in self._process.call("measure", rollouts)]

    def _score_micro_batch(
        self, rollouts: Sequence[ToScore], is_retry: bool = False
    ) -> list[Outcome]:
        """Scores rollouts in one call, or each alone if that call fails."""
        try:
            outcomes = self._process.call("score", rollouts)
        except MemoryError as error:
            if len(rollouts) > 1 or self._reward.type == "model":
                raise
            # A function may have run the response, so the fault may be this rollout's alone.
            return [Outcome(error=str(error) or "MemoryError")]
        except ChildFailure as failure:
            self._give_up_if_hung(failure)
            # A process may be killed for no fault of its rollout, so even a lone one goes again.
            may_not_recur = isinstance(failure, ChildDied) and not is_retry
            if len(rollouts) == 1 and not may_not_recur:
                return [Outcome(error=str(failure))]
            return [self._score_micro_batch([rollout], is_retry=True)[0] for rollout in rollouts]
        self._has_answered = True
        self._timeouts_in_a_row = 0
        return [Outcome(*outcome) for outcome in outcomes]

    def _give_up_if_hung(self, failure: ChildFailure) -> None:
        """Counts a failure that is a time-out, and raises RewardFailing after too many in a row."""
        timed_out = isinstance(failure, ChildTimeout) or "ReadTimeout" in str(failure)
        self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if timed_out else 0
        limit = TIMEOUTS_LATER if self._has_answered else TIMEOUTS_BEFORE_ANY_ANSWER
        if self._timeouts_in_a_row >= limit and self._reward.max_failed_fraction < 1:
            self._timeouts_in_a_row = 0
            what = "stopped answering" if self._has_answered else "never answered"
            raise RewardFailing(f"it has {what}: {failure}.") from None
