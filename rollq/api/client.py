"""The client of the queue: it submits jobs to workers, controls them, and reads their results."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from rollq.api.arguments import checked
from rollq.api.draining import drain_workers
from rollq.api.following.steps import OnStep, check_on_step, step_rows
from rollq.api.following.waiting import POLL_SECONDS, wait_for
from rollq.api.job_source import JobSource, Overrides, as_overrides, as_swept, reading_if_any
from rollq.api.lookup import Found, Lookup, one_at_a_time
from rollq.api.removing import remove_job
from rollq.api.results.comparing import compare_jobs
from rollq.api.results.exporting import export
from rollq.api.results.linking import link_to
from rollq.api.results.listing import filter_jobs, list_jobs, named_jobs
from rollq.api.resuming import requeue, steps_to_resume
from rollq.api.status import JobStatus, LogLine, WorkerStatus, worker_status
from rollq.api.submitting import submit_job, submit_sweep
from rollq.api.summaries import summarise, summarise_evaluation
from rollq.pipeline.system.user_code import refuse_while_importing
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.metrics import Metrics
from rollq.workers.faults import Outage
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.lifecycle.submit import check_priority
from rollq.workers.plan import control
from rollq.workers.settings import Settings, this_user


class Client:
    """A connection to a queue of jobs.

    `redis_url` defaults to ROLLQ_REDIS_URL or else the Redis of `rollq up`, and `store` to
    ROLLQ_STORE. Wherever a method takes a job's id, a prefix that only that job has will do.
    """

    def __init__(self, redis_url: str | None = None, store: str | None = None) -> None:
        self._lookup = Lookup(Settings.from_environment(redis_url, store))

    @checked
    def submit(
        self,
        job: JobSource | None = None,
        overrides: Overrides = (),
        *,
        priority: int = 0,
        branch_from: str | None = None,
        trials: bool = True,
    ) -> str:
        """Checks and enqueues a job file, a dict or `example:NAME`, and returns the job's id.

        `branch_from` is a step to go on from, ID@STEP or ID@best. `job` then defaults to its job.
        With `trials`, each reward is first tried on made-up responses, as by `rollq check`. A
        job that its `model` names as `job:FILE` is submitted first.
        """
        refuse_while_importing("Client.submit")
        with reading_if_any(job) as load:
            return submit_job(
                self._lookup,
                load,
                as_overrides(overrides),
                priority=priority,
                branch_from=branch_from,
                trials=trials,
            )

    @checked
    def sweep(
        self,
        job: JobSource | None,
        values: Mapping[str, Iterable[Any]],
        overrides: Overrides = (),
        *,
        priority: int = 0,
        branch_from: str | None = None,
        trials: bool = True,
    ) -> list[str]:
        """Enqueues a job for each combination of the keys' `values`, and returns their ids.

        What the jobs have in common is checked and stored once. The rest is as for `submit`.
        """
        refuse_while_importing("Client.sweep")
        with reading_if_any(job) as load:
            return submit_sweep(
                self._lookup,
                load,
                as_swept(values),
                as_overrides(overrides),
                priority=priority,
                branch_from=branch_from,
                trials=trials,
            )

    @checked
    def status(self, job_id: str) -> JobStatus:
        """Returns where the job stands."""
        return self._lookup.find(job_id).status()

    @checked
    def jobs(
        self,
        *,
        state: str | Sequence[str] | None = None,
        owner: str | None = None,
        mine: bool = False,
        name: str | None = None,
        sweep: str | None = None,
        last: int | None = None,
    ) -> list[JobStatus]:
        """Lists the jobs in the ledger or the store that pass every filter given, oldest first.

        `state` is one or several, `name` may have wildcards, and `last` keeps only so many.
        """
        if mine and owner is not None:
            raise InputError("--mine and --owner each name a user. Choose one.")
        return filter_jobs(
            list_jobs(self._lookup),
            states=[state] if isinstance(state, str) else state or [],
            owner=this_user() if mine else owner,
            name=name,
            sweep=sweep,
            last=last,
        )

    @checked
    def compare(self, *ids: str) -> list[dict[str, Any]]:
        """Returns a row for each job, best first, with its result and the settings that differ.

        The ids are of jobs or sweeps, by default the latest sweep. pandas takes the rows as is.
        """
        return compare_jobs(self._lookup, ids).as_rows()

    @checked
    def link(self, *job_ids: str) -> str | None:
        """Returns the link to a job's charts, or to those of several jobs or a sweep side by side.

        It is good before the jobs start too. It is None if no MLflow UI is known to have them.
        """
        return link_to(self._lookup, named_jobs(self._lookup, job_ids))

    def workers(self) -> list[WorkerStatus]:
        """Lists the live workers of the queue."""
        return [worker_status(advert) for advert in self._lookup.ledger.live_workers()]

    @checked
    def drain(self, name: str, *, wait: bool = False) -> list[str]:
        """Has a worker, or all of a machine, exit after its unit, and returns their ids."""
        return drain_workers(self._lookup.ledger.roster, name, wait=wait)

    @checked
    def logs(self, job_id: str, steps: int = 100) -> list[LogLine]:
        """Lists what happened to the job on any worker, with a line for each of its last steps."""
        with self._lookup.job(job_id, needs_redis=False) as found:
            return _log_of(found, steps)

    @checked
    def metrics(self, job_id: str) -> list[Metrics]:
        """Returns a row for each step so far: `step`, its metrics and those of its evaluation."""
        with self._lookup.job(job_id, needs_redis=False) as found:
            return step_rows(found.job_store, found.state)

    @checked
    def wait(
        self, job_id: str, timeout: float | None = None, *, on_step: OnStep | None = None
    ) -> JobStatus:
        """Returns the job's status once it has ended or is paused, or raises TimeoutError.

        `on_step` gets each row of `metrics`, from the first on. A notebook shows the progress.
        """
        check_on_step(on_step)
        return wait_for(self._lookup, self._lookup.resolve(job_id), timeout, on_step)

    @checked
    def pause(self, job_id: str, wait: bool = True) -> JobStatus:
        """Pauses the job, and with `wait` returns only once it has its checkpoint.

        Its worker first finishes any update that it is on.
        """
        job_id = self._lookup.resolve(job_id)
        with self._lookup.job(job_id) as found:
            _check_can_stop(found, "paused")
            if found.ledger is None:
                raise InputError(
                    f"{job_id} is in no Redis. Set ROLLQ_REDIS_URL, or run `rollq up`."
                )
            found.ledger.change(job_id, control.pause)
            try:
                if wait:
                    _wait_for_hand_back(found.ledger, job_id)
            except Outage:
                # A private Redis goes away once its job is paused.
                if not found.state.owner:
                    raise
            return self._archive_and_get_status(found)

    @checked
    def resume(self, job_id: str, steps: int | None = None, *, force: bool = False) -> JobStatus:
        """Queues a job again where it stopped, to run to `steps` in all if that is given."""
        job_id = self._lookup.resolve(job_id)
        with one_at_a_time(job_id), self._lookup.job(job_id) as found:
            ledger = self._lookup.ledger
            requeue(found, ledger, steps_to_resume(found, steps, force=force))
            return self._archive_and_get_status(Found(found.state, found.job_store, ledger))

    @checked
    def set_priority(self, job_id: str, priority: int) -> JobStatus:
        """Gives a job of the queue another priority, from -100 to 100."""
        check_priority(priority)
        job_id = self._lookup.resolve(job_id)
        with self._lookup.job(job_id) as found:
            if found.is_in_a_run:
                raise InputError(f"{job_id} has its `rollq run` to itself, and waits for no job.")
            ledger = self._lookup.ledger
            if found.ledger is None:
                raise InputError(f"{job_id} is not in the queue. `rollq resume` puts it there.")
            ledger.change(job_id, control.set_priority, priority)
            return self._archive_and_get_status(found)

    @checked
    def cancel(self, job_id: str) -> JobStatus:
        """Stops the job at once. It can still be resumed or exported."""
        job_id = self._lookup.resolve(job_id)
        with self._lookup.job(job_id) as found:
            _check_can_stop(found, "cancelled")
            if found.ledger:
                found.ledger.change(job_id, control.end, "cancelled")
            elif found.state.owner or found.is_lost:
                control.end(found.state, time.time(), "cancelled")
                found.job_store.write_state(found.state)
            else:
                # The job is in a queue that the settings do not name, so this raises.
                self._lookup.settings.require_redis_url()
            return self._archive_and_get_status(found)

    @checked
    def remove(self, job_id: str, *, force: bool = False) -> str:
        """Deletes the job from the ledger and the store, but not from MLflow, and returns its id.

        It first waits until MLflow has all of the job, unless `force` is given. A prefix may lack
        only the id's last four characters.
        """
        job_id = self._lookup.resolve(job_id, to_delete=True)
        remove_job(self._lookup, job_id, force=force)
        return job_id

    @checked
    def size(self, job_id: str) -> int:
        """Returns how many bytes the job takes in the store."""
        return self._lookup.job_store(job_id).size()

    @checked
    def export(
        self,
        job_id: str,
        folder: str | Path | None = None,
        *,
        step: int | Literal["best"] | None = None,
        adapter_only: bool = False,
        push_to_hub: str | None = None,
        public: bool = False,
    ) -> int:
        """Writes the model, rollouts, metrics, job file and report as of a step, and returns that.

        The step is the last by default, and "best" is the one with the best evaluation. The model
        alone also goes to any repository in `push_to_hub`, which is private unless `public`.
        """
        return export(
            self._lookup,
            job_id,
            None if folder is None else Path(folder),
            step=step,
            adapter_only=adapter_only,
            push_to_hub=push_to_hub,
            public=public,
        ).step

    @checked
    def rollouts(
        self, job_id: str, step: int | None = None, *, evaluation: bool = False
    ) -> pa.Table:
        """Reads the rollouts of a finished step or of its evaluation, by default the latest."""
        with self._lookup.job(job_id, needs_redis=False) as found:
            record = found.evaluation_record(step) if evaluation else found.step_record(step)
            return found.job_store.read_rollouts(record)

    def _archive_and_get_status(self, found: Found) -> JobStatus:
        """Copies a change to the store, as no worker may be there to, and returns the status."""
        if found.ledger:
            with contextlib.suppress(RollqError, OSError):
                archive(found.ledger, found.job_store, found.state.id)
        return self.status(found.state.id)


def _check_can_stop(found: Found, outcome: str) -> None:
    """Raises if a job cannot be paused or cancelled from here."""
    state = found.state
    if state.has_ended and state.state != outcome:
        raise InputError(f"{state.id} cannot be {outcome}: its state is {state.state}.")
    if found.is_in_a_run and not found.ledger:
        raise InputError(f"{state.id} can only be stopped by Ctrl-C in its `rollq run`.")


def _log_of(found: Found, steps: int) -> list[LogLine]:
    """Lists a job's events, its last steps and their evaluations, oldest first."""
    state = found.state
    lines = [LogLine(event.time, event.text) for event in state.events]
    first_step = max(state.first_step, state.step - steps) + 1
    for step in range(first_step, state.step + 1):
        record = found.job_store.read_record(state, step)
        lines.append(LogLine(record.ended_at, f"step {step}  {summarise(record.metrics)}"))
    # The evaluation of the version that the first of these steps started from is shown too.
    starting_version = first_step - 1
    for evaluation in found.job_store.read_evaluations(state, after=starting_version - 1):
        text = summarise_evaluation({"step": evaluation.step, **evaluation.metrics})
        lines.append(LogLine(evaluation.ended_at, f"eval {text}"))
    return sorted(lines, key=lambda line: line.time)


def _wait_for_hand_back(ledger: Ledger, job_id: str) -> None:
    """Returns once the holder of a paused job has written its checkpoint and let go."""
    while True:
        state = ledger.read(job_id)
        if not (state.holder and state.yielding):
            return
        ledger.change(job_id, control.move_on)  # In case no worker is left to.
        time.sleep(POLL_SECONDS)
