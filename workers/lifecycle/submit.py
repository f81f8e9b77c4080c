"""Checks a job and puts it in the store, ready for a ledger."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rollq.pipeline.inputs import ADVICE, Inputs
from rollq.pipeline.preflight.check_model import Review
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.pipeline.preflight.sharing import ALONE, Checks
from rollq.pipeline.system.sandbox.availability import SANDBOX, bubblewrap_stages
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.given import python_of
from rollq.schemas.job import Job, Stage
from rollq.schemas.metrics import LOADING_STAGES
from rollq.schemas.plans import plan_of, why_separate
from rollq.schemas.redaction import redact
from rollq.schemas.sections.model import JOB_PREFIX
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.chain import Chain
from rollq.workers.plan.control import note
from rollq.workers.plan.outbox.tracking import Tracking, Webhook
from rollq.workers.plan.state import JobState, Owner
from rollq.workers.settings import this_user
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.store.submissions import Submission, Submissions

MAX_PRIORITY = 100
MAX_OVERRIDE_LENGTH = 200
MAX_SLUG_LENGTH = 40


def store_job(
    job: Job,
    store: Store,
    owner: Owner | None = None,
    priority: int = 0,
    branch: Branch | None = None,
    enqueue: Callable[[JobState], None] = lambda state: None,
    overrides: Sequence[str] = (),
    submitter: Owner | None = None,
    review: Review | None = None,
    chain: Chain | None = None,
) -> JobState:
    """Stores a job with its inputs, gives its first state to `enqueue`, and returns that state.

    Nothing is left in the store unless `enqueue` too succeeds. In case this process is killed, a
    note names it meanwhile, as `submitter` or `owner` describes it.
    """
    check_priority(priority)
    draft = Draft(job, store, overrides, branch, chain)
    submission = Submission(process=submitter or owner, parent_id=draft.parent_id)
    noting = Submissions(store).noting(draft.id, submission)
    with explaining_disk_errors(), noting, draft.job_store.creating():
        draft.job_store.write_job(lambda folder: draft.gather(folder, review))
        state = draft.start(priority)
        state.owner = owner
        draft.write_state(state)
        enqueue(state)
    return state


class Draft:
    """A job on its way into the store: it is gathered, then started, and then has a state."""

    def __init__(
        self,
        job: Job,
        store: Store,
        overrides: Sequence[str] = (),
        branch: Branch | None = None,
        chain: Chain | None = None,
    ) -> None:
        # With the whole id of any job that it starts from. It is resolved once it is gathered.
        self.job = job.replace(model={"path": f"{JOB_PREFIX}{chain.wanted}"}) if chain else job
        self.id = new_id(job.name)
        self.job_store = JobStore(store, self.id)
        parent = branch or chain
        self.parent_id = parent.parent_id if parent else None
        self._submissions = Submissions(store)
        self._overrides = overrides
        self._branch = branch
        self._chain = chain
        self._warnings: dict[str, str] = {}

    def gather(self, folder: Path, review: Review | None, checks: Checks = ALONE) -> Job:
        """Checks the job, writes its inputs into the folder, and returns it resolved."""
        if self._branch:
            self.job = self._branch.gather(self.job, folder, review, checks)
        else:
            copy_files = self._chain.copy_files if self._chain else None
            self.job = gather_inputs(
                self.job, folder, review=review, copy_source_files=copy_files, checks=checks
            )
        self._warnings = Inputs(self.job, folder).read_findings().warnings
        return self.job

    def start(self, priority: int) -> JobState:
        """Returns the job's first state, and copies or pins what it needs of its parent."""
        state = _first_state(self.job, self.id)
        state.priority = priority
        state.warnings = self._warnings
        if state.tracking.webhook:
            # Whoever submits the job has just been shown these.
            advice = [kind for kind in state.warnings if kind.startswith(ADVICE)]
            state.tracking.webhook.warnings = advice
        state.overrides = [redact(override)[:MAX_OVERRIDE_LENGTH] for override in self._overrides]
        if self._branch:
            self._branch.start(state, self.job_store)
        origin = f", as a branch of {state.parent}" if self._branch else ""
        note(state, state.submitted_at, f"Submitted{origin}.")
        if self._chain:
            self._chain.start(state)
        return state

    def write_state(self, state: JobState) -> None:
        """Makes it a job of the store, unless `rm` has taken its note meanwhile."""
        if not self._submissions.read(self.id):
            raise RollqError(f"{self.id} was removed while it was submitted. Submit it again.")
        self.job_store.write_state(state)


@contextlib.contextmanager
def explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot copy the job into the store: {error}. Check the permissions and the free "
            "space, or set ROLLQ_STORE or ROLLQ_CACHE to another place."
        ) from None


def check_priority(priority: int) -> None:
    if abs(priority) > MAX_PRIORITY:
        raise InputError(f"priority: choose from -{MAX_PRIORITY} to {MAX_PRIORITY}.")


def is_made_like_an_id(name: str) -> bool:
    return re.fullmatch(r"[a-z0-9-]+-[0-9a-f]{8}", name) is not None


def new_id(name: str) -> str:
    """Makes the id of a job or a sweep from the words of its name and a random ending."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    slug = "-".join(words)[:MAX_SLUG_LENGTH] or "job"
    return f"{slug}-{secrets.token_hex(4)}"


def _first_state(job: Job, job_id: str) -> JobState:
    """Makes the state of a queued job, with what the planner needs of the job file."""
    return JobState(
        id=job_id,
        name=job.name,
        submitted_at=time.time(),
        submitted_by=this_user(),
        steps=job.train.steps,
        batches_per_step=job.batches_per_step,
        staleness=job.train.staleness,
        plan=plan_of(job),
        why_separate=why_separate(job),
        prompts_per_step=job.train.prompts_per_step,
        sampling_rounds=job.algorithm.sampling_rounds,
        eval_every=job.eval.every if job.eval else 0,
        eval_batches=job.for_evaluation().batches_per_step if job.eval else 0,
        eval_stages=job.evaluation_stages,
        ranking_metric=job.ranking_metric,
        loading_stages=LOADING_STAGES if job.algorithm.samples_responses else ("logprob",),
        requires=_requirements(job),
        checkpoint=job.checkpoint,
        unit=job.unit,
        stop=job.stop,
        streaks=dict.fromkeys(range(len(job.stop)), 0),
        mute=[*job.mute, *job.algorithm.unwatched],
        tracking=Tracking(webhook=Webhook(url_env=job.notify.url_env) if job.notify else None),
        in_groups=job.generate.rollouts_per_prompt > 1 and not job.has_token_advantages,
    )


def _requirements(job: Job) -> dict[Stage, list[str]]:
    """Returns what a worker must offer to serve each of a job's stages."""
    needs = [(stage, "vllm") for stage in job.vllm_stages]
    needs += [(stage, SANDBOX) for stage in bubblewrap_stages(job)]
    for stage, code in job.code_by_stage.items():
        needs += [(stage, python) for python in map(python_of, code.values()) if python]
    requires: dict[Stage, list[str]] = {}
    for stage, need in sorted(set(needs)):
        requires.setdefault(stage, []).append(need)
    return requires
