"""Calls a user's function as TRL or verl would call it, for the `python` reward."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rollq.pipeline.data.columns import plain_name, value_at, value_or_none
from rollq.pipeline.data.conversation import Prompt, prompt_of
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import LoadedReward, Needs, Outcome, Rollout
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.pipeline.system.user_code import load_object
from rollq.schemas.errors import RollqError
from rollq.schemas.sections.rewards import PythonReward

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

TRL_ARGUMENTS = {
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
}
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = {f"{name}s" for name in VERL_ARGUMENTS}
# What verl's own scorers call the response.
VERL_ALIASES = {"model_output", "predict_str"}


def load_python_reward(inputs: Inputs, index: int) -> LoadedReward:
    """Imports the user's function, and finds from its parameters how to call it."""
    function = _Function(inputs, index)
    if not function.is_verl:
        # Any other parameter must be a column.
        columns = function.required_beyond(TRL_ARGUMENTS)
        return LoadedReward(function.call_as_trl, Needs(in_some_row=columns))

    in_batches = "solution_strs" in function.parameters
    offered = VERL_BATCH_ARGUMENTS if in_batches else {*VERL_ARGUMENTS, *VERL_ALIASES}
    lacking = function.required_beyond(offered)
    if lacking:
        raise RollqError(
            f"it takes '{lacking[0]}', but verl's arguments are {', '.join(VERL_ARGUMENTS)}. Give "
            "it in the reward's `kwargs`, or set its `convention` to trl."
        )
    call = function.call_as_verl_in_batches if in_batches else function.call_as_verl
    # One that takes only **kwargs may read it too.
    reads_answer = function.names_any({"ground_truth", "ground_truths"}) or not function.parameters
    return LoadedReward(call, Needs(reference_answer=reads_answer))


