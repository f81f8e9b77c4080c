"""TRL's convention: one call with a list for each argument and for each column of the data."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from rollq.pipeline.data.columns import plain_name, value_or_none
from rollq.pipeline.data.conversation import (
    Conversation,
    Prompt,
    conversation_of,
    with_system_prompt,
)
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.chats import completion_of
from rollq.pipeline.rewards.conventions.function import Function
from rollq.pipeline.rewards.interface import LoadedReward, Needs, Outcome, Rollout
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.schemas.sections.rewards import PythonReward

ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
# The argument with the instance of each episode's environment.
ENVIRONMENTS = "environments"


def load(function: Function, reward: PythonReward, inputs: Inputs) -> LoadedReward:
    def score(rollouts: Sequence[Rollout]) -> list[Outcome]:
        logged: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            logged[column] = list(values)

        def log_metric(name: str, value: Any) -> None:
            logged[name] = [value] * len(rollouts)

        prompts = [
            _in_format(conversation_of(inputs.job.data, rollout["data"]), reward, inputs)
            for rollout in rollouts
        ]
        arguments = shared_arguments(function, inputs, rollouts) | {
            "prompts": prompts,
            "completions": list(map(_completion, prompts, rollouts)),
            "completion_ids": [rollout["response_ids"] for rollout in rollouts],
            "log_extra": log_extra,
            "log_metric": log_metric,
        }
        if "environment" in rollouts[0]:
            arguments[ENVIRONMENTS] = [rollout["environment"] for rollout in rollouts]
        outcomes = outcomes_of(_call(function, arguments), len(rollouts))
        return [_with_logs(outcome, logged, index) for index, outcome in enumerate(outcomes)]

    episodes = inputs.job.episodes
    reads_environment = bool(episodes and episodes.class_name) and function.reads(ENVIRONMENTS)
    # Any other parameter must be a column.
    columns = function.required_beyond(ARGUMENTS | ({ENVIRONMENTS} if reads_environment else set()))
    needs = Needs(in_some_row=columns, calls="groups", reads_environment=reads_environment)
    return LoadedReward(score, needs)


def shared_arguments(
    function: Function, inputs: Inputs, rollouts: Sequence[Rollout]
) -> dict[str, Any]:
    """Returns `trainer_state` and each column, `Ground Truth` also as `ground_truth`."""
    columns = inputs.columns
    plain_names = set(map(plain_name, columns))
    as_parameters = [name for name in function.parameters if plain_name(name) in plain_names]
    arguments: dict[str, Any] = {
        name: [value_or_none(rollout["data"], name) for rollout in rollouts]
        for name in {*columns, *plain_names, *as_parameters}
    }
    arguments["trainer_state"] = SimpleNamespace(
        global_step=rollouts[0]["finished_steps"], max_steps=inputs.job.train.steps
    )
    return arguments


def _in_format(conversation: Conversation, reward: PythonReward, inputs: Inputs) -> Prompt:
    if reward.completion_format == "messages":
        return with_system_prompt(conversation.messages, inputs.job.data.system_prompt)
    return conversation.text if reward.completion_format == "text" else conversation.prompt


def _completion(prompt: Prompt, rollout: Rollout) -> Prompt:
    """Returns a response in its prompt's form, a string or a list of messages, as TRL does."""
    return rollout["response"] if isinstance(prompt, str) else completion_of(rollout)


def _call(function: Function, arguments: dict[str, Any]) -> Any:
    """Calls the function, and names the setting that helps if it expects the other format."""
    try:
        return function.call(arguments)
    except (TypeError, AttributeError) as error:
        got_text = isinstance(arguments["completions"][0], str)
        if ("str" if got_text else "list") not in str(error):
            raise
        got, other = ("strings", "messages") if got_text else ("lists of messages", "text")
        advice = f"Its completions are {got}: for {other}, set its completion_format to {other}"
        raise type(error)(f"{error}. {advice}").with_traceback(error.__traceback__) from None


def _with_logs(outcome: Outcome, logged: dict[str, list[Any]], index: int) -> Outcome:
    logs = {key: values[index] for key, values in logged.items() if index < len(values)}
    return outcome._replace(details=logs | (outcome.details or {}))
