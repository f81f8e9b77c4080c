"""The generate stage: feeds batches to an engine, and gives each back once it is sampled."""

import functools
from collections.abc import Callable
from typing import Generic, Protocol

import pyarrow as pa

from rollq.pipeline.data.pass_rates import NO_RATES, PassRates
from rollq.pipeline.engines.interface import Sampling
from rollq.pipeline.metrics.measuring import loading
from rollq.pipeline.stages.prompting import Asked, Prompted, Prompting, Sampled
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.versions import Version
from rollq.schemas.report import Report


class Stream(Protocol[Asked, Sampled]):
    """What the stage feeds: an `Engine`, or the `Player` of episodes around one."""

    budget: Budget

    @property
    def wants_more(self) -> bool: ...

    def start(self, version: Version, sampling: Sampling) -> None: ...

    def add(self, asked: Asked, /) -> None: ...

    def take(self) -> dict[Asked, Sampled]: ...


class GenerateStage(Generic[Asked, Sampled]):
    """The stage that samples rollouts, for the training data or for the held-out data.

    `begin` names a batch, and `poll` is called until it returns that. Meanwhile, if the engine
    `wants_more`, later batches may be added. Their turn with `begin` must then come next.
    """

    def __init__(
        self,
        engine: Stream[Asked, Sampled],
        prompting_for: Callable[..., Prompting[Asked, Sampled]],
    ) -> None:
        """`prompting_for` takes `evaluation`."""
        self._engine = engine
        self._prompting_for = functools.cache(prompting_for)
        # What the engine has started on: a version's key, and whether it is for an evaluation.
        self._started: tuple[str, bool] | None = None
        # The batches that it has been given, oldest first, by their step and number.
        self._batches: dict[tuple[int, int], Prompted[Asked]] = {}
        # The one that was begun. It stays after an error, and the next `begin` starts afresh.
        self._awaited: tuple[int, int] | None = None
        self._responses: dict[Asked, Sampled] = {}

    @property
    def wants_more(self) -> bool:
        return self._engine.wants_more

    def begin(
        self,
        step: int,
        batch: int,
        version: Version,
        report: Report,
        evaluation: bool = False,
        rates: PassRates = NO_RATES,
    ) -> None:
        """Makes this the batch that `poll` waits for. `rates` are as of the version's step."""
        self._rates = rates
        is_oldest = next(iter(self._batches), None) == (step, batch)
        is_ahead = is_oldest and self._awaited is None
        if not (is_ahead and self._started == (version.key, evaluation)):
            self._start(version, report, evaluation)
            self.add(step, batch)
        self._awaited = step, batch

    def add(self, step: int, batch: int) -> None:
        """Gives the engine another batch, of the same version and data as the one begun."""
        prompted = self._prompting.prompt(step, batch, self._rates)
        for request in prompted.rollouts:
            self._engine.add(request)
        self._batches[step, batch] = prompted

    def poll(self, report: Report) -> pa.Table | None:
        """Samples for a while, and returns the batch that was begun if it is finished."""
        assert self._awaited
        prompted = self._batches[self._awaited]
        if not self._is_finished(prompted):
            self._responses |= self._engine.take()
        if not self._is_finished(prompted):
            return None
        del self._batches[self._awaited]
        self._awaited = None
        responses = {request: self._responses.pop(request) for request in prompted.rollouts}
        report.oom_splits = self._engine.budget.take_splits()
        return self._prompting.batch_from(prompted, responses, self._version, report)

    def _is_finished(self, prompted: Prompted[Asked]) -> bool:
        return prompted.rollouts.keys() <= self._responses.keys()

    def _start(self, version: Version, report: Report, evaluation: bool) -> None:
        """Starts the engine afresh. Any batches that it has been given are called off."""
        self._started = None
        self._batches = {}
        self._responses = {}
        self._prompting = self._prompting_for(evaluation=evaluation)
        self._version = version.number
        with loading(report):
            self._engine.start(version, self._prompting.sampling)
        self._started = version.key, evaluation
