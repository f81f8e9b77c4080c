"""One rollout's token ids."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]


@dataclass(init=False, repr=False, eq=False)
class Tokens:
    """The token ids of a prompt and its response, as arrays that may be views of a batch.

    `prompt`, `response` and `inputs` give the same as lists, for users' algorithms. A list takes
    nine times the memory, so rollq's own code reads the arrays.
    """

    if not TYPE_CHECKING:
        # The properties are the fields too, so that `dataclasses.replace` works.
        prompt: list[int]
        response: list[int]

    def __init__(self, prompt: ArrayLike, response: ArrayLike) -> None:
        self.prompt_ids: Ids = np.asarray(prompt, dtype=np.int32)
        self.response_ids: Ids = np.asarray(response, dtype=np.int32)

    @property
    def input_ids(self) -> Ids:
        """The ids that the model runs on: all but the last, which predicts nothing."""
        return np.concatenate([self.prompt_ids, self.response_ids[:-1]])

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
        same_prompt = np.array_equal(self.prompt_ids, other.prompt_ids)
        return same_prompt and np.array_equal(self.response_ids, other.response_ids)

    def __repr__(self) -> str:
        return f"Tokens(prompt={self.prompt}, response={self.response})"


def sort_key(ids: ArrayLike) -> bytes:
    """Returns bytes that sort as the ids do, which puts common prefixes side by side."""
    return np.asarray(ids, dtype=">u4").tobytes()


def shared_prefix(first: Ids, second: Ids) -> int:
    """Counts the tokens at the start that two sequences have in common."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter
