"""Checks jobs and puts them into the queue."""

import functools
from collections.abc import Sequence

from rollq.api.combinations import Swept, combinations_of, with_combination
from rollq.api.job_source import Load
from rollq.api.leftovers import delete_killed_submits
from rollq.api.lookup import Lookup
from rollq.api.parents import find_branch, find_chain
from rollq.pipeline.engines.choice import check_vllm
from rollq.pipeline.preflight.check_model import Review
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import starting_from, with_its_starts, with_overrides
from rollq.schemas.redaction import redact
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.owners import this_process
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.lifecycle.sweep import Member, Sweep, naming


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
    branch, load = _find_origin(lookup, load, branch_from)
    *starts, last = jobs = _in_order(load(overrides), branch)
    has_vllm = _has_vllm(lookup)
    for each in jobs:
        check_vllm(each, on_a_worker=has_vllm)
    delete_killed_submits(lookup)

    def enqueue(job: Job, overrides: Sequence[str]) -> str:
        return store_job(
            job,
            lookup.store,
            priority=priority,
            branch=branch,
            enqueue=lookup.ledger.create,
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


def submit_sweep(
    lookup: Lookup,
    load: Load | None,
    sweep: Swept,
    overrides: Sequence[str],
    *,
    priority: int,
    branch_from: str | None,
    trials: bool,
) -> list[str]:
    """Enqueues a job for each combination of the swept values, or none, and returns their ids."""
    combinations = combinations_of(sweep, overrides)
    branch, load = _find_origin(lookup, load, branch_from)
    members = []
    for combination in combinations:
        own = with_combination(overrides, combination)
        with naming(combination):
            members.append(Member(combination, own, _in_order(load(own), branch)))
    _refuse_twins(members)
    has_vllm = _has_vllm(lookup)
    for member in members:
        with naming(member.combination):
            for job in member.jobs:
                check_vllm(job, on_a_worker=has_vllm)
    delete_killed_submits(lookup)
    return Sweep(
        members[0].jobs[-1].name,
        lookup.store,
        lookup.ledger,
        priority=priority,
        review=Review(tries_rewards=trials),
        submitter=this_process(),
        branch=branch,
        find_chain=functools.partial(find_chain, lookup),
    ).submit(members)


def _find_origin(
    lookup: Lookup, load: Load | None, branch_from: str | None
) -> tuple[Branch | None, Load]:
    """Finds any checkpoint to branch from, and what loads the job: by default, as its parent."""
    if not branch_from:
        if load is None:
            raise InputError("name a job file, or with --from a job to branch from.")
        return None, load
    branch = find_branch(lookup, branch_from, new_files=load is not None)

    def load_parent(overrides: Sequence[str]) -> Job:
        return with_overrides(branch.parent_job.model_dump(), overrides)

    return branch, load or load_parent


def _in_order(job: Job, branch: Branch | None) -> list[Job]:
    """Lists the jobs to submit. A branch goes on from its parent's model, which needs no start."""
    return [job] if branch else with_its_starts(job)


def _has_vllm(lookup: Lookup) -> bool:
    return any("vllm" in worker.offers for worker in lookup.ledger.live_workers())


def _refuse_twins(members: Sequence[Member]) -> None:
    """Refuses two combinations that give one job, as when an override undoes a swept value."""
    seen: dict[str, str] = {}
    for member in members:
        fields = repr(member.jobs[-1].as_fields())
        name = " ".join(map(redact, member.combination))
        if fields in seen:
            raise InputError(
                f"{seen[fields]} and {name} give the same job. Remove one of them, or the "
                "override that undoes them."
            )
        seen[fields] = name
