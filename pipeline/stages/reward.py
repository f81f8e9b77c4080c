"""The reward stage: adds each reward's score, and their weighted sum."""

import json
import math
from collections.abc import Sequence

import pyarrow as pa

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.report import Report, RewardFailures
from rollq.pipeline.rewards.functions import Rollout
from rollq.pipeline.rewards.scorer import Failed, Outcome, Scorer
from rollq.pipeline.statistics import rewards_by_group, rewards_differ
from rollq.schemas.errors import RollqError
from rollq.schemas.rollouts import score_column, with_columns

MAX_FAILED_FRACTION = 0.5


class RewardStage:
    def __init__(self, inputs: Inputs) -> None:
        self._job = inputs.job
        self._scorers = [Scorer(inputs, index) for index in range(len(inputs.job.rewards))]

    def __call__(self, batch: pa.Table, report: Report) -> pa.Table:
        rollouts = [
            Rollout(
                # Only an evaluation is sampled by the version of its own step.
                finished_steps=max(row["step"] - 1, row["version"]),
                data=json.loads(row["data"]),
                response=row["response"],
                response_ids=row["response_ids"],
            )
            for row in batch.select(
                ["step", "version", "data", "response", "response_ids"]
            ).to_pylist()
        ]
        outcomes, columns = [], {}
        for scorer in self._scorers:
            scored, truncated = scorer.score(rollouts)
            outcomes.append(scored)
            columns[score_column(scorer.name)] = [
                None if isinstance(outcome, Failed) else outcome for outcome in scored
            ]
            if truncated:
                report.reward_truncations[scorer.name] = truncated
                report.warnings[f"reward_truncated_{scorer.name}"] = (
                    f"Reward '{scorer.name}' could not read some rollouts whole, and may tie those "
                    "that differ only at the start. Lower generate.max_new_tokens, or use a model "
                    f"with a longer context; reward/{scorer.name}/truncated_fraction counts them."
                )
            report.oom_splits += scorer.budget.take_splits()
            if causes := [outcome.cause for outcome in scored if isinstance(outcome, Failed)]:
                report.reward_failures[scorer.name] = RewardFailures(
                    count=len(causes), first_cause=causes[0]
                )
        columns["reward"] = [self._weighted_sum(row) for row in zip(*outcomes, strict=True)]
        batch = with_columns(batch, "reward", self._job, columns)
        report.informative_groups = sum(map(rewards_differ, rewards_by_group(batch)))
        return batch

    def close(self) -> None:
        for scorer in self._scorers:
            scorer.close()

    def _weighted_sum(self, outcomes: Sequence[Outcome]) -> float | None:
        """A reward that does not apply is left out. One that failed must not pass for a zero."""
        terms = []
        for reward, outcome in zip(self._job.rewards, outcomes, strict=True):
            if isinstance(outcome, Failed):
                return None
            if outcome is not None:
                terms.append(reward.weight * outcome)
        return math.fsum(terms) if terms else None


def check_failures(reports: Sequence[Report], rollouts: int) -> dict[str, str]:
    """Warnings about one step's failed rewards. Raises if one failed on most rollouts."""
    warnings = {}
    for name in {name for report in reports for name in report.reward_failures}:
        failures = [r.reward_failures[name] for r in reports if name in r.reward_failures]
        count = sum(failure.count for failure in failures)
        summary = f"failed on {count} of {rollouts} rollouts, first with {failures[0].first_cause}"
        if count > MAX_FAILED_FRACTION * rollouts:
            raise RollqError(f"reward '{name}' {summary}. Fix the reward, or the data it is given.")
        warnings[f"reward_failed_{name}"] = f"Reward '{name}' {summary}. They are left unscored."
    return warnings
