"""Finds what takes room although nothing needs it, in the store and on this machine."""

import functools
import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rollq.api.leftovers import SILENT_SECONDS, delete_leftover, is_leftover
from rollq.api.lookup import Found, Lookup
from rollq.api.removing import remove_job
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import RollqError, describe
from rollq.workers.faults import Outage
from rollq.workers.lifecycle.submit import is_made_like_an_id
from rollq.workers.plan.state import JobState
from rollq.workers.settings import cache_folder
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.scratch import delete_if_unused, own_part, unused_in
from rollq.workers.store.shared_inputs import sweeps_in
from rollq.workers.store.store import Store

logger = logging.getLogger(__name__)

DAY_SECONDS = 24 * 3600


class Waste(NamedTuple):
    """Files that nothing needs, and how to delete them."""

    kind: str
    # A path in the store, or an absolute one on this machine.
    place: str
    size: int
    delete: Callable[[], None]


def find_waste(lookup: Lookup, ended_days: float | None = None) -> list[Waste]:
    """Lists all that can be deleted. With `ended_days`, so can jobs that ended that long ago."""
    if lookup.settings.redis_url:
        # Raises if Redis is away, which alone knows what its jobs need.
        lookup.ledger.live_workers()
    submitting = lookup.submissions.job_ids()
    job_ids = sorted({*lookup.store.names_in("jobs"), *submitting})
    ended_before = None if ended_days is None else time.time() - ended_days * DAY_SECONDS
    # A branch that is being submitted is copied from its parent.
    submissions = [lookup.submissions.read(job_id) for job_id in submitting]
    parents = {submission.parent_id for submission in submissions if submission}

    def waste_of(job_id: str) -> list[Waste]:
        try:
            return list(_in_job(lookup, job_id, None if job_id in parents else ended_before))
        except Outage:
            raise
        except RollqError as error:
            logger.warning("%s is left alone: %s", job_id, describe(error))
            return []

    in_store = [waste for of_job in in_parallel(waste_of, job_ids) for waste in of_job]
    return [
        *in_store,
        *_in_sweeps(lookup, job_ids, in_store),
        *_in_cache(),
        *_in_logs(lookup, job_ids),
    ]


def _in_job(lookup: Lookup, job_id: str, ended_before: float | None) -> Iterator[Waste]:
    job_store = JobStore(lookup.store, job_id)
    place = f"jobs/{job_id}"
    if is_leftover(lookup, job_id):
        delete = functools.partial(delete_leftover, lookup, job_id)
        yield Waste("killed submit or rm", place, job_store.own_size(), delete)
        return
    if "state.json" not in job_store.names():
        return
    # Before the state is read. If the job has no claim then, none of these can be committed later.
    weights = {
        folder: step
        for kind in ("start", "versions", "checkpoints")
        for folder, step in job_store.folders(kind).items()
    }
    rollouts = job_store.folders("rollouts")
    found = lookup.find(job_id)
    if ended_before is not None and _has_ended_before(found.state, ended_before):
        if found.state.is_logged:
            delete = functools.partial(remove_job, lookup, job_id)
            yield Waste("old job", place, job_store.own_size(), delete)
            return
        logger.warning("%s is kept, as MLflow does not have all of it yet.", job_id)
    if not _is_known_to_be_stopped(found):
        return
    # The store's copy may lag, and is what the job resumes from if Redis is lost.
    needed = _weights_of(found.state) | _weights_of(job_store.read_state())
    for folder in sorted((weights.keys() - needed) | _uncommitted_rollouts(found, rollouts)):
        delete = functools.partial(job_store.delete, folder)
        yield Waste("unused folder", f"{place}/{folder}", job_store.own_size(folder), delete)


def _is_known_to_be_stopped(found: Found) -> bool:
    """Says whether no worker has a claim on the job. The store alone cannot tell for a queue's."""
    if found.state.owner:
        return not found.is_in_a_run
    return found.ledger is not None and not (found.state.is_active or found.state.holder)


def _has_ended_before(state: JobState, moment: float) -> bool:
    """Says whether the job has ended, and nothing has happened to it since then."""
    last_event = max((event.time for event in state.events), default=state.submitted_at)
    return state.has_ended and last_event < moment


def _weights_of(state: JobState) -> set[str]:
    """Collects every folder of a version or a checkpoint that the state names."""
    folders = {folder for record in state.records.values() for folder in record.version_folders}
    for checkpoint in state.checkpoints.values():
        folders.update([checkpoint.manifest.folder, *checkpoint.versions])
    if state.origin and state.origin.model:
        folders.add(state.origin.model.folder)
    return folders


def _uncommitted_rollouts(found: Found, step_of_folder: dict[str, int]) -> set[str]:
    """Picks the folders of rollouts that belong to no finished step and no evaluation."""
    state = found.state
    # The only folder of a finished step is that step's, so most records need not be read.
    doubtful_steps = {
        step
        for step, folders in Counter(step_of_folder.values()).items()
        if folders > 1 or not state.first_step < step <= state.step
    }
    if not doubtful_steps:
        return set()
    records = found.job_store.read_evaluations(state)
    for step in doubtful_steps:
        if state.first_step < step <= state.step:
            records.append(found.job_store.read_record(state, step))
    committed = {record.rollouts.folder for record in records}
    return {folder for folder, step in step_of_folder.items() if step in doubtful_steps} - committed


def _in_sweeps(lookup: Lookup, job_ids: list[str], in_jobs: list[Waste]) -> Iterator[Waste]:
    """Yields the inputs of sweeps that no job needs, once the jobs that are waste are gone."""
    places = {waste.place for waste in in_jobs}
    going = {job_id for job_id in job_ids if f"jobs/{job_id}" in places}
    for shared in sweeps_in(lookup.store):
        try:
            unused = shared.unused(without=going)
        except Outage:
            raise
        except RollqError as error:
            logger.warning("%s is left alone: %s", shared.folder, describe(error))
            continue
        if unused:
            # This looks again, and so spares the files of a job that could not be removed.
            yield Waste("unused inputs", shared.folder, sum(unused.values()), shared.delete_unused)


def _in_cache() -> Iterator[Waste]:
    """Yields the folders in ROLLQ_CACHE that no live process uses."""
    cache = own_part(cache_folder())
    for folder in unused_in(cache):
        size = Store(str(cache)).size(folder.name)
        yield Waste("stale cache", str(folder), size, functools.partial(delete_if_unused, folder))


def _in_logs(lookup: Lookup, job_ids: list[str]) -> Iterator[Waste]:
    """Yields the logs of jobs that are gone, unless a job of another store may be writing them."""
    all_logs = lookup.settings.home / "logs"
    files = Store(str(all_logs))
    for name in sorted(set(files.names_in("")) - set(job_ids)):
        folder = all_logs / name
        if is_made_like_an_id(name) and time.time() - files.modified_at(name) > SILENT_SECONDS:
            delete = functools.partial(shutil.rmtree, folder)
            yield Waste("stale logs", str(folder), files.size(name), delete)
