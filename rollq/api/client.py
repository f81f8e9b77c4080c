"""The queue: submits jobs to a pool of workers, controls them, and reads their results."""

import contextlib
import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pyarrow as pa

from rollq.api.lookup import Found, Lookup
from rollq.api.resuming import resumed_from_store, steps_to_resume
from rollq.api.status import JobStatus, LogLine, WorkerStatus, status_of, worker_status
from rollq.api.summaries import summarise, summarise_evaluation
from rollq.examples import job_file
from rollq.pipeline.engines.choice import check_vllm
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job_file import load_job, with_overrides
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.ledger.redis_ledger import ALL
from rollq.workers.lifecycle.archive import archive, reconcile
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.export import export_job
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan import control
from rollq.workers.settings import Settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
EXPORT_TRIES = 5


class Client:
    """The arguments default to ROLLQ_REDIS_URL, or the Redis of `rollq up`, and ROLLQ_STORE."""

    def __init__(self, redis_url: str | None = None, store: str | None = None) -> None:
        self._lookup = Lookup(Settings.from_environment(redis_url, store))

    def submit(
        self,
        job: str | Path | None = None,
        overrides: Sequence[str] = (),
        *,
        priority: int = 0,
        branch_from: str | None = None,
    ) -> str:
        """Checks and enqueues a job file or `example:NAME`, and returns the job's id.

        `branch_from` is a checkpoint to start from, as ID@STEP. `job` then defaults to its job.
        """
        branch = self._branch(branch_from, new_files=job is not None) if branch_from else None
        if job is not None:
            loaded = load_job(job_file(job), overrides)
        elif branch:
            loaded = with_overrides(branch.parent_job.model_dump(), overrides)
        else:
            raise InputError("name a job file, or with --from a job to branch from.")
        ledger = self._lookup.ledger
        check_vllm(loaded, on_a_worker=any(worker.has_vllm for worker in ledger.live_workers()))
        store = self._lookup.store
        return store_job(loaded, store, None, priority, branch, ledger.create, overrides).id

    def status(self, job_id: str) -> JobStatus:
        return self._lookup.find(job_id).status()

    def jobs(self) -> list[JobStatus]:
        """Every job in the ledger or the store, oldest first."""
        lookup = self._lookup
        states = lookup.ledger.jobs(ALL) if lookup.settings.redis_url else []
        workers = lookup.ledger.live_workers() if states else []
        statuses = [status_of(state, workers) for state in states]
        others = set(lookup.store.names_in("jobs")) - {state.id for state in states}
        statuses += filter(None, in_parallel(self._status_if_whole, others))
        return sorted(statuses, key=lambda status: status.submitted_at)

    def workers(self) -> list[WorkerStatus]:
        return list(map(worker_status, self._lookup.ledger.live_workers()))

    def logs(self, job_id: str, steps: int = 100) -> list[LogLine]:
        """What has happened to the job on any worker, with a line for each of its latest steps."""
        found = self._lookup.find(job_id, needs_redis=False)
        state, job_store = found.state, found.job_store
        lines = [LogLine(event.time, event.text) for event in state.events]
        before = max(state.first_step, state.step - steps)
        for record in (job_store.read_record(state, n) for n in range(before + 1, state.step + 1)):
            lines.append(
                LogLine(record.ended_at, f"step {record.step}  {summarise(record.metrics)}")
            )
        for result in job_store.read_evaluations(state, after=before - 1):
            text = summarise_evaluation({"step": result.step, **result.metrics})
            lines.append(LogLine(result.ended_at, f"eval {text}"))
        return sorted(lines, key=lambda line: line.time)

    def wait(self, job_id: str, timeout: float | None = None) -> JobStatus:
        """Returns once the job has ended or is paused, or raises TimeoutError."""
        started = time.monotonic()
        while (status := self.status(job_id)).is_active or status.worker:
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"{job_id} is at step {status.step} of {status.steps}.")
            time.sleep(POLL_SECONDS)
        return status

    def pause(self, job_id: str, wait: bool = True) -> JobStatus:
        """Its worker finishes any update and writes a checkpoint, which `wait` waits for."""
        found = self._active(job_id, "paused")
        if found.ledger is None:
            raise InputError(f"{job_id} is in no Redis. Set ROLLQ_REDIS_URL, or run `rollq up`.")
        found.ledger.change(job_id, control.pause)
        try:
            while wait and (state := found.ledger.read(job_id)).holder and state.yielding:
                found.ledger.change(job_id, control.move_on)  # In case no worker is left to.
                time.sleep(POLL_SECONDS)
        except Outage:
            # A private Redis goes away once its job is paused.
            if not found.state.owner:
                raise
        return self._archived(found)

    def resume(self, job_id: str, steps: int | None = None, *, force: bool = False) -> JobStatus:
        """Queues a job again where it stopped, to run to `steps` in all if that is given."""
        found, ledger = self._lookup.find(job_id), self._lookup.ledger
        steps = steps_to_resume(found, steps, force)
        if found.ledger:
            reconcile(ledger, found.job_store, job_id)
            ledger.change(job_id, control.resume, steps)
        else:
            state = resumed_from_store(found, steps, owner=None)
            ledger.delete(job_id)
            ledger.create(state)
            found.job_store.write_state(state)
        return self._archived(Found(found.state, found.job_store, ledger))

    def cancel(self, job_id: str) -> JobStatus:
        """Stops it at once. It can still be resumed or exported."""
        found = self._active(job_id, "cancelled")
        if found.ledger:
            found.ledger.change(job_id, control.end, "cancelled")
        elif found.state.owner or found.is_lost:
            control.end(found.state, time.time(), "cancelled")
            found.job_store.write_state(found.state)
        else:
            self._lookup.settings.require_redis_url()
        return self._archived(found)

    def remove(self, job_id: str) -> None:
        """Deletes the job from the ledger and the store, but not its run from MLflow."""
        lookup = self._lookup
        job_store = lookup.job_store(job_id)
        if (status := self._status_if_whole(job_id)) and (status.is_active or status.worker):
            raise InputError(f"{job_id} is {status.state}. Run `rollq cancel {job_id}` first.")
        if lookup.settings.redis_url:
            lookup.ledger.delete(job_id)
        job_store.delete()
        shutil.rmtree(lookup.settings.home / "logs" / job_id, ignore_errors=True)

    def export(
        self,
        job_id: str,
        folder: str | Path,
        *,
        step: int | Literal["best"] | None = None,
        adapter_only: bool = False,
    ) -> int:
        """Writes model/, rollouts/, metrics.jsonl and job.yaml as of a step, and returns that.

        It is the last by default, and "best" is the one with the highest eval/reward_mean.
        """
        found, tries = self._lookup.find(job_id, needs_redis=False), 1
        while True:
            try:
                return export_job(found.job_store, found.state, Path(folder), adapter_only, step)
            except (Corrupt, FileNotFoundError, shutil.Error):
                # A running job may have moved on, and deleted that version.
                before, found = found.state.kept_steps, self._lookup.find(job_id, needs_redis=False)
                if found.state.kept_steps == before or (tries := tries + 1) > EXPORT_TRIES:
                    raise

    def rollouts(
        self, job_id: str, step: int | None = None, *, evaluation: bool = False
    ) -> pa.Table:
        """Those of a finished step or of its evaluation, by default the latest."""
        found = self._lookup.find(job_id, needs_redis=False)
        state, job_store = found.state, found.job_store
        evaluations = {e.step: e for e in job_store.read_evaluations(state)} if evaluation else {}
        steps = list(evaluations) if evaluation else range(state.first_step + 1, state.step + 1)
        what = "evaluation" if evaluation else "finished step"
        if not steps:
            raise InputError(f"{job_id} has no {what}, and so no rollouts yet.")
        if (step := steps[-1] if step is None else step) not in steps:
            known = ", ".join(map(str, steps)) if evaluation else f"{steps[0]} to {steps[-1]}"
            raise InputError(f"{job_id} has no {what} {step}. It has: {known}.")
        return job_store.read_rollouts(evaluations.get(step) or job_store.read_record(state, step))

    def _branch(self, origin: str, new_files: bool) -> Branch:
        job_id, _, step = origin.rpartition("@")
        if not job_id or not step.isdecimal():
            raise InputError(f"--from: write ID@STEP, such as job-1a2b3c4d@50, not '{origin}'.")
        found = self._lookup.find(job_id)
        return Branch(found.job_store, found.state, int(step), new_files)

    def _active(self, job_id: str, outcome: str) -> Found:
        found = self._lookup.find(job_id)
        if found.state.has_ended and found.state.state != outcome:
            raise InputError(f"{job_id} cannot be {outcome}: its state is {found.state.state}.")
        if found.is_in_a_run and not found.ledger:
            raise InputError(f"{job_id} can only be stopped by Ctrl-C in its `rollq run`.")
        return found

    def _archived(self, found: Found) -> JobStatus:
        """Tells the store too, as there may be no worker to do that."""
        if found.ledger:
            with contextlib.suppress(RollqError, OSError):
                archive(found.ledger, found.job_store, found.state.id)
        return self.status(found.state.id)

    def _status_if_whole(self, job_id: str) -> JobStatus | None:
        """None for a job that is still being submitted, or that cannot be read."""
        try:
            return self.status(job_id)
        except RollqError as error:
            if "state.json" in self._lookup.store.names_in(f"jobs/{job_id}"):
                logger.warning("%s", error)
            return None
