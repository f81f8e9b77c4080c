"""Ranks jobs by how they did, as far as their results can be compared."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollq.api.lookup import Lookup
from rollq.api.results.differences import Entry, Flat, differences
from rollq.api.results.listing import latest_jobs, named_jobs
from rollq.api.summaries import number
from rollq.pipeline.metrics.symptoms import REWARD
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError
from rollq.schemas.job import REWARD_RANKING
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.state import RECENT_STEPS


@dataclass
class Result:
    """How one job did, and what sets it apart from the others."""

    entry: Entry
    settings: Flat
    # What it is ranked by, and at which step. None for a job with no result yet.
    metric: str | None = None
    value: float | None = None
    step: int | None = None
    # The 95% interval of that value, if its evaluation has one.
    low: float | None = None
    high: float | None = None
    # The same metric before training.
    start: float | None = None
    # Jobs of one group are measured alike, and are ranked among themselves. Both count from 1.
    group: int | None = None
    rank: int | None = None
    is_best: bool = False

    @property
    def id(self) -> str:
        return self.entry.state.id

    @property
    def merit(self) -> float:
        """The value, with the sign that makes higher better."""
        assert self.value is not None
        return self.value if self.metric in (REWARD_RANKING, REWARD) else -self.value


@dataclass
class Comparison:
    """The results of some jobs, with the best first, and what to know before trusting the order."""

    results: list[Result]
    caveats: list[str] = field(default_factory=list)

    def as_rows(self) -> list[dict[str, Any]]:
        """Returns a flat dictionary for each job, with its settings under their dotted keys."""
        return [
            {
                "id": result.id,
                "best": result.is_best,
                "rank": result.rank,
                "group": result.group,
                **result.settings,
                "metric": result.metric,
                "value": result.value,
                "low": result.low,
                "high": result.high,
                "value_step": result.step,
                "start_value": result.start,
                "recent_reward": _finite(result.entry.state.recent_reward),
                "state": result.entry.status.state,
                "step": result.entry.state.step,
                "steps": result.entry.state.steps,
                "name": result.entry.state.name,
                "sweep": result.entry.state.sweep,
                "error": result.entry.status.error,
                "caveats": " ".join(self.caveats) or None,
            }
            for result in self.results
        ]


def compare_jobs(lookup: Lookup, names: Sequence[str]) -> Comparison:
    """Compares the jobs and sweeps of these ids, or with none the latest."""
    job_ids = named_jobs(lookup, names) if names else latest_jobs(lookup)
    if not job_ids:
        raise InputError("there are no jobs to compare. Check ROLLQ_HOME and ROLLQ_STORE.")
    entries = in_parallel(lambda job_id: Entry.read(lookup, job_id), job_ids)
    results = list(map(Result, entries, differences(entries)))
    any_is_evaluated = any(entry.state.best_evaluation for entry in entries)
    in_parallel(lambda result: _measure(lookup, result, any_is_evaluated), results)
    groups = _in_groups([result for result in results if result.metric])
    for group_number, group in enumerate(groups, start=1):
        for result in group:
            result.group = group_number
            result.rank = 1 + sum(other.merit > result.merit for other in group)
            result.is_best = len(groups) == 1 and result.rank == 1
    ranked = [result for group in groups for result in group]
    unranked = [result for result in results if not result.metric]
    return Comparison([*ranked, *unranked], list(_caveats(groups, results)))


def _measure(lookup: Lookup, result: Result, any_is_evaluated: bool) -> None:
    """Gives a result its job's best evaluation, or else its recent training reward, if any."""
    state = result.entry.state
    if state.best_evaluation:
        step, value = state.best_evaluation
        if not math.isfinite(value):
            return
        metric = state.ranking_metric
        records = lookup.job_store(state.id).read_evaluations(state)
        by_step: dict[int, Metrics] = {record.step: record.metrics for record in records}
        result.metric, result.value, result.step = metric, value, step
        result.low = _finite(by_step.get(step, {}).get(f"{metric}_low"))
        result.high = _finite(by_step.get(step, {}).get(f"{metric}_high"))
        if step != state.first_step:
            result.start = _finite(by_step.get(state.first_step, {}).get(metric))
        return
    # It is only behind the others, which must not make the jobs incomparable.
    awaits_evaluation = any_is_evaluated and result.entry.job.eval is not None
    reward = _finite(state.recent_reward)
    if reward is not None and not awaits_evaluation:
        result.metric, result.value, result.step = REWARD, reward, state.step


