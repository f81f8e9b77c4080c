"""Lists the jobs of the ledger and the store, and picks those that a user asks for."""

import fnmatch
import logging
from collections.abc import Sequence
from typing import get_args

from rollq.api.leftovers import is_killed_submit
from rollq.api.lookup import Lookup, complete
from rollq.api.status import JobStatus, status_of
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError, RollqError, suggest
from rollq.workers.ledger.redis_keys import ALL
from rollq.workers.plan.state import State
from rollq.workers.settings import this_user

logger = logging.getLogger(__name__)

# How many jobs of one name are compared if there is no sweep.
LATEST_JOBS = 10


def list_jobs(lookup: Lookup) -> list[JobStatus]:
    """Lists every job in the ledger or the store, oldest first."""

    def status_if_readable(job_id: str) -> JobStatus | None:
        try:
            return lookup.find(job_id).status()
        except RollqError as error:
            if "state.json" in lookup.store.names_in(f"jobs/{job_id}"):
                logger.warning("%s", error)
            elif is_killed_submit(lookup, job_id):
                logger.warning("The submit of %s was killed. `rollq prune` frees its room.", job_id)
            return None

    states = lookup.ledger.jobs(ALL) if lookup.settings.redis_url else []
    workers = lookup.ledger.live_workers() if states else []
    statuses = [status_of(state, workers) for state in states]
    only_in_store = set(lookup.store.names_in("jobs")) - {state.id for state in states}
    statuses += filter(None, in_parallel(status_if_readable, only_in_store))
    return sorted(statuses, key=lambda status: status.submitted_at)


def filter_jobs(
    jobs: list[JobStatus],
    *,
    states: Sequence[str],
    owner: str | None,
    name: str | None,
    sweep: str | None,
    last: int | None,
) -> list[JobStatus]:
    """Returns the `last` of the jobs that pass every filter that is given."""
    for state in states:
        if state not in get_args(State):
            raise InputError(f"state: no job can be '{state}'. {suggest(state, get_args(State))}")
    if last is not None and last < 1:
        raise InputError(f"last: {last} would list nothing. Give 1 or more.")
    if sweep is not None:
        sweep_id = complete(sweep, _sweep_ids(jobs))
        if sweep_id is None:
            raise InputError(f"there is no sweep '{sweep}'. {_suggest_sweep(sweep, jobs)}")
        jobs = [job for job in jobs if job.sweep == sweep_id]
    if states:
        jobs = [job for job in jobs if job.state in states]
    if owner is not None:
        jobs = [job for job in jobs if job.owner == owner]
    if name is not None:
        # A name may have brackets, which as a pattern would not match themselves.
        jobs = [job for job in jobs if job.name == name or fnmatch.fnmatchcase(job.name, name)]
    return jobs[-last:] if last else jobs


def named_jobs(lookup: Lookup, names: Sequence[str]) -> list[str]:
    """Returns the ids of the jobs meant by these ids of jobs or sweeps, or by their prefixes."""
    stored = set(lookup.store.names_in("jobs"))
    # Only a list of all jobs tells which sweeps there are, and that takes longer.
    jobs = [] if stored.issuperset(names) else list_jobs(lookup)
    sweep_ids = _sweep_ids(jobs)
    job_ids = []
    for name in names:
        full_id = complete(name, stored | sweep_ids) or lookup.resolve(name)
        if full_id in sweep_ids and full_id not in stored:
            job_ids += [job.id for job in jobs if job.sweep == full_id]
        else:
            job_ids.append(full_id)
    return list(dict.fromkeys(job_ids))


def latest_jobs(lookup: Lookup) -> list[str]:
    """Returns the ids of the latest sweep's jobs, or else of the latest jobs of one name.

    On a shared pool, the user's own come before those of others.
    """
    jobs = list_jobs(lookup)
    user = this_user()
    jobs = [job for job in jobs if job.owner == user] or jobs
    sweep_ids = [job.sweep for job in jobs if job.sweep]
    if sweep_ids:
        return [job.id for job in jobs if job.sweep == sweep_ids[-1]]
    return [job.id for job in jobs if job.name == jobs[-1].name][-LATEST_JOBS:]


def _sweep_ids(jobs: Sequence[JobStatus]) -> set[str]:
    return {job.sweep for job in jobs if job.sweep}


def _suggest_sweep(word: str, jobs: Sequence[JobStatus]) -> str:
    known = _sweep_ids(jobs)
    return suggest(word, known) if known else "`rollq submit JOB --sweep KEY=A,B` starts one."
