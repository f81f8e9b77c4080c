"""`rollq run` and `rollq resume`: one job on this machine, from its file to its export."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import PositiveInt

from rollq.api.arguments import checked
from rollq.api.following.steps import OnStep, check_on_step
from rollq.api.job_source import JobSource, Overrides, as_overrides, reading
from rollq.api.leftovers import delete_killed_submits
from rollq.api.lookup import Found, Lookup, one_at_a_time
from rollq.api.parents import find_chain
from rollq.api.resuming import steps_to_resume
from rollq.api.status import JobStatus, status_of
from rollq.local.console import say
from rollq.local.local_run import LocalRun
from rollq.local.progress import how_it_stopped
from rollq.local.run_ui import start_ui_for_run
from rollq.local.stack import Stack, find_redis_server
from rollq.pipeline.engines.choice import check_vllm
from rollq.pipeline.preflight.check_model import Review
from rollq.pipeline.preflight.gpu_findings import refuse_unusable_gpus
from rollq.pipeline.rewards.process import check_keys
from rollq.pipeline.system.gpus import visible_gpus
from rollq.pipeline.system.pickled_code.files import check_python
from rollq.pipeline.system.sandbox.availability import check_sandbox
from rollq.pipeline.system.user_code import refuse_while_importing
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import starting_from, with_its_starts
from rollq.workers.lifecycle.export import check_target, export_job
from rollq.workers.lifecycle.owners import this_process
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan import ownership
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.tracking.webhook import check_webhook


@dataclass(frozen=True)
class Options:
    """How a job is run on this machine. None of it changes the job's result."""

    inline: bool = False
    ui: bool = True
    threads: int | None = None
    trials: bool = True
    on_step: OnStep | None = None


@checked
def run(
    job: JobSource,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    inline: bool = False,
    ui: bool = True,
    threads: PositiveInt | None = None,
    trials: bool = True,
    on_step: OnStep | None = None,
) -> JobStatus:
    """Trains a job file, a dict or `example:NAME`, showing progress, and returns its final status.

    `on_step` gets a dict of each step's metrics. With `trials`, each reward is first tried on
    made-up responses, as by `rollq check`. A job that its `model` names as `job:FILE` is trained
    first, and its status is returned if it stops short.
    """
    refuse_while_importing("rollq.run")
    check_on_step(on_step)
    lookup = Lookup(Settings.from_environment())
    options = Options(inline=inline, ui=ui, threads=threads, trials=trials, on_step=on_step)
    with reading(job) as load:
        written = as_overrides(overrides)
        loaded = load(written)
        _check_out(out)
        status = run_here(lookup, loaded, written, options)
    return _finish(lookup, status, out)


@checked
def resume(
    job_id: str,
    steps: int | None = None,
    *,
    out: str | Path | None = None,
    inline: bool = False,
    ui: bool = True,
    threads: PositiveInt | None = None,
    force: bool = False,
    on_step: OnStep | None = None,
) -> JobStatus:
    """Trains a job that has stopped, as `run` does, and to `steps` in all if that is given."""
    refuse_while_importing("rollq.resume")
    check_on_step(on_step)
    lookup = Lookup(Settings.from_environment())
    job_id = lookup.resolve(job_id)
    with lookup.job(job_id) as found:
        _steps_to_resume_here(found, steps, force=force)
        job = found.job_store.read_job(found.state)
    _check_this_machine(job)
    _check_out(out)

    def take_over() -> JobState:
        # It is looked up again, as another command may have come first since.
        with one_at_a_time(job_id), lookup.job(job_id) as found:
            length = _steps_to_resume_here(found, steps, force=force)
            state = ownership.taken_over(found.state, time.time(), length, this_process())
            found.job_store.write_state(state)
            if found.ledger:
                found.ledger.delete(job_id)
            return state

    options = Options(inline=inline, ui=ui, threads=threads, on_step=on_step)
    return _finish(lookup, _train(lookup, take_over, options), out)


def run_here(lookup: Lookup, job: Job, overrides: Sequence[str], options: Options) -> JobStatus:
    """Runs a job after any that it starts from, and returns the status of the last that ran."""
    *starts, last = jobs = with_its_starts(job)
    for each in jobs:
        _check_this_machine(each)

    def train(submitted: Job, overrides: Sequence[str], options: Options) -> JobStatus:
        chain = find_chain(lookup, submitted)

        def submit() -> JobState:
            delete_killed_submits(lookup)
            review = Review(tries_rewards=options.trials, runs_on_this_cpu=not visible_gpus())
            return store_job(
                submitted,
                lookup.store,
                owner=this_process(),
                overrides=overrides,
                review=review,
                chain=chain,
            )

        return _train(lookup, submit, options)

    start_id = None
    for start in starts:
        status = train(starting_from(start, start_id), (), replace(options, on_step=None))
        if status.state != "succeeded":
            return status
        start_id = status.id
        say(f"The next job starts from this one. To do so again, pass model=job:{start_id}.")
    return train(starting_from(last, start_id), overrides, options)


def _check_out(out: str | Path | None) -> None:
    if out is not None:
        check_target(Path(out))


def _finish(lookup: Lookup, status: JobStatus, out: str | Path | None) -> JobStatus:
    """Exports a job that has succeeded, and says why any other has not."""
    if status.state != "succeeded":
        say(f"error: {how_it_stopped(status)}", "red")
    elif out is not None:
        found = lookup.find(status.id, needs_redis=False)
        export_job(found.job_store, found.state, Path(out))
    return status


def _check_this_machine(job: Job) -> None:
    """Refuses a job that needs what this machine lacks."""
    check_vllm(job)
    check_keys(job)
    check_sandbox(job)
    check_webhook(job)
    for code in job.code_by_stage.values():
        for code_name in code.values():
            check_python(code_name)


def _steps_to_resume_here(found: Found, steps: int | None, *, force: bool) -> int:
    """Returns the job's length once it is resumed, or raises if it cannot be on this machine.

    It refuses a job that a queue is running, or without `force` one that a queue may be running.
    """
    length = steps_to_resume(found, steps, force=force)
    state = found.state
    if found.ledger and (state.is_active or state.holder):
        raise InputError(f"{state.id} is in the queue. Pause it first, to train it here.")
    is_in_unknown_queue = not (state.owner or found.ledger or found.is_lost)
    if state.is_active and is_in_unknown_queue and not force:
        raise InputError(
            f"{state.id} is in a queue that may be running it. Set ROLLQ_REDIS_URL or start "
            "`rollq up`; if that queue is gone, resume it here with --force."
        )
    return length


def _train(lookup: Lookup, prepare: Callable[[], JobState], options: Options) -> JobStatus:
    """Trains the job that `prepare` puts in the store."""
    settings = lookup.settings
    refuse_unusable_gpus()
    redis_server = None if options.inline else find_redis_server()
    with Stack(settings) as stack:
        # The UI starts during the check, when a core is idle, and not during the first step.
        ui = start_ui_for_run(settings, stack) if options.ui and not settings.tracking_uri else None
        state = prepare()
        say(f"job {state.id}", "bold")
        if not options.inline and not redis_server:
            say("No redis-server or valkey-server is on PATH, so the job runs inline.", "yellow")
        local_run = LocalRun(settings, lookup.store, state, stack, ui, options.on_step)
        return status_of(local_run.train(redis_server, options.threads))
