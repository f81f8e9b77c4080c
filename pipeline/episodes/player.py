"""Plays many episodes at once. Each goes on as soon as its own environment has answered."""

import time
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import wait

from rollq.pipeline.engines.interface import Engine, Request, Sampling
from rollq.pipeline.episodes.episode import Episode, Task
from rollq.pipeline.episodes.process import EnvironmentProcess
from rollq.pipeline.episodes.protocol import (
    Aborted,
    Asking,
    Called,
    Ended,
    Reply,
    Warned,
    Working,
    as_event,
    gave_no_reward,
)
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.child import ChildDied, no_result_within
from rollq.pipeline.system.forks import Fork
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError, ServiceAway

# A call times out within its own process. That is killed if it then stays silent for so long.
GRACE_SECONDS = 5.0
# An idle engine waits while requests keep coming this quickly, as it runs them faster together.
GATHER_SECONDS = 0.03


@dataclass(eq=False)
class _Attempt:
    """An episode that is being played, and its process."""

    episode: Episode
    fork: Fork
    is_retry: bool
    # How long the process may stay silent, which is None while it waits for a turn.
    patience: float | None
    heard_at: float


class Player:
    """A stream like an `Engine`, into which tasks go, and out of which finished episodes come."""

    def __init__(self, inputs: Inputs, engine: Engine) -> None:
        assert inputs.job.environment
        self._settings = inputs.job.environment
        self._engine = engine
        self.budget = engine.budget
        self._process = EnvironmentProcess(inputs)
        self._waiting: deque[Task] = deque()
        self._attempts: list[_Attempt] = []
        self._sampling: dict[Request, _Attempt] = {}
        self._finished: dict[Task, Episode] = {}

    @property
    def wants_more(self) -> bool:
        has_room = len(self._waiting) + len(self._attempts) < self._settings.concurrency
        return has_room and self._engine.wants_more

    def start(self, version: Version, sampling: Sampling) -> None:
        self._drop_episodes()
        self._engine.start(version, sampling)

    def add(self, task: Task) -> None:
        self._waiting.append(task)

    def take(self) -> dict[Task, Episode]:
        """Plays for a while, and returns the episodes that have ended, which may be none."""
        try:
            self._play()
        except BaseException:
            self._drop_episodes()
            raise
        finished = self._finished
        self._finished = {}
        return finished

    def close(self) -> None:
        self._drop_episodes()
        self._process.close()

    def _play(self) -> None:
        while self._waiting and len(self._attempts) < self._settings.concurrency:
            self._begin(self._waiting.popleft(), is_retry=False)
        patience = 0 if self._sampling else GATHER_SECONDS
        while self._listen(patience) and self._is_any_working():
            pass
        self._end_the_silent()
        if not self._sampling:
            note_progress()  # Every call has a time limit of its own.
            return
        for request, response in self._engine.take().items():
            attempt = self._sampling.pop(request)
            # Its process may have died meanwhile.
            if attempt in self._attempts:
                self._reply(attempt, attempt.episode.answer(response))

    def _begin(self, task: Task, *, is_retry: bool) -> None:
        fork = self._process.begin(task.opening)
        patience = self._settings.timeout_seconds
        self._attempts.append(_Attempt(Episode(task), fork, is_retry, patience, time.monotonic()))

    def _is_any_working(self) -> bool:
        return len(self._attempts) > len(self._sampling)

    def _listen(self, seconds: float) -> bool:
        """Handles an event of each process that has one within that time. Returns if any had."""
        by_connection = {attempt.fork.connection: attempt for attempt in self._attempts}
        ready = wait(list(by_connection), seconds)
        for connection, attempt in by_connection.items():
            if connection in ready:
                self._handle_event(attempt)
        return bool(ready)

    def _handle_event(self, attempt: _Attempt) -> None:
        episode = attempt.episode
        try:
            event = as_event(attempt.fork.receive())
        except ChildDied as error:
            self._handle_death(attempt, error)
            return
        attempt.heard_at = time.monotonic()
        match event:
            case Asking():
                self._ask(attempt, event)
            case Working():
                attempt.patience = event.seconds
            case Called():
                episode.note_call(event)
            case Warned():
                episode.warnings[event.kind] = event.text
            case Ended():
                self._end(attempt, event)
            case Aborted():
                raise (ServiceAway if event.is_service_away else RollqError)(event.cause)

    def _ask(self, attempt: _Attempt, asking: Asking) -> None:
        request = attempt.episode.ask(asking)
        if not isinstance(request, Reply):
            attempt.patience = None
            self._sampling[request] = attempt
            self._engine.add(request)
        elif attempt.episode.is_stuck:
            self._give_up(attempt, request)
        else:
            self._reply(attempt, request)

    def _give_up(self, attempt: _Attempt, refusal: Reply) -> None:
        """Ends the episode of an agent that keeps asking for a turn that it cannot have."""
        if refusal.limit:
            kind, text = gave_no_reward(refusal.limit)
            attempt.episode.warnings[kind] = text
        self._end(attempt, Ended(refusal.limit or "failed", error=refusal.error))

    def _reply(self, attempt: _Attempt, reply: Reply) -> None:
        attempt.fork.send(reply)
        attempt.patience = self._settings.timeout_seconds
        attempt.heard_at = time.monotonic()

    def _handle_death(self, attempt: _Attempt, error: ChildDied) -> None:
        """Plays an episode again, once: a process may be killed for no fault of its own."""
        if attempt.is_retry:
            self._end(attempt, Ended("failed", error=f"{error}, twice"))
            return
        self._remove(attempt)
        self._begin(attempt.episode.task, is_retry=True)

    def _end_the_silent(self) -> None:
        now = time.monotonic()
        for attempt in list(self._attempts):
            if attempt.patience is None:
                continue
            is_late = now > attempt.heard_at + attempt.patience + GRACE_SECONDS
            if is_late and not attempt.fork.connection.poll():
                self._end(attempt, Ended("failed", error=no_result_within(attempt.patience)))

    def _end(self, attempt: _Attempt, ended: Ended) -> None:
        self._remove(attempt)
        attempt.episode.end(ended)
        self._finished[attempt.episode.task] = attempt.episode

    def _remove(self, attempt: _Attempt) -> None:
        attempt.fork.close()
        self._attempts.remove(attempt)

    def _drop_episodes(self) -> None:
        for attempt in list(self._attempts):
            self._remove(attempt)
        self._waiting.clear()
        self._sampling = {}
        self._finished = {}
