"""Checks jobs and puts them into the queue."""

from collections.abc import Sequence

from rollq.api.job_source import Load
from rollq.api.leftovers import delete_killed_submits
from rollq.api.lookup import Lookup
from rollq.api.parents import find_branch, find_chain
from rollq.pipeline.engines.choice import check_vllm
from rollq.pipeline.preflight.check_model import Review
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import starting_from, with_its_starts, with_overrides
from rollq.workers.lifecycle.owners import this_process
from rollq.workers.lifecycle.submit import store_job


def submit_job(
    lookup: Lookup,
    load: Load | None,
    overrides: Sequence[str],
    *,
    priority: int,
    branch_from: str | None,
    trials: bool,
) -> str:
    """Enqueues a job after any that it starts from, and returns its id."""
    branch = None
    if branch_from:
        branch = find_branch(lookup, branch_from, new_files=load is not None)
    if load is not None:
        submitted = load(overrides)
    elif branch:
        submitted = with_overrides(branch.parent_job.model_dump(), overrides)
    else:
        raise InputError("name a job file, or with --from a job to branch from.")
    ledger = lookup.ledger
    # A branch goes on from its parent's model, which needs no start.
    *starts, last = jobs = [submitted] if branch else with_its_starts(submitted)
    has_vllm = any("vllm" in worker.offers for worker in ledger.live_workers())
    for each in jobs:
        check_vllm(each, on_a_worker=has_vllm)
    delete_killed_submits(lookup)

    def enqueue(job: Job, overrides: Sequence[str]) -> str:
        return store_job(
            job,
            lookup.store,
            priority=priority,
            branch=branch,
            enqueue=ledger.create,
            overrides=overrides,
            submitter=this_process(),
            review=Review(tries_rewards=trials),
            chain=None if branch else find_chain(lookup, job),
        ).id

    start_id = None
    try:
        for start in starts:
            start_id = enqueue(starting_from(start, start_id), ())
        return enqueue(starting_from(last, start_id), overrides)
    except InputError as error:
        if start_id is None:
            raise
        hint = f"Its start is submitted already: to use that, pass model=job:{start_id}."
        raise InputError(f"{error} {hint}") from None