class _Function:
    """A user's reward function, with a way to call it for each convention."""

    def __init__(self, inputs: Inputs, index: int) -> None:
        reward = inputs.job.rewards[index]
        assert isinstance(reward, PythonReward)
        self._inputs = inputs
        self._reward = reward
        function = load_object(reward.function, inputs.reward_folder(index))
        if not callable(function) or inspect.isclass(function):
            raise RollqError(
                f"{reward.function} is not a function. Name one, or an instance of a class with "
                "__call__."
            )
        self._function = function
        # Its parameters by name, without *args and **kwargs.
        self.parameters: dict[str, inspect.Parameter] = {}
        self._takes_any_keyword = False
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind == parameter.VAR_KEYWORD:
                self._takes_any_keyword = True
            elif parameter.kind != parameter.VAR_POSITIONAL:
                self.parameters[parameter.name] = parameter
        unknown = sorted(name for name in reward.kwargs if not self._takes(name))
        if unknown:
            raise RollqError(f"it does not take '{unknown[0]}'. Remove that from `kwargs`.")

    @property
    def is_verl(self) -> bool:
        """Whether it follows verl's convention, and not TRL's."""
        if self._reward.convention != "auto":
            return self._reward.convention == "verl"
        if self.names_any(TRL_ARGUMENTS):
            return False
        has_verls_name = self._reward.function.endswith(":compute_score")
        return has_verls_name or self.names_any({"solution_str", "solution_strs", *VERL_ALIASES})

    def names_any(self, names: set[str]) -> bool:
        """Tells whether it has a parameter with one of these names."""
        return not names.isdisjoint(self.parameters)

    def required_beyond(self, offered: set[str]) -> list[str]:
        """Lists its parameters without a default that neither `offered` nor `kwargs` fills."""
        given = {*offered, *self._reward.kwargs}
        return [
            name
            for name, parameter in self.parameters.items()
            if parameter.default is parameter.empty and name not in given
        ]

    def call_as_trl(self, rollouts: Sequence[Rollout]) -> list[Outcome]:
        """Calls it once with a list for each argument. What it logs becomes outcomes' details."""
        logged: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            logged[column] = list(values)

        def log_metric(name: str, value: Any) -> None:
            logged[name] = [value] * len(rollouts)

        loggers = {"log_extra": log_extra, "log_metric": log_metric}
        (result,) = self._call([self._trl_arguments(rollouts) | loggers])
        outcomes = []
        for index, outcome in enumerate(outcomes_of(result, len(rollouts))):
            its_logs = {key: values[index] for key, values in logged.items() if index < len(values)}
            outcomes.append(outcome._replace(details=its_logs | (outcome.details or {})))
        return outcomes

    def call_as_verl(self, rollouts: Sequence[Rollout]) -> list[Any]:
        """Calls it once for each rollout."""
        calls = list(map(self._verl_arguments, rollouts))
        aliases = VERL_ALIASES & set(self.parameters)
        for arguments in calls:
            for alias in aliases:
                arguments[alias] = arguments["solution_str"]
        return self._call(calls)

    def call_as_verl_in_batches(self, rollouts: Sequence[Rollout]) -> Any:
        """Calls it once with a list for each argument, whose name is then a plural."""
        rows = list(map(self._verl_arguments, rollouts))
        arguments = {f"{name}s": [row[name] for row in rows] for name in VERL_ARGUMENTS}
        (result,) = self._call([arguments])
        return result

    def _trl_arguments(self, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        job = self._inputs.job
        rows = [rollout["data"] for rollout in rollouts]
        prompts = [prompt_of(job.data, row) for row in rows]
        columns = {name: [value_or_none(row, name) for row in rows] for name in self._column_names}
        return {
            **columns,
            "prompts": prompts,
            "completions": [
                _completion(prompt, rollout["response"])
                for prompt, rollout in zip(prompts, rollouts, strict=True)
            ],
            "completion_ids": [rollout["response_ids"] for rollout in rollouts],
            "trainer_state": SimpleNamespace(
                global_step=rollouts[0]["finished_steps"], max_steps=job.train.steps
            ),
        }

    def _verl_arguments(self, rollout: Rollout) -> dict[str, Any]:
        row = rollout["data"]
        answer_column = self._reward.answer_column
        return {
            "data_source": value_or_none(row, "data_source"),
            "solution_str": rollout["response"],
            "ground_truth": value_at(row, answer_column) if answer_column else None,
            "extra_info": value_or_none(row, "extra_info") or {},
        }

    @functools.cached_property
    def _column_names(self) -> set[str]:
        """The names under which columns are passed: `Ground Truth` also as `ground_truth`."""
        columns = self._inputs.columns
        plain_names = set(map(plain_name, columns))
        as_parameters = [name for name in self.parameters if plain_name(name) in plain_names]
        return {*columns, *plain_names, *as_parameters}

    def _takes(self, name: str) -> bool:
        return self._takes_any_keyword or name in self.parameters

    def _call(self, calls: Sequence[Mapping[str, Any]]) -> list[Any]:
        """Calls the function with each set of arguments. The calls of an async one run at once."""
        results = []
        for arguments in calls:
            taken = {name: value for name, value in arguments.items() if self._takes(name)}
            results.append(self._function(**(taken | self._reward.kwargs)))
        if any(map(inspect.isawaitable, results)):
            results = self._loop.run_until_complete(_await_all(results))
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    @functools.cached_property
    def _loop(self) -> "AbstractEventLoop":
        """One loop for all calls, as an async client stays bound to the loop that first used it."""
        import asyncio  # Most rewards never need it, and it slows the start of their process.

        return asyncio.new_event_loop()


def _completion(prompt: Prompt, response: str) -> Prompt:
    """Returns a response in its prompt's form, a string or a list of messages, as TRL does."""
    if isinstance(prompt, str):
        return response
    return [{"role": "assistant", "content": response}]


async def _await_all(results: list[Any]) -> list[Any]:
    """Awaits those results that are awaitable. One that raises gives its exception."""
    import asyncio

    async def settle(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(settle, results), return_exceptions=True)
