"""One rollout's token ids."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from rollq.schemas.token_columns import arrays_of

Ids = NDArray[np.int32]


class LaterSegment(NamedTuple):
    """The place in an episode's response from which its tokens follow another prompt."""

    start: int
    prompt_ids: Ids


@dataclass(init=False, repr=False, eq=False)
class Tokens:
    """The token ids of a prompt and its response, as arrays that may be views of a batch.

    `prompt`, `response` and `inputs` give the same as lists, for users' algorithms. A list takes
    nine times the memory, so rollq's own code reads the arrays.

    An episode whose history was rewritten is several sequences, which are its `segments`. Its
    response is theirs end to end, so that it still has one array for each per-token value.
    """

    if not TYPE_CHECKING:
        # The properties are the fields too, so that `dataclasses.replace` works.
        prompt: list[int]
        response: list[int]
        later: InitVar[Sequence[LaterSegment]] = ()

    def __init__(
        self, prompt: ArrayLike, response: ArrayLike, later: Sequence[LaterSegment] = ()
    ) -> None:
        self.prompt_ids: Ids = np.asarray(prompt, dtype=np.int32)
        self.response_ids: Ids = np.asarray(response, dtype=np.int32)
        self.later = later

    @property
    def segments(self) -> "list[Tokens]":
        """The sequences that the model runs on, each a prompt and its part of the response."""
        if not self.later:
            return [self]
        prompts = [self.prompt_ids, *(segment.prompt_ids for segment in self.later)]
        responses = np.split(self.response_ids, [segment.start for segment in self.later])
        return list(map(Tokens, prompts, responses))

    @property
    def input_ids(self) -> Ids:
        """The ids of the first segment but for its last, which predicts nothing."""
        end = self.later[0].start if self.later else len(self.response_ids)
        return np.concatenate([self.prompt_ids, self.response_ids[:end][:-1]])

    @property
    def prompt(self) -> list[int]:
        return list(self.prompt_ids.tolist())

    @property
    def response(self) -> list[int]:
        return list(self.response_ids.tolist())

    @property
    def inputs(self) -> list[int]:
        return list(self.input_ids.tolist())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tokens):
            return NotImplemented
        if self.later or other.later:
            return self.segments == other.segments
        same_prompt = np.array_equal(self.prompt_ids, other.prompt_ids)
        return same_prompt and np.array_equal(self.response_ids, other.response_ids)

    def __repr__(self) -> str:
        return f"Tokens(prompt={self.prompt}, response={self.response})"


def tokens_of(rollouts: pa.Table) -> list[Tokens]:
    """Returns each rollout's ids, as views of its batch."""
    prompts = arrays_of(rollouts["prompt_ids"])
    responses = arrays_of(rollouts["response_ids"])
    if "later_segments" not in rollouts.column_names:
        return list(map(Tokens, prompts, responses))
    later = [
        [LaterSegment(one["start"].as_py(), one["prompt_ids"].values.to_numpy()) for one in own]
        for own in rollouts["later_segments"]
    ]
    return list(map(Tokens, prompts, responses, later))


def all_segments(rollouts: Iterable[Tokens]) -> list[Tokens]:
    """Returns the rollouts' segments, whose response tokens are in the order of the rollouts'."""
    return [segment for rollout in rollouts for segment in rollout.segments]


def distinct_inputs(rollouts: Iterable[Tokens]) -> int:
    """Counts the tokens that the model runs on, if it runs each common prefix once."""
    sequences = [segment.input_ids for segment in all_segments(rollouts)]
    neighbours = itertools.pairwise(sorted(sequences, key=sort_key))
    return sum(map(len, sequences)) - sum(itertools.starmap(shared_prefix, neighbours))


def sort_key(ids: ArrayLike) -> bytes:
    """Returns bytes that sort as the ids do, which puts common prefixes side by side."""
    return np.asarray(ids, dtype=">u4").tobytes()


def shared_prefix(first: Ids, second: Ids) -> int:
    """Counts the tokens at the start that two sequences have in common."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter
