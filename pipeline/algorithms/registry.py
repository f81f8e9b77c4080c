"""Finds the algorithm that a job names."""

from rollq.pipeline.algorithms.algorithm import Algorithm
from rollq.pipeline.algorithms.distill import Distill
from rollq.pipeline.algorithms.grpo import Grpo
from rollq.pipeline.algorithms.online_dpo import OnlineDpo
from rollq.pipeline.algorithms.ppo import Ppo
from rollq.pipeline.algorithms.sft import Sft
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.user_code import load_object
from rollq.schemas.errors import InputError, describe
from rollq.schemas.sections.algorithms.distill import DistillConfig
from rollq.schemas.sections.algorithms.grpo import GrpoConfig
from rollq.schemas.sections.algorithms.online_dpo import OnlineDpoConfig
from rollq.schemas.sections.algorithms.ppo import PpoConfig
from rollq.schemas.sections.algorithms.sft import SftConfig

ALGORITHMS: dict[type, type[Algorithm]] = {
    GrpoConfig: Grpo,
    PpoConfig: Ppo,
    OnlineDpoConfig: OnlineDpo,
    DistillConfig: Distill,
    SftConfig: Sft,
}


def load_algorithm(inputs: Inputs) -> Algorithm:
    """Makes the job's algorithm: a built-in one, or the user's own class."""
    job = inputs.job
    built_in = ALGORITHMS.get(type(job.algorithm))
    if built_in:
        return built_in(job)
    try:
        own = load_object(job.algorithm.type, inputs.algorithm_folder)
        if not (isinstance(own, type) and issubclass(own, Algorithm)):
            raise InputError("name a subclass of rollq.Grpo or rollq.Algorithm.")
        compares_rollouts = _keeps_grpos_advantages(own) and not job.has_token_advantages
        if compares_rollouts and job.generate.rollouts_per_prompt < 2:
            raise InputError("it compares rollouts. Set generate.rollouts_per_prompt to 2 or more.")
        return own(job)
    except Exception as error:
        raise InputError(f"algorithm.type: cannot use it: {describe(error)}") from None


def _keeps_grpos_advantages(own: type[Algorithm]) -> bool:
    """Whether a class is a `Grpo` that overrides neither of the methods that set advantages."""
    return (
        issubclass(own, Grpo) and own.advantages == Grpo.advantages and own.prepare == Grpo.prepare
    )
