"""Copies a job's tools, environment or agent, and finds out what they offer."""

import contextlib
import filecmp
from collections.abc import Sequence
from pathlib import Path

from rollq.pipeline.episodes.process import Description, EnvironmentProcess
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.rewards.process import LoadInterrupted
from rollq.pipeline.system.code_copy import copy_code
from rollq.pipeline.system.user_code import find_copy
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.given import stored_code_for
from rollq.schemas.job import Job
from rollq.schemas.metrics import check_stop_rules
from rollq.schemas.sections.rewards import PythonReward


def gather_environment(inputs: Inputs, needs: Sequence[Needs]) -> Job:
    """Returns the job with its tools' schemas, its environment's reward, and those run beside it.

    `needs` are those of the job's rewards.
    """
    job = _with_rewards_in_episode(inputs.job, needs)
    if job.environment is None:
        return job
    folder = inputs.environment_folder
    include = job.environment.include
    for key, code_name in job.environment.code_names.items():
        _copy(code_name, include, key, folder)
        include = []
    for index, reward in enumerate(job.rewards):
        if reward.type == "python" and reward.in_episode:
            _copy(reward.function, reward.include, f"rewards.{index}.function", folder)

    description = _describe(Inputs(job, inputs.folder))
    fields = job.as_fields()
    fields["environment"]["tool_schemas"] = description.tool_schemas
    if job.episodes:
        fields["rewards"] += _own_reward(job, description)
    gathered = Job.model_validate(fields)
    check_stop_rules(gathered, is_environment_known=True)
    return gathered


def _with_rewards_in_episode(job: Job, needs: Sequence[Needs]) -> Job:
    """Has each reward function that reads the environment's instance run where that is."""
    has_instance = job.episodes and job.episodes.class_name
    fields = job.as_fields()
    for index, reward in enumerate(job.rewards):
        if has_instance and isinstance(reward, PythonReward) and needs[index].reads_environment:
            fields["rewards"][index]["in_episode"] = True
    return Job.model_validate(fields) if has_instance else job


def _copy(code_name: str, include: Sequence[str], key: str, folder: Path) -> None:
    """Copies one piece of code into the folder that all share, so that they share their modules."""
    copy_code(code_name, include, key, folder)
    source = Path(code_name.rpartition(":")[0])
    if source.suffix != ".py" or stored_code_for(key):
        return
    if not filecmp.cmp(source, folder / find_copy(source, folder), shallow=False):
        raise InputError(
            f"{key}: another file of the environment is called {source.name} too. Rename one."
        )


def _describe(inputs: Inputs) -> Description:
    with contextlib.closing(EnvironmentProcess(inputs)) as process:
        try:
            return process.describe()
        except (RollqError, LoadInterrupted) as error:
            raise InputError(str(error)) from None


def _own_reward(job: Job, description: Description) -> list[dict[str, str]]:
    """Returns the entry to add to the job's rewards for the environment's own, if one is due."""
    is_listed = any(reward.type == "environment" for reward in job.rewards)
    if description.gives_reward:
        return [] if is_listed else [{"type": "environment"}]
    is_wanted = job.eval is not None and job.eval.pass_reward == "environment"
    needs_one = job.algorithm.needs_rewards or job.data.skip_solved is not None
    if is_listed or is_wanted or (needs_one and not job.rewards):
        raise InputError(
            "environment.class: it gives no reward, as it has neither `get_reward` nor `step`. Add "
            "one of them, or score its episodes with other `rewards`."
        )
    return []
