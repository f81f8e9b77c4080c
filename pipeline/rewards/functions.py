"""The `python` reward: a user's function, called as TRL or verl would call it."""

import asyncio
import functools
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from rollq.pipeline.data.columns import plain_name, value_at, value_or_none
from rollq.pipeline.data.conversation import prompt_of
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import LoadedReward, Needs, Outcome, Rollout
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.pipeline.system.user_code import load_object
from rollq.schemas.errors import RollqError
from rollq.schemas.sections.rewards import PythonReward

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state"}
TRL_ARGUMENTS |= {"log_extra", "log_metric"}
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
# What verl's own scorers call the response.
VERL_ALIASES = {"model_output", "predict_str"}


def load_python_reward(inputs: Inputs, index: int) -> LoadedReward:
    function = _Function(inputs, index)
    if not function.is_verl:
        return LoadedReward(function.as_trl, Needs(in_some_row=function.lacks(TRL_ARGUMENTS)))
    plurals = {f"{name}s" for name in VERL_ARGUMENTS}
    in_batches = "solution_strs" in function.named
    if lacking := function.lacks(plurals if in_batches else {*VERL_ARGUMENTS, *VERL_ALIASES}):
        raise RollqError(
            f"it takes '{lacking[0]}', but verl's arguments are {', '.join(VERL_ARGUMENTS)}. Give "
            "it in the reward's `kwargs`, or set its `convention` to trl."
        )
    call = function.as_verl_in_batches if in_batches else function.as_verl
    takes_gold = bool({"ground_truth", "ground_truths"} & set(function.named))
    return LoadedReward(call, Needs(gold=takes_gold or not function.named))


class _Function:
    def __init__(self, inputs: Inputs, index: int) -> None:
        reward = inputs.job.rewards[index]
        assert isinstance(reward, PythonReward)
        self._inputs, self._reward = inputs, reward
        self._function = function = load_object(reward.function, inputs.reward_folder(index))
        if not callable(function) or inspect.isclass(function):
            raise RollqError(
                f"{reward.function} is not a function. Name one, or an instance of a class with "
                "__call__."
            )
        parameters = inspect.signature(function).parameters.values()
        variable = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        self.named = {p.name: p for p in parameters if p.kind not in variable}
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        if not self._takes_any and (unknown := sorted(set(reward.kwargs) - set(self.named))):
            raise RollqError(f"it does not take '{unknown[0]}'. Remove that from `kwargs`.")
        # One loop for all calls, as an async client stays bound to the loop that first used it.
        self._loop = asyncio.new_event_loop()

    @property
    def is_verl(self) -> bool:
        if self._reward.convention != "auto":
            return self._reward.convention == "verl"
        by_parameter = {"solution_str", "solution_strs", *VERL_ALIASES} & set(self.named)
        by_name = self._reward.function.endswith(":compute_score")
        return bool(by_parameter or by_name) and not TRL_ARGUMENTS & set(self.named)

    def lacks(self, offered: set[str]) -> list[str]:
        required = [name for name, p in self.named.items() if p.default is p.empty]
        return [name for name in required if name not in {*offered, *self._reward.kwargs}]

    def as_trl(self, rollouts: Sequence[Rollout]) -> list[Outcome]:
        job, logged = self._inputs.job, dict[str, Sequence[Any]]()
        prompts = [prompt_of(job.data, rollout["data"]) for rollout in rollouts]
        arguments = {
            **{name: [value_or_none(r["data"], name) for r in rollouts] for name in self._columns},
            "prompts": prompts,
            "completions": [
                r["response"]
                if isinstance(prompt, str)
                else [{"role": "assistant", "content": r["response"]}]
                for prompt, r in zip(prompts, rollouts, strict=True)
            ],
            "completion_ids": [rollout["response_ids"] for rollout in rollouts],
            "trainer_state": SimpleNamespace(
                global_step=rollouts[0]["finished_steps"], max_steps=job.train.steps
            ),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
            "log_metric": lambda name, value: logged.update({name: [value] * len(rollouts)}),
        }
        return [
            outcome._replace(
                details={key: row[place] for key, row in logged.items() if place < len(row)}
                | (outcome.details or {})
            )
            for place, outcome in enumerate(outcomes_of(self._call([arguments])[0], len(rollouts)))
        ]

    def as_verl(self, rollouts: Sequence[Rollout]) -> list[Any]:
        calls = list(map(self._verl_arguments, rollouts))
        aliases = VERL_ALIASES & set(self.named)
        return self._call([call | dict.fromkeys(aliases, call["solution_str"]) for call in calls])

    def as_verl_in_batches(self, rollouts: Sequence[Rollout]) -> Any:
        rows = list(map(self._verl_arguments, rollouts))
        return self._call([{f"{name}s": [row[name] for row in rows] for name in VERL_ARGUMENTS}])[0]

    def _verl_arguments(self, rollout: Rollout) -> dict[str, Any]:
        row, column = rollout["data"], self._reward.answer_column
        return {
            "data_source": value_or_none(row, "data_source"),
            "solution_str": rollout["response"],
            "ground_truth": value_at(row, column) if column else None,
            "extra_info": value_or_none(row, "extra_info") or {},
        }

    @functools.cached_property
    def _columns(self) -> set[str]:
        """Each under its own name, and as `Ground Truth` would be written in Python."""
        columns = self._inputs.columns
        plain = set(map(plain_name, columns))
        return {*columns, *plain, *(name for name in self.named if plain_name(name) in plain)}

    def _call(self, calls: Sequence[Mapping[str, Any]]) -> list[Any]:
        """If it is async, all at once."""
        results = [
            self._function(
                **{k: v for k, v in call.items() if self._takes_any or k in self.named}
                | self._reward.kwargs
            )
            for call in calls
        ]

        async def settle(result: Any) -> Any:
            return await result if inspect.isawaitable(result) else result

        async def settle_all() -> list[Any]:
            return await asyncio.gather(*map(settle, results), return_exceptions=True)

        if any(map(inspect.isawaitable, results)):
            results = self._loop.run_until_complete(settle_all())
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        return results
