"""Scores a batch with one reward. A failure costs only the rollout that caused it."""

import itertools
import math
from collections.abc import Iterator, Sequence

from rollq.pipeline.data.columns import matches
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import Calls, InputSize, Outcome, ToScore
from rollq.pipeline.rewards.lanes import Lanes
from rollq.pipeline.rewards.process import LoadInterrupted, RewardProcess
from rollq.pipeline.system.child import NO_RESULT, ChildDied, ChildFailure
from rollq.pipeline.system.memory import Budget, in_micro_batches, next_micro_batch
from rollq.pipeline.system.sandbox.sandbox import concurrency_of
from rollq.schemas.errors import RewardFailing, RollqError

# After this many in a row a reward has hung, and is not given a whole time-out for every rollout.
TIMEOUTS_BEFORE_ANY_ANSWER = 4
TIMEOUTS_LATER = 16
# A call of `code` holds this many for each program at once, as it ends only with its slowest.
ROLLOUTS_PER_PROGRAM = 16

# The rollouts that must be in one call: those of a prompt, or one alone if the reward allows it.
Group = list[ToScore]


class Scorer:
    """One reward as the reward stage uses it: in micro-batches, through its child processes."""

    def __init__(self, inputs: Inputs, index: int) -> None:
        self.name = inputs.job.reward_names[index]
        self._reward = reward = inputs.job.rewards[index]
        self._concurrency: int = getattr(reward, "concurrency", None) or 1
        fewest = self._concurrency
        if reward.type == "code":
            fewest = ROLLOUTS_PER_PROGRAM * concurrency_of(inputs.job.sandbox)
        self.budget = Budget(max(reward.micro_batch_size, fewest), "Use a smaller reward.")
        self._lanes = Lanes(inputs, index)
        # By kind, what the user should know of how the rollouts were scored.
        self.warnings: dict[str, str] = {}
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
            scored = self._score_all([rollouts[index] for index in order]) if order else []
        except (RollqError, LoadInterrupted) as error:
            raise type(error)(f"reward '{self.name}'{self._origin}: {error}") from None
        by_index = dict(zip(order, scored, strict=True))
        outcomes = [by_index.get(index, Outcome()) for index in range(len(rollouts))]
        truncated = [size for size in measured if size.is_truncated]
        return outcomes, len(truncated)

    def close(self) -> None:
        self._lanes.close()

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
        return [InputSize(*size) for size in self._lanes.first.call("measure", rollouts)]

    def _score_all(self, rollouts: Sequence[ToScore]) -> list[Outcome]:
        """Cuts the rollouts into calls as the reward wants them, and makes those."""
        calls = self._lanes.first.needs.calls
        if calls == "groups":
            groups = [
                list(group) for _, group in itertools.groupby(rollouts, lambda one: one["group"])
            ]
        else:
            groups = [[rollout] for rollout in rollouts]
        # A judge's requests and an async function's calls run at once within one process.
        has_processes = self._reward.type == "python" and calls != "awaited"
        parts = self._lanes.map(
            self._score_call,
            list(_cut(groups, self._call_size(calls))),
            self._concurrency if has_processes else 1,
        )
        if self._lanes.growth_failure:
            self.warnings[f"reward_processes_{self.name}"] = (
                f"Reward '{self.name}' runs in fewer processes than its concurrency, as in one "
                f"more {self._lanes.growth_failure.rstrip()} Set its concurrency lower."
            )
        return list(itertools.chain(*parts))

    def _call_size(self, calls: Calls) -> int:
        """Returns the most rollouts in a call, which one group may exceed."""
        reward = self._reward
        if reward.type != "python":
            return self.budget.size
        at_once = reward.concurrency or reward.micro_batch_size
        return {"single": 1, "awaited": at_once}.get(calls, reward.micro_batch_size)

    def _score_call(self, process: RewardProcess, groups: Sequence[Group]) -> list[Outcome]:
        """Scores the groups of one call, in smaller calls if memory runs out."""
        parts = in_micro_batches(
            lambda some: self._score_groups(process, some), groups, self.budget, _size_of
        )
        return list(itertools.chain(*parts))

    def _score_groups(
        self, process: RewardProcess, groups: Sequence[Group], is_retry: bool = False
    ) -> list[Outcome]:
        """Scores groups in one call, or each alone if that call fails."""
        rollouts = list(itertools.chain(*groups))
        try:
            return self._call(process, rollouts)
        except MemoryError as error:
            if len(groups) > 1 or self._reward.type == "model":
                raise
            # A function may have run a response, so the fault may be one rollout's alone.
            cause = str(error) or "MemoryError"
        except ChildFailure as failure:
            if len(groups) > 1:
                parts = [self._score_groups(process, [group]) for group in groups]
                return list(itertools.chain(*parts))
            # A process may be killed for no fault of its rollouts.
            if isinstance(failure, ChildDied) and not is_retry:
                return self._score_groups(process, groups, is_retry=True)
            cause = str(failure)
        if len(rollouts) > 1:
            return self._score_without_culprits(process, rollouts, cause)
        return self._counting_timeouts([Outcome(error=cause)])

    def _score_without_culprits(
        self, process: RewardProcess, group: Group, cause: str
    ) -> list[Outcome]:
        """Finds the rollouts on which a group's call fails, and scores the others together."""
        alone = [self._score_groups(process, [[rollout]])[0] for rollout in group]
        sound = [index for index, outcome in enumerate(alone) if not outcome.error]
        if not sound:
            return [Outcome(error=cause)] * len(group)
        if len(sound) == 1:
            return alone
        try:
            together = self._call(process, [group[index] for index in sound])
        except (ChildFailure, MemoryError) as error:
            self.warnings[f"reward_split_{self.name}"] = (
                f"Reward '{self.name}' failed on a whole group, with "
                f"{str(error).rstrip('.') or 'MemoryError'}, so it scored each rollout alone. If "
                "it compares the rollouts of a group, those scores are wrong: fix the failure."
            )
            return alone
        by_index = dict(zip(sound, together, strict=True))
        return [by_index.get(index, outcome) for index, outcome in enumerate(alone)]

    def _call(self, process: RewardProcess, rollouts: Sequence[ToScore]) -> list[Outcome]:
        outcomes = [Outcome(*outcome) for outcome in process.call("score", rollouts)]
        return self._counting_timeouts(outcomes)

    def _counting_timeouts(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Returns a call's outcomes, or raises RewardFailing after too many time-outs in a row."""
        causes = [outcome.error or "" for outcome in outcomes]
        if not all("ReadTimeout" in cause or NO_RESULT in cause for cause in causes):
            self._has_answered |= not all(causes)
            self._timeouts_in_a_row = 0
            return outcomes
        self._timeouts_in_a_row += len(outcomes)
        # Of many calls at once, the few that are slow all time out together.
        later = TIMEOUTS_LATER * math.ceil(self._concurrency / TIMEOUTS_LATER)
        limit = later if self._has_answered else TIMEOUTS_BEFORE_ANY_ANSWER
        if self._timeouts_in_a_row >= limit and self._reward.max_failed_fraction < 1:
            self._timeouts_in_a_row = 0
            what = "stopped answering" if self._has_answered else "never answered"
            raise RewardFailing(f"it has {what}: {causes[0]}.") from None
        return outcomes


def _size_of(previous: Group | None, group: Group) -> int:
    return len(group)


def _cut(groups: Sequence[Group], size: int) -> Iterator[Sequence[Group]]:
    """Yields runs of groups that have at most `size` rollouts, or that are one group."""
    start = 0
    while start < len(groups):
        end, _ = next_micro_batch(groups, start, size, _size_of)
        yield groups[start:end]
        start = end
