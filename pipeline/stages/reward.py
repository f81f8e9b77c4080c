"""The reward stage: adds each reward's score, and their weighted sum."""

import json
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.episodes import records_of
from rollq.pipeline.metrics.statistics import rewards_by_group, rewards_differ
from rollq.pipeline.rewards.interface import BatchRollout, Chat, Outcome
from rollq.pipeline.rewards.scorer import Scorer
from rollq.schemas.episodes import EpisodeRecord
from rollq.schemas.report import Report, RewardFailures
from rollq.schemas.rollouts import details_column, score_column, with_columns
from rollq.schemas.sections.rewards import is_scored_in_episode
from rollq.schemas.token_columns import arrays_of


class RewardStage:
    """The stage that scores a batch with each of the job's rewards."""

    def __init__(self, inputs: Inputs) -> None:
        self._job = inputs.job
        self._rows = JobRows(inputs)
        self._scorers = {
            self._job.reward_names[index]: Scorer(inputs, index)
            for index, reward in enumerate(self._job.rewards)
            if not is_scored_in_episode(reward)
        }

    def __call__(self, batch: pa.Table, report: Report) -> pa.Table:
        episodes = records_of(batch) if self._job.episodes else []
        rollouts = _rollouts_of(batch, self._rows, episodes) if self._scorers else {}
        outcomes_by_reward = []
        columns: dict[str, Sequence[object]] = {}
        for name in self._job.reward_names:
            if name in self._scorers:
                scored = _score(self._scorers[name], rollouts, report)
            else:
                scored = _scored_in_episodes(name, episodes, report)
            outcomes = [scored.get(index, Outcome()) for index in range(len(batch))]
            _note_failures(name, outcomes, report)
            outcomes_by_reward.append(outcomes)
            columns[score_column(name)] = [outcome.score for outcome in outcomes]
            columns[details_column(name)] = [_details(outcome) for outcome in outcomes]
        columns["reward"] = [
            self._weighted_sum([outcomes[index] for outcomes in outcomes_by_reward])
            for index in range(len(batch))
        ]
        batch = with_columns(batch, "reward", self._job, columns)
        report.informative_groups = sum(map(rewards_differ, rewards_by_group(batch)))
        return batch

    def close(self) -> None:
        for scorer in self._scorers.values():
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


def _rollouts_of(
    batch: pa.Table, rows: JobRows, episodes: Sequence[EpisodeRecord]
) -> dict[int, BatchRollout]:
    """Returns the rollouts as a scorer takes them, by their places, without any failed episode."""
    rollouts = []
    for group, row in rows.by_group(batch):
        data = row.parse()
        members = group.select(
            ["step", "version", "group", "finish_reason", "response"]
        ).to_pylist()
        for member, ids in zip(members, _written_ids(group), strict=True):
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
    by_place = dict(enumerate(rollouts))
    for place, episode in enumerate(episodes):
        if episode.error:
            del by_place[place]
        else:
            messages = json.loads(batch["messages"][place].as_py())
            by_place[place]["chat"] = Chat(messages=messages, first_turn=episode.turns[0].message)
    return by_place


def _written_ids(rollouts: pa.Table) -> list[NDArray[np.int32]]:
    """Returns the ids that the policy wrote in each rollout."""
    ids = arrays_of(rollouts["response_ids"])
    if "action_mask" not in rollouts.column_names:
        return ids
    return [row[mask] for row, mask in zip(ids, arrays_of(rollouts["action_mask"]), strict=True)]


def _score(scorer: Scorer, rollouts: dict[int, BatchRollout], report: Report) -> dict[int, Outcome]:
    """Scores the rollouts with one reward, and notes in the report how that went."""
    outcomes, truncated = scorer.score(list(rollouts.values()))
    report.reward_rollouts[scorer.name] = sum(map(scorer.applies_to, rollouts.values()))
    if truncated:
        report.reward_truncations[scorer.name] = truncated
        report.warnings[f"reward_truncated_{scorer.name}"] = (
            f"Reward '{scorer.name}' could not read some rollouts whole, and may tie those "
            "that differ only at the start. Lower generate.max_new_tokens, or use a model "
            f"with a longer context; reward/{scorer.name}/truncated_fraction counts them."
        )
    report.warnings |= scorer.warnings
    report.oom_splits += scorer.budget.take_splits()
    return dict(zip(rollouts, outcomes, strict=True))


def _scored_in_episodes(
    name: str, episodes: Sequence[EpisodeRecord], report: Report
) -> dict[int, Outcome]:
    """Returns the outcomes that one reward gave at the ends of the episodes."""
    outcomes = {
        place: Outcome(*episode.scores[name])
        for place, episode in enumerate(episodes)
        if name in episode.scores and not episode.error
    }
    report.reward_rollouts[name] = len(outcomes)
    return outcomes


def _note_failures(name: str, outcomes: Sequence[Outcome], report: Report) -> None:
    causes = [outcome.error for outcome in outcomes if outcome.error]
    if causes:
        report.reward_failures[name] = RewardFailures(count=len(causes), first_cause=causes[0])


def _details(outcome: Outcome) -> str | None:
    """Returns an outcome's details and error as JSON, or None if it has neither."""
    details = dict(outcome.details or {})
    if outcome.error:
        details["error"] = outcome.error
    return json.dumps(details) if details else None
