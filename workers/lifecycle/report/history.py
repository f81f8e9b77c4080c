"""Sums up a job's records in bounded room, reading each of them once."""

from collections import Counter
from dataclasses import dataclass, field

from rollq.pipeline.metrics.histogram import Histogram, merged
from rollq.pipeline.metrics.statistics import histograms_of
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.metrics import HISTOGRAMS
from rollq.workers.plan.records import Record
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

# The most points on a curve. Beyond that, each is the mean of several steps.
MAX_PERIODS = 250
RECORDS_AT_ONCE = 64


@dataclass
class Period:
    """The sums over the records of one or more steps in a row."""

    first: int
    last: int
    # For each metric, the sum of its values and how many there are.
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    histograms: dict[str, Histogram] = field(default_factory=dict)

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2

    def mean(self, metric: str) -> float | None:
        return self.sums[metric] / self.counts[metric] if metric in self.sums else None


def joined(periods: list[Period]) -> Period:
    """Makes one period of several, which are in order."""
    whole = Period(periods[0].first, periods[-1].last)
    for period in periods:
        whole.counts.update(period.counts)
        for metric, value in period.sums.items():
            whole.sums[metric] = whole.sums.get(metric, 0.0) + value
    for name in HISTOGRAMS:
        parts = [period.histograms[name] for period in periods if name in period.histograms]
        if parts:
            whole.histograms[name] = merged(parts)
    return whole


def joined_by(periods: list[Period], size: int) -> list[Period]:
    """Joins every `size` periods into one."""
    return [joined(periods[start : start + size]) for start in range(0, len(periods), size)]


class Series:
    """The records of a job's steps, or of its evaluations, as at most MAX_PERIODS periods."""

    def __init__(self) -> None:
        self.periods: list[Period] = []
        self.records_a_period = 1
        self.first: Record | None = None
        self.latest: Record | None = None
        self._count = 0

    def add(self, record: Record, histograms: dict[str, Histogram]) -> None:
        sums = {name: value for name, value in record.metrics.items() if value is not None}
        period = Period(record.step, record.step, sums, Counter(sums.keys()), histograms)
        if self._count == MAX_PERIODS * self.records_a_period:
            self.periods = joined_by(self.periods, 2)
            self.records_a_period *= 2
        if self._count % self.records_a_period:
            period = joined([self.periods.pop(), period])
        self.periods.append(period)
        self.first = self.first or record
        self.latest = record
        self._count += 1


class History:
    """What a job's report shows of all its steps and evaluations. It can be kept for the next."""

    def __init__(self) -> None:
        self.steps = Series()
        self.evaluations = Series()

    def catch_up(self, job_store: JobStore, state: JobState, last: int) -> None:
        """Adds the steps and the evaluations that are new, up to a step."""
        if self._has_lost_steps(job_store, state, last):
            self.steps = Series()
            self.evaluations = Series()

        def read(step: int) -> tuple[Record, dict[str, Histogram]]:
            record = job_store.read_record(state, step)
            return record, _histograms(job_store, record)

        done = self.steps.latest.step if self.steps.latest else state.first_step
        new_steps = range(done + 1, last + 1)
        for start in range(0, len(new_steps), RECORDS_AT_ONCE):
            for record, histograms in in_parallel(read, new_steps[start : start + RECORDS_AT_ONCE]):
                self.steps.add(record, histograms)
        evaluated = self.evaluations.latest.step if self.evaluations.latest else -1
        for evaluation in job_store.read_evaluations(state, after=evaluated, up_to=last):
            self.evaluations.add(evaluation, _histograms(job_store, evaluation))

    def _has_lost_steps(self, job_store: JobStore, state: JobState, last: int) -> bool:
        """Tells whether the job no longer has a step that is here, as its ledger went back."""
        latest = self.steps.latest
        if latest is None:
            return False
        return latest.step > last or job_store.read_record(state, latest.step).fence != latest.fence


def _histograms(job_store: JobStore, record: Record) -> dict[str, Histogram]:
    """Returns a record's histograms. For one of an earlier release it counts the rollouts."""
    if record.histograms:
        return record.histograms
    with job_store.open_rollouts(record, in_part=True) as file:
        return histograms_of(file.read(HISTOGRAMS))
