"""What `rollq check` shows of a mix's sources, and of a demonstration."""

import itertools
from dataclasses import dataclass

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.mix import sources_of
from rollq.pipeline.data.segments import segments_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs


@dataclass(frozen=True)
class SourceRows:
    """One source of a training mix. The fields are keys of `rollq check --json`."""

    name: str
    rows: int
    # Of each step's prompts, from 0 to 1.
    share: float
    # How often the whole job goes through its rows.
    epochs: float


@dataclass(frozen=True)
class Piece:
    """A run of tokens of a demonstration. The fields are keys of `rollq check --json`."""

    text: str
    is_trained: bool


def survey_sources(inputs: Inputs) -> list[SourceRows]:
    """Describes the sources of a job's training mix, which are none if it is no mix."""
    job = inputs.job
    if not job.data.train_names:
        return []
    prompts = job.train.steps * job.train.prompts_per_step
    return [
        SourceRows(name, len(indices), share, epochs=share * prompts / len(indices))
        for name, indices, share in sources_of(inputs, Dataset(inputs.train_file), held_out=False)
    ]


def first_response(inputs: Inputs, tokenizer: Tokenizer) -> list[Piece]:
    """Returns what follows the prompt in the first segment of the first training row."""
    dataset = Dataset(inputs.train_file)
    segment = segments_of(inputs.job, dataset[0], dataset.place(0), tokenizer)[0]
    tokens = zip(segment.response_ids, segment.action_mask, strict=True)
    return [
        Piece(tokenizer.text_of([id_ for id_, _ in run]), is_action)
        for is_action, run in itertools.groupby(tokens, key=lambda token: token[1])
    ]
