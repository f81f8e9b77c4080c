"""Finds the truest state of a job: in the shared Redis, in a private one, or in the store."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from rollq.api.status import JobStatus, status_of
from rollq.schemas.errors import InputError, RollqError, suggest
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.lifecycle.owners import is_gone, is_here
from rollq.workers.lifecycle.submit import is_made_like_an_id
from rollq.workers.plan.records import Record
from rollq.workers.plan.restoring import is_ahead
from rollq.workers.plan.state import JobState, Owner
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.store.submissions import Submissions

MAX_LISTED_MATCHES = 10
# A prefix of a job that is to be deleted may lack this many characters of the random ending.
SPARE_CHARACTERS = 4


@dataclass(frozen=True)
class Found:
    """A job's state, and where it came from."""

    state: JobState
    job_store: JobStore
    # The ledger that has the job. None if only the store was read.
    ledger: RedisLedger | None = None
    # Whether the shared Redis should have had the job, and did not.
    is_lost: bool = False

    def status(self) -> JobStatus:
        try:
            workers = self.ledger.live_workers() if self.ledger else None
        except Outage:
            if not self.state.owner:
                raise
            workers = None  # Its `rollq run` has just ended, and its Redis with it.
        return status_of(self.state, workers, is_lost=self.is_lost)

    def step_record(self, step: int | None) -> Record:
        """Returns the record of a finished step, by default the latest."""
        state = self.state
        first = state.first_step + 1
        if state.step < first:
            raise InputError(f"{state.id} has no finished step, and so no rollouts yet.")
        if step is None:
            step = state.step
        if step not in range(first, state.step + 1):
            raise InputError(
                f"{state.id} has no finished step {step}. It has: {first} to {state.step}."
            )
        return self.job_store.read_record(state, step)

    def evaluation_record(self, step: int | None) -> Record:
        """Returns the record of a step's evaluation, by default the latest."""
        state = self.state
        by_step = {record.step: record for record in self.job_store.read_evaluations(state)}
        if not by_step:
            raise InputError(f"{state.id} has no evaluation, and so no rollouts yet.")
        if step is None:
            step = max(by_step)
        if step not in by_step:
            known = ", ".join(map(str, by_step))
            raise InputError(f"{state.id} has no evaluation {step}. It has: {known}.")
        return by_step[step]

    @property
    def is_in_a_run(self) -> bool:
        """Whether a `rollq run` has the job, as far as can be told from this machine."""
        state = self.state
        is_under_way = state.is_active or state.holder is not None
        return state.owner is not None and is_under_way and not is_gone(state.owner)


