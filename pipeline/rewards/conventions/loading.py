"""Imports a user's reward, and finds which convention it follows."""

from pathlib import Path

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.conventions import openrlhf, swift, trl, verl
from rollq.pipeline.rewards.conventions.function import Function
from rollq.pipeline.rewards.interface import LoadedReward
from rollq.pipeline.system.user_code import load_object, share_with_children
from rollq.schemas.sections.rewards import PythonReward

CONVENTIONS = {
    "trl": trl.load,
    "verl": verl.load,
    "ms-swift": swift.load,
    "openrlhf": openrlhf.load,
}


def load_python_reward(inputs: Inputs, index: int, folder: Path | None = None) -> LoadedReward:
    """Loads a reward function from its own copy, or from the one in `folder`."""
    reward = inputs.job.rewards[index]
    assert isinstance(reward, PythonReward)
    folder = folder or inputs.reward_folder(index)
    share_with_children(reward.function, folder)
    function = Function(load_object(reward.function, folder), reward)
    convention = _guess(function, reward) if reward.convention == "auto" else reward.convention
    return CONVENTIONS[convention](function, reward, inputs)


def _guess(function: Function, reward: PythonReward) -> str:
    """Tells a function's convention from its parameters, its name and its class."""
    first_parameter = next(iter(function.parameters), None)
    if trl.ENVIRONMENTS in function.parameters:
        return "trl"
    if first_parameter == "queries" and "completions" not in function.parameters:
        return "openrlhf"
    if function.looks_like_swifts and not function.names_any(trl.ARGUMENTS - swift.ARGUMENTS):
        return "verl" if function.names_any(verl.RESPONSE_NAMES) else "ms-swift"
    if function.names_any(trl.ARGUMENTS):
        return "trl"
    is_verls = reward.function.endswith(":compute_score") or function.names_any(verl.RESPONSE_NAMES)
    return "verl" if is_verls else "trl"
