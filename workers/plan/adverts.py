"""What workers say about themselves, and to each other."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from rollq.schemas.findings import Finding
from rollq.schemas.job import Stage
from rollq.schemas.sections.section import EngineName


class Member(BaseModel):
    """The part of a worker's advert that seldom changes, and that every other worker knows."""

    worker: str
    host: str = ""
    stages: list[Stage]
    # What it has that a stage of a job may require, such as "vllm".
    offers: list[str] = []
    default_engine: EngineName = "transformers"
    # The stages in which it is sick, and for now takes only units that have failed elsewhere.
    aside: list[Stage] = []

    @property
    def runs_policy(self) -> bool:
        """Whether any of the worker's stages needs the policy."""
        return self.stages != ["reward"]

    def serves(self, stage: Stage, requires: Mapping[Stage, Sequence[str]]) -> bool:
        """Returns whether the worker has what it takes for this stage of a job."""
        return stage in self.stages and set(requires.get(stage, ())) <= set(self.offers)


class Advert(Member):
    """What a worker says about itself at every tick. One whose advert runs out counts as gone."""

    pid: int = 0
    ranks: int = 1
    versions: dict[str, str] = {}
    # What it found at its start about driver, CUDA, kernels and vLLM. Empty without a GPU.
    gpu_findings: list[Finding] = []
    # Differs between two stores, whatever they are called on each machine.
    store_id: str = ""
    # The job whose optimiser it holds, the jobs that it has loaded, and the unit that it is on.
    held_job: str | None = None
    loaded_jobs: list[str] = []
    unit: str | None = None
    is_leaving: bool = False
    # The error that other workers did not meet, in each stage in which it has yet to succeed again.
    sick: dict[Stage, str] = {}
    # The latest reading of its system metrics.
    usage: dict[str, float] = {}


class Verdict(BaseModel):
    """Word to a worker that another has now done a unit at which it failed."""

    kind: Literal["verdict"] = "verdict"
    job_id: str
    stage: Stage
    cause: str
    # False if the other met the same trouble.
    is_sick: bool


class Drain(BaseModel):
    """Word to a worker that it is to finish its unit, hand its job back and exit."""

    kind: Literal["drain"] = "drain"


Notice = Verdict | Drain
