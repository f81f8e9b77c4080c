"""What a worker remembers of its own failures: which work it leaves alone, and for how long."""

import logging
import threading
import time
from collections import Counter
from typing import NamedTuple

from rollq.schemas.job import Stage
from rollq.workers.plan.adverts import Verdict

logger = logging.getLogger(__name__)


class Waits(NamedTuple):
    """A wait that doubles with each failure in a row, in ticks."""

    first: float
    longest: float

    def after(self, failures: int) -> float:
        return min(self.first * 2.0 ** min(failures - 1, 30), self.longest)


# For a service, or before a retry that no other worker could do better.
BEFORE_RETRY = Waits(first=1, longest=8)
# While other workers try. Their verdict ends it early.
FOR_OTHERS = Waits(first=10, longest=60)
# While many others try, whose turns its own retries would take.
FOR_MANY = Waits(first=60, longest=60)
# In a whole stage, of every job, once another worker has done what this one could not.
ASIDE = Waits(first=10, longest=600)
# A worker that gets no unit to prove itself on counts as sick for this long after its wait.
FORGOTTEN_TICKS = 600
# After this many waits for a service in a row, about 30 ticks, a worker counts as cut off from it.
CUT_OFF_WAITS = 6


class Standing:
    """A worker's waits after its failures, and the stages in which it has proved to be sick."""

    def __init__(self, tick_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self._lock = threading.Lock()
        # By job and stage, or with no job for the whole stage.
        self._waits_until: dict[tuple[str | None, Stage], float] = {}
        self._failures: Counter[tuple[str | None, Stage, Waits]] = Counter()
        # The error for which it last stood aside in each stage, and when that is forgotten.
        self._illnesses: dict[Stage, tuple[str, float]] = {}
        self._proven: set[tuple[str, Stage]] = set()
        # By job and stage: a trouble that other workers have met as well.
        self._shared: dict[tuple[str, Stage], str] = {}

    @property
    def sick(self) -> dict[Stage, str]:
        """The stages in which the worker has stood aside lately and not succeeded since, and why.

        A sick worker is tried again whenever its wait is over.
        """
        now = time.monotonic()
        with self._lock:
            return {stage: cause for stage, (cause, end) in self._illnesses.items() if now < end}

    @property
    def aside(self) -> list[Stage]:
        """The stages in which the worker is sick, and not due to be tried again."""
        return [stage for stage in self.sick if self._is_waiting(None, stage)]

    def may_run(self, job_id: str, stage: Stage) -> bool:
        return not self._is_waiting(job_id, stage)

    def is_proven(self, job_id: str, stage: Stage) -> bool:
        """Returns whether the worker has done a unit of this stage of the job."""
        return (job_id, stage) in self._proven

    def is_cut_off(self, job_id: str, stage: Stage) -> bool:
        return self._failures[job_id, stage, BEFORE_RETRY] >= CUT_OFF_WAITS

    def is_shared(self, job_id: str, stage: Stage, cause: str) -> bool:
        """Returns whether others have met this trouble too, since this worker's last success."""
        return self._shared.get((job_id, stage)) == cause

    def note_shared(self, job_id: str, stage: Stage, cause: str) -> None:
        self._shared[job_id, stage] = cause

    def wait(self, job_id: str | None, stage: Stage, waits: Waits) -> float:
        """Leaves this stage of the job alone for a while, and returns the seconds."""
        with self._lock:
            self._failures[job_id, stage, waits] += 1
            seconds = waits.after(self._failures[job_id, stage, waits]) * self._tick_seconds
            self._waits_until[job_id, stage] = time.monotonic() + seconds
        return seconds

    def heed(self, verdict: Verdict) -> None:
        job_id, stage = verdict.job_id, verdict.stage
        if verdict.is_sick:
            self.stand_aside(stage, verdict.cause)
            self.wait(job_id, stage, FOR_OTHERS)
        else:
            self.note_shared(job_id, stage, verdict.cause)
            self._waits_until.pop((job_id, stage), None)

    def stand_aside(self, stage: Stage, cause: str) -> None:
        """Leaves this stage of every job alone, for longer each time until it succeeds."""
        if self._is_waiting(None, stage):
            return
        seconds = self.wait(None, stage, ASIDE)
        forgotten_at = time.monotonic() + seconds + FORGOTTEN_TICKS * self._tick_seconds
        with self._lock:
            self._illnesses[stage] = cause, forgotten_at
        logger.error(
            "This worker fails in %s where others succeed, so it stands aside for %.0f s: %s",
            *(stage, seconds, cause),
        )

    def note_success(self, job_id: str, stage: Stage) -> None:
        with self._lock:
            self._proven.add((job_id, stage))
            self._shared.pop((job_id, stage), None)
            self._illnesses.pop(stage, None)
            self._waits_until.pop((None, stage), None)
            self._failures.pop((None, stage, ASIDE), None)
            for waits in (BEFORE_RETRY, FOR_OTHERS, FOR_MANY):
                self._failures.pop((job_id, stage, waits), None)

    def _is_waiting(self, job_id: str | None, stage: Stage) -> bool:
        return time.monotonic() < self._waits_until.get((job_id, stage), 0.0)
