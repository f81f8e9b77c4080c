"""Samples with the transformers model that the other stages use."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollq.pipeline.engines.decoding import Decoding, ToText
from rollq.pipeline.engines.interface import Request, Response, Sampling
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.system.memory import Budget, is_out_of_memory, release_memory
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version


class Arrivals(NamedTuple):
    """The most requests that arrive at times of their own, as episodes' do, and their tokens."""

    requests: int
    new_tokens: int


class TransformersEngine:
    """The `Engine` that decodes in this process, with the policy that `policy_of` loads.

    With `arrivals` it keeps room for them, and sees to it that their timing changes no token.
    """

    # Rows that are decoded together round each other's numbers, so timing must not choose them.
    wants_more = False

    def __init__(
        self,
        policy_of: Callable[[Version], Policy],
        to_text: ToText,
        budget: Budget,
        arrivals: Arrivals | None = None,
    ) -> None:
        self._arrivals = arrivals
        self._policy_of = policy_of
        self._to_text = to_text
        self.budget = budget
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._decoding: Decoding | None = None
        # How many rows its cache was made for.
        self._rows = 0

    def start(self, version: Version, sampling: Sampling) -> None:
        self.close()
        self._policy_of(version)
        self._version = version
        self._sampling = sampling

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def take(self) -> dict[Request, Response]:
        """Samples one more token of each running request, after filling the rows that are free."""
        try:
            return self._decode_a_token()
        except BaseException as error:
            if not is_out_of_memory(error):
                self.close()
                raise
            if self._rows <= 1:
                self.close()
                raise self.budget.refusal() from error
        # Only out here has the traceback let go of the cache. The same seeds give the same tokens.
        self.budget.halve(self._rows)
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self._decoding = None
        release_memory()
        return {}

    def sleep(self) -> None:
        """Does nothing, as the engine has no memory of its own while it has no request."""

    def close(self) -> None:
        """Drops the requests and their cache. The models belong to the job's stages."""
        self._waiting.clear()
        self._running = []
        self._decoding = None

    def _decode_a_token(self) -> dict[Request, Response]:
        if self._decoding is not None:
            self._decoding.advance(self._admit(self._decoding.room, self._decoding.new_tokens))
        elif self._waiting:
            self._decoding = self._begin()
        else:
            return {}
        finished = self._decoding.draw()
        self._running = [request for request in self._running if request not in finished]
        if not self._running:
            self._decoding = None
        note_progress()
        return finished

    def _begin(self) -> Decoding:
        """Starts on the first requests, with a cache that any of those that wait will fit."""
        to_come = self._arrivals or Arrivals(0, 0)
        self._rows = rows = min(self.budget.size, max(len(self._waiting), to_come.requests))
        new_tokens = max(to_come.new_tokens, *(one.max_new_tokens for one in self._waiting))
        first = self._admit(rows, new_tokens)
        policy = self._policy_of(self._version)
        settles = self._arrivals is not None
        return Decoding(policy, self._sampling, self._to_text, first, rows, new_tokens, settles)

    def _admit(self, room: int, new_tokens: int) -> list[Request]:
        """Moves the first waiting requests that fit to those that run, and returns them.

        A group waits for room for all of it, so that its prompt runs once and is kept once. But
        half of the budget is never left idle for that.
        """
        admitted: list[Request] = []
        while self._waiting and room:
            group = self._first_group()
            must_wait = len(group) > room and 2 * room < self.budget.size
            if must_wait or any(request.max_new_tokens > new_tokens for request in group):
                break
            taken = [self._waiting.popleft() for _ in group[:room]]
            admitted += taken
            room -= len(taken)
        self._running += admitted
        return admitted

    def _first_group(self) -> list[Request]:
        """Returns the requests at the front of the queue that have one prompt."""
        prompt = self._waiting[0].prompt_ids
        return list(
            itertools.takewhile(lambda each: np.array_equal(each.prompt_ids, prompt), self._waiting)
        )
