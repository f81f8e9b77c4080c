"""Decides which row is the prompt of each group, from the job and its committed steps alone."""

import bisect
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.mix import Source, evenly_from, prompts_by_step, sources_of
from rollq.pipeline.data.pass_rates import NO_RATES, PassRates
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.seeds import permutation

_epoch_order = functools.lru_cache(maxsize=64)(permutation)


class Order:
    """The rows of a job's training data or of its held-out data, as its groups take them."""

    def __init__(self, inputs: Inputs, *, held_out: bool) -> None:
        self._job = inputs.job
        self._held_out = held_out
        self.dataset = Dataset(inputs.eval_file if held_out else inputs.train_file)
        self._sources = sources_of(inputs, self.dataset, held_out=held_out)
        # Each batch of a step asks for the same.
        self._round = functools.lru_cache(maxsize=2)(self._indices_of_round)

    def index_of(self, step: int, group: int, rates: PassRates = NO_RATES) -> int:
        """Returns the index of a group's row. `rates` are those of the version that samples it."""
        if self._held_out:
            return self._evaluated[group]
        sampling_round, group_in_round = divmod(group, self._job.train.prompts_per_step)
        return self._round(step, sampling_round, rates)[group_in_round]

    def columns(self, step: int, group: int, index: int) -> dict[str, Any]:
        """Returns the columns by which a rollout refers to its place and its row."""
        ends = [source.indices.stop for source in self._sources]
        source = self._sources[bisect.bisect_right(ends, index)]
        row = self.dataset.row_number(index)
        return {"step": step, "group": group, "row": row, "source": source.name}

    def rested_fraction(self, step: int, rates: PassRates) -> float:
        """Returns the share of the rows that rest in a step."""
        resting = sum(len(self._resting(source, step, rates)) for source in self._sources)
        return resting / len(self.dataset)

    @functools.cached_property
    def _evaluated(self) -> list[int]:
        assert self._job.eval
        return evenly_from(self._sources, self._job.eval.prompts or len(self.dataset))

    @functools.cached_property
    def _row_numbers(self) -> NDArray[np.int64]:
        return self.dataset.row_numbers()

    def _indices_of_round(self, step: int, sampling_round: int, rates: PassRates) -> list[int]:
        """Returns the rows of one round of a step. Each source goes on where it had stopped."""
        job = self._job
        counts = prompts_by_step(self._sources, job.train.prompts_per_step, step)
        indices: list[int] = []
        for source, by_step in zip(self._sources, counts.T, strict=True):
            start = int(by_step[:-1].sum()) + round(job.data.offset * source.share)
            draws = range(start, start + int(by_step[-1]))
            due = [self._drawn(source, draw, sampling_round) for draw in draws]
            resting = self._resting(source, step, rates)
            indices += _with_substitutes(due, resting, source, (job.seed, step, sampling_round))
        if len(self._sources) == 1:
            return indices
        # Dynamic sampling keeps the first groups, which must not all be of one source.
        order = permutation(len(indices), "sources", job.seed, step, sampling_round)
        return [indices[place] for place in order]

    def _drawn(self, source: Source, draw: int, sampling_round: int) -> int:
        """Returns the index of the row that a source gives after so many others.

        Epochs follow one another without a gap, so every row is used equally often. Each further
        round of dynamic sampling has a shuffled order of its own, so that no step's prompts depend
        on how many rounds an earlier step took.
        """
        job = self._job
        rows = len(source.indices)
        epoch, place = divmod(draw, rows)
        name = [source.name] if len(self._sources) > 1 else []
        if sampling_round > 0:
            place = _epoch_order(rows, "round", job.seed, sampling_round, epoch, *name)[place]
        elif job.data.shuffle:
            place = _epoch_order(rows, "epoch", job.seed, epoch, *name)[place]
        return source.indices[place]

    def _resting(self, source: Source, step: int, rates: PassRates) -> NDArray[np.int64]:
        """Returns the indices of a source's rows that rest in a step."""
        job = self._job
        if job.data.skip_solved is None:
            return np.empty(0, dtype=np.int64)
        epoch_steps = len(source.indices) / (source.share * job.train.prompts_per_step)
        # A step's scores only count from 1 + staleness steps later on.
        since = step - job.train.staleness - max(1, job.data.rest_epochs * epoch_steps)
        solved = rates.solved_since(since, job.data.skip_solved)
        numbers = self._row_numbers[source.indices.start : source.indices.stop]
        return source.indices.start + np.flatnonzero(np.isin(numbers, solved))


def _with_substitutes(
    due: list[int], resting: NDArray[np.int64], source: Source, seed: tuple[int, ...]
) -> list[int]:
    """Replaces resting rows with random others of their source, as far as it has any."""
    places = np.flatnonzero(np.isin(due, resting))
    if not len(places):
        return due
    is_free = np.ones(len(source.indices), dtype=bool)
    is_free[np.concatenate([resting, due]) - source.indices.start] = False
    free = np.flatnonzero(is_free) + source.indices.start
    substitutes = free[permutation(len(free), "substitutes", *seed, source.name)[: len(places)]]
    indices = np.array(due)
    indices[places[: len(substitutes)]] = substitutes
    return list(indices.tolist())
