"""Turns what a caller gives as a job, and as its overrides, into a job."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollq.examples import job_file
from rollq.schemas.errors import InputError
from rollq.schemas.given import giving
from rollq.schemas.job import Job
from rollq.schemas.job_file import job_from, load_job
from rollq.schemas.job_objects import as_text, as_written, overrides_of

# A job file, `example:NAME`, or a dict with the keys of a job file.
JobSource = str | Path | Mapping[str, Any]
# Each as KEY=VALUE, or a dict of values by their keys.
Overrides = Sequence[str] | Mapping[str, Any]
# Returns the job with these KEY=VALUE overrides applied.
Load = Callable[[Sequence[str]], Job]


@contextlib.contextmanager
def reading(job: JobSource) -> Iterator[Load]:
    """Yields what loads the job, whose inputs can be gathered until the block ends."""
    with giving():
        if isinstance(job, Mapping):
            fields = as_written(job)
            yield lambda overrides: job_from(copy.deepcopy(fields), Path(), overrides)
        elif isinstance(job, str | os.PathLike):
            yield functools.partial(load_job, job_file(job))
        else:
            raise InputError(
                f"a job cannot be a {type(job).__name__}. Give a dict, a job file or example:NAME."
            )


def reading_if_any(job: JobSource | None) -> contextlib.AbstractContextManager[Load | None]:
    """Reads a job as `reading` does. A branch may come without one."""
    return contextlib.nullcontext() if job is None else reading(job)


def as_overrides(overrides: Overrides | None) -> list[str]:
    """Returns overrides as KEY=VALUE. Only while a job is being read may they hold objects."""
    if overrides is None:
        return []
    if isinstance(overrides, Mapping):
        return list(overrides_of(overrides))
    is_a_list = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not (is_a_list and all(isinstance(override, str) for override in overrides)):
        raise InputError("overrides: write {'train.steps': 10}, or ['train.steps=10'].")
    return list(overrides)


def as_swept(values: Mapping[str, Iterable[Any]]) -> dict[str, list[str]]:
    """Returns the values of each swept key as they would be typed."""
    if not isinstance(values, Mapping):
        raise InputError("values: write {'train.learning_rate': [1e-5, 2e-5]}.")
    swept = {}
    for key, some in values.items():
        if isinstance(some, str | Mapping) or not isinstance(some, Iterable):
            raise InputError(f"{key}: a sweep needs a list of its values, not {some!r}.")
        swept[str(key)] = [as_text(as_written(value, str(key))) for value in some]
    return swept
