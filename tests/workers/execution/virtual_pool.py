"""Workers on a made-up clock, with the real failure policy, scheduling and transitions."""

import random
from types import SimpleNamespace

from rollq.schemas.report import Report
from rollq.workers.daemon.pool_peers import PoolPeers
from rollq.workers.execution import outcomes, standing
from rollq.workers.execution.claims import Claim
from rollq.workers.plan import claiming, control, scheduling
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.listings import listing_of
from rollq.workers.plan.state import JobState
from tests.workers.plan.states import RUNTIME, commit

MOMENTS_A_SECOND = 4
ENDLESS = 1e9
NO_STORE = SimpleNamespace(local_folder=None)


class VirtualPool:
    """Also the workers' ledger. A worker named `a/b` is on the machine `a`.

    `work(worker, job_id, unit)` raises or may return a report, and `seconds` takes the same.
    """

    def __init__(self, monkeypatch, stages_by_worker, work, seconds=lambda *attempt: 0, seed=0):
        self.now = 0.0
        self.jobs = {}
        self.work = work
        self.seconds = seconds
        self._chance = random.Random(seed)
        self._listings = None
        monkeypatch.setattr(standing, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(outcomes, "reconcile", lambda _ledger, _store, job: self.read(job))
        self.workers = {}
        for name, stages in stages_by_worker.items():
            host = name.partition("/")[0]
            monkeypatch.setattr(outcomes, "socket", SimpleNamespace(gethostname=host.__str__))
            self.workers[name] = _Worker(self, Advert(worker=name, host=host, stages=stages))
        self.roster = self.board = self

    def submit(self, job_id, steps=3, batches=2, plan="separate"):
        fields = {"id": job_id, "name": job_id, "submitted_at": len(self.jobs), "staleness": 0}
        self.jobs[job_id] = JobState(steps=steps, batches_per_step=batches, plan=plan, **fields)
        self._listings = None
        return self.jobs[job_id]

    def run(self, seconds):
        """Lets so much time pass, or less if every job stops."""
        end = self.now + seconds
        while self.now < end and any(job.is_active for job in self.jobs.values()):
            self.now += 1 / MOMENTS_A_SECOND
            for worker in self._chance.sample(list(self.workers.values()), len(self.workers)):
                worker.act()

    @property
    def sick(self):
        return [name for name, worker in self.workers.items() if worker.standing.sick]

    def read(self, job_id):
        return self.jobs[job_id].model_copy()

    def change(self, job_id, transition, *arguments, **options):
        self._listings = None
        return transition(self.jobs[job_id], self.now, *arguments, **options)

    def drop_batch(self, job_id, fence):
        """There are no batches."""

    def listings(self, index=None):
        self._listings = self._listings or [listing_of(job) for job in self.jobs.values()]
        return self._listings

    def members(self):
        return [worker.advert for worker in self.workers.values()]

    def tell(self, worker, verdict):
        self.workers[worker].standing.heed(verdict)


class _Worker:
    def __init__(self, pool, advert):
        self.advert = advert
        self.standing = standing.Standing(tick_seconds=1)
        self._pool = pool
        self._name = advert.worker
        peers = PoolPeers(pool, None, advert)
        self._outcomes = outcomes.Outcomes(pool, NO_STORE, self._name, peers, self.standing, bool)
        # The claim, the job as it was then, and when the attempt ends.
        self._attempt = None

    def act(self):
        self.advert.aside = self.standing.aside
        if self._attempt and self._pool.now >= self._attempt[2]:
            self._end_attempt(*self._attempt[:2])
            self._attempt = None
        if "update" in self.advert.stages:
            self._take_a_job()
        if not self._attempt:
            self._take_a_unit()

    def _take_a_job(self):
        jobs = self._pool.listings()
        if any(job.holder == self._name for job in jobs):
            return
        for job in jobs:
            may_run = self.standing.may_run(job.id, "update")
            if job.wants_holder and may_run and scheduling.may_hold(self.advert, job):
                self._pool.change(job.id, control.take_optimiser, self._name, RUNTIME, ENDLESS)
                return

    def _take_a_unit(self):
        pool = self._pool
        for job_id, lanes in scheduling.choices(
            self.advert, pool.listings(), self.standing.may_run
        ):
            for unit, entry in pool.jobs[job_id].units.items():
                if entry.is_waiting and any(lane.has(unit) for lane in lanes):
                    claim = Claim(job_id, unit)
                    assert pool.change(
                        job_id, claiming.claim, unit, self._name, claim.fence, ENDLESS
                    )
                    ends_at = pool.now + pool.seconds(self._name, job_id, unit)
                    self._attempt = claim, pool.read(job_id), ends_at
                    return

    def _end_attempt(self, claim, state):
        try:
            report = self._pool.work(self._name, claim.job_id, claim.unit) or Report()
            self._outcomes.check_scores(state, claim.unit, report)
        except Exception as error:
            self._outcomes.record_failure(claim, error)
            return
        if self._pool.change(claim.job_id, commit, claim.unit, claim.fence, report):
            self._outcomes.record_success(state, claim.unit, report)
