"""Finds the job that a new one starts from: for a branch, or for a model given as `job:ID`."""

from rollq.api.lookup import Lookup
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.model import JobStep
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.chain import Chain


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
    status = found.status()
    # One that nothing is left to run has failed, although its state does not say so.
    state = found.state.model_copy(update={"state": status.state, "error": status.error})
    return Chain(wanted, found.job_store, state, found.ledger)
