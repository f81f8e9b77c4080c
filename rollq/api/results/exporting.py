"""Exports a job that may still be running: to a folder, to the Hugging Face hub or to both."""

import contextlib
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

from rollq.api.lookup import Lookup
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.sections.model import WantedStep
from rollq.workers.faults import Corrupt
from rollq.workers.lifecycle.export import check_has_adapter, check_target, chosen_step, export_job
from rollq.workers.store.scratch import scratch_folder

logger = logging.getLogger(__name__)

EXPORT_TRIES = 5


class Exported(NamedTuple):
    """The step that was exported, and its page on the hub if it was pushed."""

    step: int
    url: str | None = None


def export(
    lookup: Lookup,
    job_id: str,
    folder: Path | None,
    *,
    step: WantedStep,
    adapter_only: bool,
    push_to_hub: str | None,
    public: bool,
) -> Exported:
    """Writes a step's results to the folder, and pushes its model to the repository."""
    job_id = lookup.resolve(job_id)
    if push_to_hub is None:
        if folder is None:
            raise InputError("name a folder to export to, or a repository with --push-to-hub.")
        if public:
            raise InputError("--public is about a repository. Name one with --push-to-hub.")
        return Exported(_write(lookup, job_id, folder, step, adapter_only))

    from rollq.workers.lifecycle.hub import HubRepo

    if folder:
        check_target(folder)
    _check_can_push(lookup, job_id, step, adapter_only)
    repo = HubRepo(push_to_hub, public=public)
    with contextlib.nullcontext(folder) if folder else scratch_folder() as target:
        written = _write(lookup, job_id, target, step, adapter_only)
        model = target / ("adapter" if adapter_only else "model")
        try:
            repo.push(model, f"Step {written} of the rollq job {job_id}")
        except RollqError as error:
            kept = f"The export is complete in {folder}" if folder else "The job is unchanged"
            again = f"rollq export {job_id} --step {written} --push-to-hub {repo.name}"
            again += " --adapter-only" * adapter_only + " --public" * public
            raise type(error)(f"{error} {kept}. To push again: {again}") from None
    return Exported(written, repo.url)


def _write(lookup: Lookup, job_id: str, folder: Path, step: WantedStep, adapter_only: bool) -> int:
    """Writes the export, and returns its step."""
    tries = 0
    while True:
        tries += 1
        with lookup.job(job_id, needs_redis=False) as found:
            state = found.state
            try:
                return export_job(
                    found.job_store, state, folder, adapter_only=adapter_only, step=step
                )
            except (Corrupt, FileNotFoundError, shutil.Error):
                # A running job may have moved on, and deleted that version.
                kept_now = lookup.find(job_id, needs_redis=False).state.kept_steps
                if kept_now == state.kept_steps or tries == EXPORT_TRIES:
                    raise


def _check_can_push(lookup: Lookup, job_id: str, step: WantedStep, adapter_only: bool) -> None:
    """Refuses a job without a model, and warns of an adapter that others could not load."""
    with lookup.job(job_id, needs_redis=False) as found:
        job = found.job_store.read_job(found.state)
    if not found.state.kept_steps:
        raise InputError(f"{job_id} has trained no step, so it has no model to push.")
    # Or a repository would be created for nothing.
    chosen_step(found.state, step)
    if adapter_only:
        check_has_adapter(job, found.state)
    if adapter_only and not job.model.revision:  # Only a model from the hub has one.
        logger.warning(
            "The adapter names its base model as %s, which is not on the hub, so it loads only "
            "where that is. Without --adapter-only, the merged model loads anywhere.",
            job.model.path,
        )
