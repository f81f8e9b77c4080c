"""What a worker that runs units needs of the rest of its pool."""

from rollq.schemas.job import Stage
from rollq.workers.plan.adverts import Notice
from rollq.workers.plan.failures.voting import Able
from rollq.workers.plan.state import JobState


class Peers:
    """The other workers. This class has none, as in an inline run, and a pool's overrides it."""

    def wake(self, job_id: str) -> None:
        """Tells idle workers of the job's units that wait."""

    def tell(self, worker: str, notice: Notice) -> None:
        """Leaves a notice for another worker."""

    def able_workers(self, state: JobState, stage: Stage) -> list[Able]:
        """Returns the workers that could take a unit of this stage of the job, with this one."""
        return []

    def unshared_stages(self, state: JobState) -> list[Stage]:
        """Returns the stages that only this worker serves, with the model that it trains."""
        return []
