"""Finds the job that a new one starts from: for a branch, or for a model given as `job:ID`."""

import functools
import time

from rollq.api.lookup import Found, Lookup, one_at_a_time
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.model import JobStep
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.chain import Chain
from rollq.workers.plan.chaining import Outlook, pin


def find_branch(lookup: Lookup, origin: str, *, new_files: bool) -> Branch:
    """Finds the checkpoint that ID@STEP or ID@best names."""
    wanted = JobStep.parse(origin)
    if wanted is None or wanted.step is None:
        raise InputError(
            f"--from: write ID@STEP or ID@best, such as job-1a2b3c4d@50, not '{origin}'."
        )
    found = lookup.find(wanted.job_id)
    return Branch(found.job_store, found.state, wanted.step, new_files=new_files)


def find_chain(lookup: Lookup, job: Job) -> Chain | None:
    """Finds the job that a job's `model` names, if it names one."""
    wanted = job.model.source_job
    if wanted is None:
        return None
    try:
        found = lookup.find(wanted.job_id)
    except InputError as error:
        raise InputError(
            f"model: {error} If it was removed, name the folder that it was exported to."
        ) from None
    wanted = wanted._replace(job_id=found.state.id)  # It may have been a prefix.
    status = found.status()
    # One that nothing is left to run has failed, although its state does not say so.
    state = found.state.model_copy(update={"state": status.state, "error": status.error})
    keep_step = functools.partial(pin_step, lookup, wanted.job_id) if _can_change(found) else None
    return Chain(wanted, found.job_store, state, keep_step)


def _can_change(found: Found) -> bool:
    """Tells whether a job's true state is within reach: in a ledger, or in the store alone."""
    is_only_stored = found.is_lost or (found.state.owner is not None and not found.is_in_a_run)
    return found.ledger is not None or is_only_stored


def pin_step(lookup: Lookup, job_id: str, step: int) -> Outlook:
    """Has a job keep a step. It is looked up again, as a submit takes a while."""
    with one_at_a_time(job_id), lookup.job(job_id) as found:
        if found.ledger:
            return found.ledger.change(job_id, pin, step)
        outlook = pin(found.state, time.time(), step)
        if _can_change(found):
            found.job_store.write_state(found.state)
        return outlook
