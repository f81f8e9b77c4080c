"""What a worker says about itself, once a second."""

from pydantic import BaseModel

from rollq.schemas.job import Stage
from rollq.schemas.sections.section import EngineName
from rollq.workers.plan.state import JobState


class Advert(BaseModel):
    worker: str
    stages: list[Stage]
    host: str = ""
    pid: int = 0
    ranks: int = 1
    has_vllm: bool = False
    default_engine: EngineName = "transformers"
    versions: dict[str, str] = {}
    # Differs between two stores, whatever they are called on each machine.
    store_id: str = ""
    # The job whose optimiser it holds, those whose models it holds, and the unit that it is on.
    held_job: str | None = None
    loaded_jobs: list[str] = []
    unit: str | None = None
    # Its latest system metrics.
    usage: dict[str, float] = {}
    expires: float = 0.0

    @property
    def runs_policy(self) -> bool:
        return self.stages != ["reward"]

    def serves(self, state: JobState, stage: Stage) -> bool:
        return stage in self.stages and (self.has_vllm or stage not in state.vllm_stages)
