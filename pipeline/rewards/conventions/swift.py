"""ms-swift's convention: one call with the responses as strings, and the rest by keyword."""

from collections.abc import Sequence
from typing import Any

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.chats import whole_chat
from rollq.pipeline.rewards.conventions.function import Function
from rollq.pipeline.rewards.conventions.trl import shared_arguments
from rollq.pipeline.rewards.interface import LoadedReward, Needs, Rollout
from rollq.schemas.sections.rewards import PythonReward

ARGUMENTS = {
    "completions",
    "trainer_state",
    "messages",
    "response_token_ids",
    "finish_reason",
    "is_truncated",
    "prompt_id",
    "request_id",
    "rollout_infos",
}


def load(function: Function, reward: PythonReward, inputs: Inputs) -> LoadedReward:
    data = inputs.job.data

    def own_arguments(rollout: Rollout, index: int) -> dict[str, Any]:
        is_truncated = rollout["finish_reason"] == "length"
        prompt_id = f"prompt_{rollout['group']}"
        return {
            "messages": whole_chat(data, rollout),
            "response_token_ids": rollout["response_ids"],
            "finish_reason": "length" if is_truncated else "stop",
            "is_truncated": is_truncated,
            "prompt_id": prompt_id,
            "request_id": f"{prompt_id}_{index}",
            "rollout_infos": {},
        }

    def score(rollouts: Sequence[Rollout]) -> Any:
        rows = [own_arguments(rollout, index) for index, rollout in enumerate(rollouts)]
        arguments = shared_arguments(function, inputs, rollouts)
        arguments |= {name: [row[name] for row in rows] for name in rows[0]}
        return function.call(arguments, [row["messages"][-1]["content"] for row in rows])

    columns = function.required_beyond(ARGUMENTS, positional=1)
    return LoadedReward(score, Needs(in_some_row=columns, calls="groups"))
