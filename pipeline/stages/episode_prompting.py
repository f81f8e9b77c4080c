"""Turns a batch's prompts into episodes to play, and the finished episodes into the batch."""

import dataclasses
import functools
from collections.abc import Sequence

from rollq.pipeline.episodes.episode import Episode, Rules, Task, task_of
from rollq.pipeline.stages.prompting import Columns, Group, Prompting
from rollq.schemas.report import Report, RewardFailures


class EpisodePrompting(Prompting[Task, Episode]):
    """The prompting of a job with an environment."""

    @functools.cached_property
    def _rules(self) -> Rules:
        return Rules(self._job, self._tokenizer, self._inputs.columns)

    def _ask(self, group: Group) -> tuple[Columns, list[Task]]:
        row = self._order.dataset[group.row_index]
        # An evaluation follows its step.
        finished_steps = group.step if self._evaluation else group.step - 1
        first = task_of(self._rules, row, self._seed_step(group), group.number, finished_steps)
        rollouts = range(self._job.generate.rollouts_per_prompt)
        return {}, [dataclasses.replace(first, rollout=rollout) for rollout in rollouts]

    def _columns_of(self, results: Sequence[Episode], report: Report) -> list[Columns]:
        causes = [episode.record.error for episode in results if episode.record.error]
        report.episodes = len(results)
        if causes:
            report.episode_failures = RewardFailures(count=len(causes), first_cause=causes[0])
        for episode in results:
            report.warnings |= episode.warnings
        return [episode.columns() for episode in results]
