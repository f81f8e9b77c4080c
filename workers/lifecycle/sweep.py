"""Checks the jobs of a sweep and enqueues them: all of them, or none."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rollq.pipeline.preflight.check_model import Review
from rollq.pipeline.preflight.sharing import SharedChecks
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job import Job
from rollq.schemas.job_file import starting_from
from rollq.schemas.redaction import redact
from rollq.schemas.sections.model import JobStep
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.chain import Chain
from rollq.workers.lifecycle.submit import Draft, check_priority, explaining_disk_errors, new_id
from rollq.workers.plan.state import JobState, Owner
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.shared_inputs import SharedInputs
from rollq.workers.store.store import Store
from rollq.workers.store.submissions import Submission, Submissions

logger = logging.getLogger(__name__)


class Member(NamedTuple):
    """One job of a sweep."""

    # Its own values of the swept keys, as KEY=VALUE, and all of its overrides.
    combination: Sequence[str]
    overrides: Sequence[str]
    # Any jobs that its `model: job:FILE` names, and then itself.
    jobs: Sequence[Job]


@contextlib.contextmanager
def naming(combination: Sequence[str]) -> Iterator[None]:
    """Says in an InputError which job of a sweep it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"with {' '.join(map(redact, combination))}: {error}") from None


class Sweep:
    """The submit of one sweep. `find_chain` finds the job that a job's `model` names, if any."""

    def __init__(
        self,
        name: str,
        store: Store,
        ledger: Ledger,
        *,
        priority: int,
        review: Review,
        submitter: Owner,
        branch: Branch | None,
        find_chain: Callable[[Job], Chain | None],
    ) -> None:
        check_priority(priority)
        self.id = new_id(name)
        self._store = store
        self._ledger = ledger
        self._priority = priority
        self._review = review
        self._submitter = submitter
        self._branch = branch
        self._find_chain = find_chain
        self._shared = SharedInputs(store, self.id)
        # Every job that may have something in the store, in the order in which to enqueue them.
        self._drafts: list[Draft] = []
        self._states: dict[str, JobState] = {}
        # By the JSON of each start, the way to its model.
        self._starts: dict[str, Chain] = {}
        self._is_enqueuing = False
        self._enqueued: set[str] = set()

    def submit(self, members: Sequence[Member]) -> list[str]:
        """Enqueues the jobs after any that they start from, and returns their ids."""
        with explaining_disk_errors():
            try:
                drafts = self._store_all(members)
                self._is_enqueuing = True
                for draft in self._drafts:
                    draft.write_state(self._states[draft.id])
                    self._ledger.create(self._states[draft.id])
                    self._enqueued.add(draft.id)
            except BaseException:
                self._undo()
                raise
        with contextlib.suppress(RollqError, OSError):
            self._delete_notes()
        return [draft.id for draft in drafts]

    def _store_all(self, members: Sequence[Member]) -> list[Draft]:
        """Checks the jobs, stores all but their states, and returns them."""
        inherited = self._branch.inherited() if self._branch else contextlib.nullcontext()
        with scratch_folder() as scratch, inherited:
            checks = SharedChecks(scratch)
            drafts = []
            for member in members:
                with naming(member.combination):
                    draft = self._draft_of(member)
                    (scratch / draft.id).mkdir()
                    draft.gather(scratch / draft.id, self._review, checks)
                drafts.append(draft)
            manifests = self._shared.write({draft.id: scratch / draft.id for draft in drafts})

        def write_job(draft: Draft) -> None:
            draft.job_store.write_job_of_sweep(draft.job, manifests[draft.id], self.id)

        in_parallel(write_job, drafts)
        for member, draft in zip(members, drafts, strict=True):
            with naming(member.combination):
                self._states[draft.id] = draft.start(self._priority)
            self._states[draft.id].sweep = self.id
        return drafts

    def _draft_of(self, member: Member) -> Draft:
        """Stores those of a job's starts that no job before it has, and notes the job itself."""
        *starts, job = member.jobs
        chain = None
        for start in starts:
            chain = self._store_start(*self._chained(start, chain))
        job, chain = self._chained(job, chain)
        return self._noted(Draft(job, self._store, member.overrides, self._branch, chain))

    def _chained(self, job: Job, start: Chain | None) -> tuple[Job, Chain | None]:
        """Returns a job that names its start by id, and the way to the job that its model names."""
        if start:
            return starting_from(job, start.parent_id), start
        return job, None if self._branch else self._find_chain(job)

    def _store_start(self, job: Job, chain: Chain | None) -> Chain:
        """Stores a start as a job on its own, once, and returns the way to its model."""
        key = job.model_dump_json()
        if key not in self._starts:
            draft = self._noted(Draft(job, self._store, chain=chain))
            draft.job_store.write_job(lambda folder: draft.gather(folder, self._review))
            state = self._states[draft.id] = draft.start(self._priority)
            self._starts[key] = Chain(JobStep(draft.id), draft.job_store, state, pin=None)
        return self._starts[key]

    def _noted(self, draft: Draft) -> Draft:
        self._drafts.append(draft)
        note = Submission(process=self._submitter, parent_id=draft.parent_id, sweep=self.id)
        Submissions(self._store).write(draft.id, note)
        return draft

    def _undo(self) -> None:
        """Takes back all that was done. What the store does not give up, `prune` finds later."""
        # Redis may have the next one too, although it did not answer.
        offered = self._drafts[: len(self._enqueued) + 1] if self._is_enqueuing else []
        with contextlib.suppress(RollqError):
            for draft in reversed(offered):
                self._ledger.delete(draft.id)
                self._enqueued.discard(draft.id)
        if self._enqueued:
            ids = " ".join(sorted(self._enqueued))
            logger.warning("Redis did not give back these jobs, which stay in the queue: %s", ids)
        with contextlib.suppress(RollqError, OSError):
            unwanted = [draft for draft in self._drafts if draft.id not in self._enqueued]
            in_parallel(lambda draft: draft.job_store.delete(), unwanted)
            self._delete_notes()
            self._shared.delete_unused()

    def _delete_notes(self) -> None:
        in_parallel(Submissions(self._store).delete, [draft.id for draft in self._drafts])
