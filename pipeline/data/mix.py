"""Finds the named sources among a job's stored rows, and shares a step's prompts out among them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.inputs import Inputs
from rollq.schemas.sections.sources import named_sources

# Its multiples, less their whole parts, cover 0 to 1 as evenly as any number's.
GOLDEN_RATIO = 0.6180339887498949


class Source(NamedTuple):
    """The stored rows of one source, which lie side by side."""

    name: str
    indices: range
    # Of the prompts, from 0 to 1.
    share: float


def sources_of(inputs: Inputs, dataset: Dataset, *, held_out: bool) -> list[Source]:
    """Returns the sources of the training or the held-out rows. Without names they are one."""
    data = inputs.job.data
    names = data.eval_names if held_out else data.train_names
    if not names:
        return [Source("eval" if held_out else "train", range(len(dataset)), share=1.0)]
    findings = inputs.read_findings()
    first_rows = findings.eval_starts if held_out else findings.train_starts
    starts = np.searchsorted(dataset.row_numbers(), first_rows).tolist()
    ranges = list(itertools.starmap(range, itertools.pairwise([*starts, len(dataset)])))
    given = [] if held_out else [entry.weight for entry in named_sources(data.train)]
    weights = np.array([weight or 1 for weight in given] if any(given) else list(map(len, ranges)))
    # By the largest first, so that no sum overflows.
    relative = weights / weights.max()
    return list(map(Source, names, ranges, (relative / relative.sum()).tolist()))


def prompts_by_step(sources: Sequence[Source], prompts: int, steps: int) -> NDArray[np.int64]:
    """Returns how many of each step's prompts each source gives, as [steps, sources].

    The sources' shares lie end to end, and a comb with a tooth for each prompt is laid over them,
    shifted in each step. So a source always gets its share rounded up or down, and a source whose
    share is under one prompt comes at even intervals.
    """
    ends = prompts * np.cumsum([source.share for source in sources])
    shifts = np.arange(1, steps + 1) * GOLDEN_RATIO % 1
    teeth = np.floor(ends + shifts[:, None]).astype(np.int64)
    teeth[:, -1] = prompts
    return np.diff(teeth, prepend=0)


def evenly_from(sources: Sequence[Source], count: int) -> list[int]:
    """Returns the indices of `count` rows: the first of each source, in turns while it has any."""
    indices = np.concatenate([np.array(source.indices, dtype=np.int64) for source in sources])
    places = np.concatenate([np.arange(len(source.indices)) for source in sources])
    return sorted(indices[np.argsort(places, kind="stable")[:count]].tolist())
