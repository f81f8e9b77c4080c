"""The reward stage: adds each reward's score, and their weighted sum."""

import json
import math
from collections.abc import Sequence

import pyarrow as pa

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.statistics import rewards_by_group, rewards_differ
from rollq.pipeline.rewards.interface import Outcome, Rollout
from rollq.pipeline.rewards.scorer import Scorer
from rollq.schemas.errors import RewardFailing
from rollq.schemas.job import Job
from rollq.schemas.report import Report, RewardFailures
from rollq.schemas.rollouts import details_column, score_column, with_columns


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
        outcomes = []
        columns: dict[str, Sequence[object]] = {}
        for scorer in self._scorers:
            scored, truncated = scorer.score(rollouts)
            outcomes.append(scored)
            columns[score_column(scorer.name)] = [outcome.score for outcome in scored]
            columns[details_column(scorer.name)] = list(map(_details, scored))
            report.reward_rollouts[scorer.name] = sum(map(scorer.applies_to, rollouts))
            if truncated:
                report.reward_truncations[scorer.name] = truncated
                report.warnings[f"reward_truncated_{scorer.name}"] = (
                    f"Reward '{scorer.name}' could not read some rollouts whole, and may tie those "
                    "that differ only at the start. Lower generate.max_new_tokens, or use a model "
                    f"with a longer context; reward/{scorer.name}/truncated_fraction counts them."
                )
            report.oom_splits += scorer.budget.take_splits()
            if causes := [outcome.error for outcome in scored if outcome.error]:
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
            if outcome.error:
                return None
            if outcome.score is not None:
                terms.append(reward.weight * outcome.score)
        return math.fsum(terms) if terms else None


def check_failures(reports: Sequence[Report], job: Job) -> dict[str, str]:
    """Warnings about one step's failed rewards. Raises if one failed on too many rollouts."""
    warnings = {}
    for name, reward in zip(job.reward_names, job.rewards, strict=True):
        if failures := [r.reward_failures[name] for r in reports if name in r.reward_failures]:
            count = sum(failure.count for failure in failures)
            given = max(count, sum(report.reward_rollouts.get(name, 0) for report in reports))
            cause = failures[0].first_cause.rstrip(".")
            summary = f"'{name}' failed on {count} of {given} rollouts, first with {cause}."
            if count > reward.max_failed_fraction * given:
                raise RewardFailing(f"reward {summary} That is over its max_failed_fraction.")
            warnings[f"reward_failed_{name}"] = f"Reward {summary} They are left unscored."
    return warnings


def _details(outcome: Outcome) -> str | None:
    details = (outcome.details or {}) | ({"error": outcome.error} if outcome.error else {})
    return json.dumps(details) if details else None
