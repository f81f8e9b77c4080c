"""The reward stage: adds each reward's score, and their weighted sum."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence

import pyarrow as pa

from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.statistics import failures_of, rewards_by_group, rewards_differ
from rollq.pipeline.rewards.interface import BatchRollout, Outcome
from rollq.pipeline.rewards.scorer import Scorer
from rollq.schemas.errors import RewardFailing
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report, RewardFailures
from rollq.schemas.rollouts import details_column, score_column, with_columns
from rollq.schemas.token_columns import arrays_of

# A job pauses at this many steps in a row without a score. One may be due to its few prompts.
MAX_UNSCORED_STEPS = 3


class RewardStage:
    """The stage that scores a batch with each of the job's rewards."""

    def __init__(self, inputs: Inputs) -> None:
        self._job = inputs.job
        self._rows = JobRows(inputs)
        self._scorers = [Scorer(inputs, index) for index in range(len(inputs.job.rewards))]

    def __call__(self, batch: pa.Table, report: Report) -> pa.Table:
        rollouts = _rollouts_of(batch, self._rows) if self._scorers else []
        outcomes_by_reward = []
        columns: dict[str, Sequence[object]] = {}
        for scorer in self._scorers:
            outcomes = _score(scorer, rollouts, report)
            outcomes_by_reward.append(outcomes)
            columns[score_column(scorer.name)] = [outcome.score for outcome in outcomes]
            columns[details_column(scorer.name)] = [_details(outcome) for outcome in outcomes]
        columns["reward"] = [
            self._weighted_sum([outcomes[index] for outcomes in outcomes_by_reward])
            for index in range(len(batch))
        ]
        batch = with_columns(batch, "reward", self._job, columns)
        report.informative_groups = sum(map(rewards_differ, rewards_by_group(batch)))
        return batch

    def close(self) -> None:
        for scorer in self._scorers:
            scorer.close()

    def _weighted_sum(self, outcomes: Sequence[Outcome]) -> float | None:
        """Adds up one rollout's scores, or returns None if it is unscored.

        A reward that does not apply is left out. One that failed must not pass for a zero.
        """
        terms = []
        for reward, outcome in zip(self._job.rewards, outcomes, strict=True):
            if outcome.error:
                return None
            if outcome.score is not None:
                terms.append(reward.weight * outcome.score)
        return math.fsum(terms) if terms else None


def check_failures(reports: Sequence[Report], job: Job) -> dict[str, str]:
    """Returns warnings about a step's failed rewards. Raises if one failed on too many rollouts."""
    warnings = {}
    for name, reward in zip(job.reward_names, job.rewards, strict=True):
        failures = failures_of(reports, name)
        if not failures:
            continue
        count = sum(failure.count for failure in failures)
        given = max(count, sum(report.reward_rollouts.get(name, 0) for report in reports))
        cause = failures[0].first_cause.rstrip(".")
        summary = f"'{name}' failed on {count} of {given} rollouts, first with {cause}."
        if count > reward.max_failed_fraction * given:
            raise RewardFailing(f"reward {summary} That is over its max_failed_fraction.")
        warnings[f"reward_failed_{name}"] = f"Reward {summary} They are left unscored."
    return warnings


def check_for_scores(rollouts: pa.Table, earlier: Iterable[Metrics], job: Job) -> None:
    """Raises if neither this step nor those just before it have a single score.

    `earlier` has the metrics of the steps before, the latest first. It is read only if need be.
    """
    never_pauses = all(reward.max_failed_fraction == 1 for reward in job.rewards)
    if never_pauses or rollouts["reward"].null_count < len(rollouts):
        return
    steps = min(MAX_UNSCORED_STEPS, job.train.steps)
    before = itertools.islice(earlier, steps - 1)
    if sum(metrics["reward/unscored_fraction"] == 1 for metrics in before) == steps - 1:
        since = f", nor had any in the {steps - 1} before" if steps > 1 else ""
        raise RewardFailing(
            f"no rollout has a score{since}: the rewards return None or fail, or their `when` "
            "fits no row. `rollq rollouts` shows what they gave."
        )


def _rollouts_of(batch: pa.Table, rows: JobRows) -> list[BatchRollout]:
    """Returns a batch's rollouts in the form that a scorer takes."""
    rollouts = []
    for group, row in rows.by_group(batch):
        data = row.parse()
        members = group.select(
            ["step", "version", "group", "finish_reason", "response"]
        ).to_pylist()
        for member, ids in zip(members, arrays_of(group["response_ids"]), strict=True):
            rollout = BatchRollout(
                # Only an evaluation is sampled by the version of its own step.
                finished_steps=max(member["step"] - 1, member["version"]),
                group=member["group"],
                finish_reason=member["finish_reason"],
                data=data,
                place=(row.file, row.start, row.end),
                response=member["response"],
                response_ids=ids.tobytes(),
            )
            rollouts.append(rollout)
    return rollouts


def _score(scorer: Scorer, rollouts: list[BatchRollout], report: Report) -> Sequence[Outcome]:
    """Scores the rollouts with one reward, and notes in the report how that went."""
    outcomes, truncated = scorer.score(rollouts)
    report.reward_rollouts[scorer.name] = sum(map(scorer.applies_to, rollouts))
    if truncated:
        report.reward_truncations[scorer.name] = truncated
        report.warnings[f"reward_truncated_{scorer.name}"] = (
            f"Reward '{scorer.name}' could not read some rollouts whole, and may tie those "
            "that differ only at the start. Lower generate.max_new_tokens, or use a model "
            f"with a longer context; reward/{scorer.name}/truncated_fraction counts them."
        )
    report.warnings |= scorer.warnings
    report.oom_splits += scorer.budget.take_splits()
    causes = [outcome.error for outcome in outcomes if outcome.error]
    if causes:
        failures = RewardFailures(count=len(causes), first_cause=causes[0])
        report.reward_failures[scorer.name] = failures
    return outcomes


def _details(outcome: Outcome) -> str | None:
    """Returns an outcome's details and error as JSON, or None if it has neither."""
    details = dict(outcome.details or {})
    if outcome.error:
        details["error"] = outcome.error
    return json.dumps(details) if details else None