def _in_groups(results: Sequence[Result]) -> list[list[Result]]:
    """Groups the results that are measured alike: the largest group first, each with its best."""
    by_yardstick: dict[str, list[Result]] = {}
    for result in results:
        by_yardstick.setdefault(repr(_yardstick(result)), []).append(result)
    groups = [sorted(group, key=lambda result: -result.merit) for group in by_yardstick.values()]
    return sorted(groups, key=len, reverse=True)


def _yardstick(result: Result) -> dict[str, object]:
    assert result.metric
    return result.entry.yardstick(result.metric)


def _caveats(groups: Sequence[Sequence[Result]], results: Sequence[Result]) -> Iterator[str]:
    """Yields a sentence for each reason why the first job may not be the best."""
    if not groups:
        yield "No job has an evaluation of a trained step or a training reward, so none is ranked."
        return
    if any(result.metric == REWARD for result in results):
        yield (
            f"Without an evaluation, a job is ranked by its mean training reward over the later "
            f"half of its steps, at most {RECENT_STEPS}. data.eval_split gives it an evaluation."
        )
    if len(groups) > 1:
        yield (
            f"No job is marked as the best, as they are measured with different "
            f"{' and '.join(_unlike_parts(groups))}. Each is ranked within its group. To compare "
            "them all, evaluate them alike with `rollq eval`."
        )
    else:
        yield from _doubts_about_the_best(groups[0])
    unfinished = sum(not result.entry.status.has_ended for result in results)
    if unfinished:
        yield f"{unfinished} of {len(results)} jobs have yet to end, so the order may change."


def _unlike_parts(groups: Sequence[Sequence[Result]]) -> list[str]:
    """Names the parts of their yardsticks in which the groups differ."""
    values: dict[str, set[str]] = {}
    for group in groups:
        for name, value in _yardstick(group[0]).items():
            values.setdefault(name, set()).add(repr(value))
    return [name for name, seen in values.items() if len(seen) > 1]


def _doubts_about_the_best(ranked: Sequence[Result]) -> Iterator[str]:
    best, *others = ranked
    status = best.entry.status
    assert best.value is not None
    if status.state in ("failed", "cancelled"):
        ending = "failed" if status.state == "failed" else "was cancelled"
        yield f"{best.id} {ending} at step {status.step} of {status.steps}."
    if best.start is not None and not best.entry.state.is_better(best.value, best.start):
        yield f"{best.id} did no better than before training, when it had {number(best.start)}."
    if others and others[0].is_best:
        yield f"{sum(result.is_best for result in ranked)} jobs tie for the best."
    elif others and _intervals_overlap(best, others[0]):
        yield f"The 95% intervals of the first two overlap, so {best.id} may lead by chance."
    if best.metric == REWARD_RANKING:
        samplings = [result.entry.evaluation_sampling() for result in ranked]
        unlike = [key for key in samplings[0] if len({each[key] for each in samplings}) > 1]
        if unlike:
            keys = ", ".join(f"eval.{key}" for key in unlike)
            yield f"The evaluations sampled differently. To make them alike, set {keys}."


def _intervals_overlap(one: Result, other: Result) -> bool:
    if one.low is None or one.high is None or other.low is None or other.high is None:
        return False
    return one.low <= other.high and other.low <= one.high


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