class Lookup:
    """A client's way to the jobs in the store and in the shared Redis, if there is one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.store_url)
        self.submissions = Submissions(self.store)

    @functools.cached_property
    def ledger(self) -> RedisLedger:
        """The ledger in the shared Redis. Asking for it raises if the settings name none."""
        return RedisLedger(self.settings.require_redis_url())

    def resolve(self, prefix: str, *, to_delete: bool = False) -> str:
        """Returns the id of the one job whose id is or starts with `prefix`, or raises.

        A short prefix may mean another job tomorrow. So one `to_delete` by must reach well into
        the random ending.
        """
        if _is_well_formed(prefix) and JobStore(self.store, prefix).exists():
            return prefix
        known = self.store.names_in("jobs")
        job_id = complete(prefix, known)
        if job_id is None:
            if _is_well_formed(prefix) and self.state_in_ledger(prefix):
                return prefix
            fix = suggest(prefix, known) if known else "Check ROLLQ_HOME and ROLLQ_STORE."
            raise InputError(f"there is no job '{prefix}' in the store. {fix}")
        is_specific = is_made_like_an_id(job_id) and len(job_id) - len(prefix) <= SPARE_CHARACTERS
        if to_delete and not is_specific:
            raise InputError(
                f"'{prefix}' is too short to delete a job by. If you mean {job_id}, write that."
            )
        return job_id

    def job_store(self, job_id: str) -> JobStore:
        """Returns a job's part of the store, by its id or a prefix, or raises if there is none."""
        return JobStore(self.store, self.resolve(job_id))

    @contextlib.contextmanager
    def job(self, job_id: str, *, needs_redis: bool = True) -> Iterator[Found]:
        """Yields what `find` finds, and says so if the block fails because the job is removed."""
        found = self.find(job_id, needs_redis=needs_redis)
        job_id = found.state.id
        try:
            yield found
        except UnknownJob:
            raise InputError(f"{job_id} was removed or resumed elsewhere meanwhile.") from None
        except (Corrupt, Outage, OSError):
            if self._has_no_documents(found.job_store):
                raise InputError(f"{job_id} was removed meanwhile.") from None
            raise

    def find(self, job_id: str, *, needs_redis: bool = True) -> Found:
        """Finds a job's latest state, in the ledger that has the job or else in the store.

        Without `needs_redis`, the store's copy will do if Redis does not answer.
        """
        job_store = self.job_store(job_id)
        job_id = job_store.job_id
        try:
            stored = job_store.read_state()
        except (Corrupt, Outage):
            state = self.state_in_ledger(job_id)
            if state:
                return Found(state, job_store, self.ledger)
            if self._has_no_documents(job_store) or self.submissions.read(job_id):
                raise InputError(
                    f"{job_id} is being submitted or removed, or the command that did so was "
                    f"killed. `rollq rm {job_id}` deletes what is there."
                ) from None
            raise
        in_store = Found(stored, job_store)
        if stored.owner:
            return _in_private_ledger(in_store, stored.owner) or in_store
        if not self.settings.redis_url:
            return in_store
        try:
            state = self.ledger.read(job_id)
        except UnknownJob:
            return Found(stored, job_store, is_lost=True)
        except RollqError:
            if needs_redis:
                raise
            return in_store
        if is_ahead(stored, state):
            # Else a command would change the stale copy, and be undone with it.
            state = reconcile(self.ledger, job_store, job_id)
        return Found(state, job_store, self.ledger)

    def state_in_ledger(self, job_id: str) -> JobState | None:
        """Reads the job from the shared Redis, if there is one and it has the job."""
        if not self.settings.redis_url:
            return None
        try:
            return self.ledger.read(job_id)
        except UnknownJob:
            return None

    def _has_no_documents(self, job_store: JobStore) -> bool:
        """Says whether the store answers, and has neither the job's job.json nor its state."""
        with contextlib.suppress(Outage):
            return not {"job.json", "state.json"} & set(job_store.names())
        return False


def complete(prefix: str, ids: Collection[str]) -> str | None:
    """Returns the id that is or starts with `prefix`, or None. It raises if there are several."""
    if prefix in ids:
        return prefix
    matches = _matches(prefix, ids)
    if len(matches) > 1:
        listed = ", ".join(matches[:MAX_LISTED_MATCHES])
        unlisted = len(matches) - MAX_LISTED_MATCHES
        more = f" and {unlisted:,} more" if unlisted > 0 else ""
        raise InputError(f"'{prefix}' could be {listed}{more}. Write more of the id.")
    return matches[0] if matches else None


def _matches(prefix: str, ids: Collection[str]) -> list[str]:
    """Lists the ids that a prefix may stand for."""
    # The whole id of a job that was removed must not come to mean a job that was named after it.
    if not prefix or is_made_like_an_id(prefix):
        return []
    return sorted(each for each in ids if each.startswith(prefix))


@contextlib.contextmanager
def one_at_a_time(job_id: str) -> Iterator[None]:
    """Makes this machine's commands take turns to resume or remove a job, by its whole id."""
    name = job_id if _is_well_formed(job_id) else "none"
    with FileLock(Path(tempfile.gettempdir(), f"rollq-job-{name}-{os.getuid()}.lock")):
        yield


def _is_well_formed(job_id: str) -> bool:
    return re.fullmatch(r"[\w-]{1,60}", job_id) is not None


def _in_private_ledger(in_store: Found, owner: Owner) -> Found | None:
    """Finds the job in the Redis of its `rollq run`, if that is running on this machine."""
    if not (in_store.is_in_a_run and owner.redis_url and is_here(owner)):
        return None
    try:
        private = RedisLedger(owner.redis_url)
        return Found(private.read(in_store.job_store.job_id), in_store.job_store, private)
    except (RollqError, UnknownJob):
        return None
