"""A worker's dealings with the rest of its pool."""

from rollq.schemas.job import Stage
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.daemon.dispatcher import Dispatcher
from rollq.workers.execution.peers import Peers
from rollq.workers.ledger.redis_keys import OPEN
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.adverts import Advert, Member, Notice
from rollq.workers.plan.failures.voting import Able
from rollq.workers.plan.state import JobState


class PoolPeers(Peers):
    """The other workers of a pool, as one of them sees them."""

    def __init__(self, ledger: RedisLedger, dispatcher: Dispatcher, advert: Advert) -> None:
        self._ledger = ledger
        self._dispatcher = dispatcher
        self._advert = advert

    def wake(self, job_id: str) -> None:
        job = self._ledger.board.listing(job_id)
        if job:
            self._dispatcher.dispatch(job)

    def tell(self, worker: str, notice: Notice) -> None:
        self._ledger.roster.tell(worker, notice)

    def able_workers(self, state: JobState, stage: Stage) -> list[Able]:
        stage = state.served_as(stage)
        jobs = self._ledger.board.listings(OPEN) if stage == "update" else []
        busy = {job.holder for job in jobs if job.id != state.id}
        members = [self._advert, *self._others_for(state, stage)]
        return [Able(member.worker, member.host, member.worker in busy) for member in members]

    def unshared_stages(self, state: JobState) -> list[Stage]:
        advert = self._advert
        return [
            stage
            for stage in LOADING_STAGES
            if advert.ranks == 1
            # vLLM reads versions from files.
            and "vllm" not in state.requires.get(stage, [])
            and advert.serves(stage, state.requires)
            and not self._others_for(state, stage)
        ]

    def _others_for(self, state: JobState, stage: Stage) -> list[Member]:
        return [
            member
            for member in self._ledger.roster.members()
            if member.worker != self._advert.worker and member.serves(stage, state.requires)
        ]
