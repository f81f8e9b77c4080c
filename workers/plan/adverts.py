"""The advert by which a worker makes itself known to the others."""

from pydantic import BaseModel

from rollq.schemas.findings import Finding
from rollq.schemas.job import Stage
from rollq.schemas.sections.section import EngineName
from rollq.workers.plan.state import JobState


class Advert(BaseModel):
    """What a worker says about itself at every tick. One whose advert runs out counts as gone."""

    worker: str
    stages: list[Stage]
    host: str = ""
    pid: int = 0
    ranks: int = 1
    has_vllm: bool = False
    default_engine: EngineName = "transformers"
    versions: dict[str, str] = {}
    # What it found at its start about driver, CUDA, kernels and vLLM. Empty without a GPU.
    gpu_findings: list[Finding] = []
    # Differs between two stores, whatever they are called on each machine.
    store_id: str = ""
    # The job whose optimiser it holds, the jobs that it has loaded, and the unit that it is on.
    held_job: str | None = None
    loaded_jobs: list[str] = []
    unit: str | None = None
    # The latest reading of its system metrics.
    usage: dict[str, float] = {}
    expires: float = 0.0

    @property
    def runs_policy(self) -> bool:
        """Whether any of the worker's stages needs the policy."""
        return self.stages != ["reward"]

    def serves(self, state: JobState, stage: Stage) -> bool:
        """Returns whether the worker can run this stage of the job."""
        needs_vllm = stage in state.vllm_stages
        return stage in self.stages and (self.has_vllm or not needs_vllm)
