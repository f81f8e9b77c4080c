"""Starts a job from another job's model, which may not have been trained yet.

At submit the job gets that model's configuration and tokenizer, and is checked against them. It
then waits in the queue, and its first unit copies the weights, after which it stands alone.
"""

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from rollq.pipeline.inputs import MODEL_CONFIG, Inputs, read_model_config
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.report import Report
from rollq.schemas.sections.model import JobStep
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.model_folder import add_tokenizer, write_model
from rollq.workers.lifecycle.owners import RUN_KILLED, is_gone
from rollq.workers.plan.chaining import Outlook, follow, outlook_for, pin
from rollq.workers.plan.records import Manifest
from rollq.workers.plan.state import JobState, Origin
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

# Has a job keep a step, and returns how it stands with that.
Pin = Callable[[int], Outlook]


class Chain:
    """The job that a new one is to start from. Without `pin`, that cannot be reached from here."""

    def __init__(
        self, wanted: JobStep, source_store: JobStore, source: JobState, pin: Pin | None
    ) -> None:
        self.wanted = wanted
        self._source_store = source_store
        self._source = source
        self._pin = pin
        self.parent_id = source.id
        self._outlook = _unless_hopeless(outlook_for(source, wanted.step))
        is_to_come = isinstance(wanted.step, int) and wanted.step not in source.kept_steps
        if is_to_come and not source.has_ended and pin is None:
            raise InputError(
                f"model: {source.id} is not in this queue, and so cannot be told to keep step "
                f"{wanted.step}. Write job:{source.id} or job:{source.id}@best, or wait for it."
            )

    def copy_files(self, target: Path) -> None:
        """Writes the model's tokenizer and configuration, as the job's export will have them."""
        with self._source_store.inputs(self._source, weights=False) as inputs:
            add_tokenizer(inputs, target)
            config = read_model_config(inputs.model_folder)
        for part in (config, config.get("text_config") or {}):
            part.pop("quantization_config", None)
        (target / MODEL_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")

    def start(self, state: JobState) -> None:
        """Makes the new job wait, and has the other keep the step that it waits for."""
        wanted = self.wanted
        outlook = self._outlook
        # Even a job that has ended may be resumed, and then move on from its last step.
        step = wanted.step if isinstance(wanted.step, int) else outlook.step
        if step and self._pin:
            outlook = _unless_hopeless(self._pin(step))
        state.parent = str(wanted)
        state.origin = Origin(job_id=wanted.job_id, wanted=wanted.step)
        follow(state, state.submitted_at, outlook)


def look_at_source(ledger: Ledger, store: Store, job_id: str) -> None:
    """Tells a job that waits for another how far that one is."""
    origin = ledger.read(job_id).origin
    assert origin
    source = _read_source(ledger, store, job_id, origin)
    outlook = outlook_for(source, origin.wanted) if source else Outlook(problem=_removed(origin))
    if outlook.step:
        with contextlib.suppress(UnknownJob):
            outlook = ledger.change(origin.job_id, pin, outlook.step)
    ledger.change(job_id, follow, outlook)


def copy_start(
    ledger: Ledger, store: Store, state: JobState, fence: str, report: Report
) -> Manifest:
    """Writes the other job's version to the store as this job's model, and checks it."""
    from rollq.pipeline.preflight.check_weights import check_weights

    origin = state.origin
    assert origin
    assert origin.step
    step = origin.step
    source = _read_source(ledger, store, state.id, origin)
    if source is None:
        raise RollqError(_removed(origin))
    problem = outlook_for(source, step).problem
    if problem:
        raise RollqError(problem)
    job_store = JobStore(store, state.id)

    def save(folder: Path) -> None:
        write_model(JobStore(store, source.id), source, step, folder)
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        with job_store.inputs(state, weights=False) as submitted:
            start = Inputs(submitted.job, folder)
            # The tokenizer stays the one that the job was checked with.
            add_tokenizer(submitted, start.model_folder)
            start.write_findings(submitted.read_findings())
        check_weights(start)
        report.warnings |= start.read_findings().notes

    manifest = job_store.write_folder("start", 0, fence, save)
    job_store.flush(manifest.folder)
    return manifest


def _read_source(ledger: Ledger, store: Store, job_id: str, origin: Origin) -> JobState | None:
    """Reads the state of the job that another starts from, or returns None if it is removed."""
    try:
        return ledger.read(origin.job_id)
    except UnknownJob:
        source_store = JobStore(store, origin.job_id)
    if "state.json" in source_store.names():
        source = source_store.read_state()
        if source.owner and source.is_active and is_gone(source.owner):
            return source.model_copy(update={"state": "failed", "error": RUN_KILLED})
        return source
    JobStore(store, job_id).read_state()  # Raises if this process has the wrong store.
    return None


def _removed(origin: Origin) -> str:
    return f"{origin.job_id} was removed. Submit this job again, with another model."


def _unless_hopeless(outlook: Outlook) -> Outlook:
    if outlook.problem:
        raise InputError(f"model: {outlook.problem}")
    return outlook
