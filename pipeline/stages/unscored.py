"""Decides whether a step has enough scores to train on, and warns of those that it lacks."""

import itertools
from collections.abc import Iterable, Sequence

import pyarrow as pa

from rollq.pipeline.metrics.statistics import failures_of
from rollq.schemas.errors import RewardFailing
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report

# A job pauses at this many steps in a row without a score. One may be due to its few prompts.
MAX_UNSCORED_STEPS = 3


def check_failures(reports: Sequence[Report], job: Job) -> dict[str, str]:
    """Returns warnings about a step's failed rewards. Raises if one failed on too many rollouts."""
    warnings = _check_episodes(reports, job)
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


def _check_episodes(reports: Sequence[Report], job: Job) -> dict[str, str]:
    """Does what `check_failures` does, for the crashes of the job's environment."""
    failures = [report.episode_failures for report in reports if report.episode_failures]
    if not (job.episodes and failures):
        return {}
    count = sum(failure.count for failure in failures)
    played = sum(report.episodes for report in reports)
    cause = failures[0].first_cause.rstrip(".")
    summary = f"environment failed in {count} of {played} episodes, first with {cause}."
    if count > job.episodes.max_failed_fraction * played:
        raise RewardFailing(f"the {summary} That is over environment.max_failed_fraction.")
    return {"episodes_failed": f"The {summary} They are left unscored."}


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
