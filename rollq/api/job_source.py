"""Turns what a caller gives as a job, and as its overrides, into a job."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rollq.examples import job_file
from rollq.schemas.job import Job
from rollq.schemas.job_file import load_job

JobSource = str | Path
Overrides = Sequence[str]
# Returns the job with these KEY=VALUE overrides applied.
Load = Callable[[Sequence[str]], Job]


@contextlib.contextmanager
def reading(job: JobSource | None) -> Iterator[Load | None]:
    """Yields what loads the job, whose inputs can be gathered until the block ends."""
    yield None if job is None else functools.partial(load_job, job_file(job))


def as_overrides(overrides: Overrides) -> list[str]:
    """Returns overrides as KEY=VALUE."""
    return list(overrides)
