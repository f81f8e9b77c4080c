"""A reward as a function from rollouts to scores, and how a user's function becomes one."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

from rollq.pipeline.data.conversation import without_answer
from rollq.pipeline.user_code import load_object
from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state")


class Rollout(TypedDict):
    finished_steps: int
    data: dict[str, Any]
    response: str
    response_ids: list[int]


class LoadedReward(NamedTuple):
    function: Callable[[Sequence[Rollout]], Any]
    required_columns: Sequence[str] = ()
    # The tokens that a reward model reads of a rollout, and whether it had to leave out more.
    measure: Callable[[Rollout], tuple[int, bool]] = lambda rollout: (0, False)


def load_python_reward(
    job: Job, reference: str, folder: Path, columns: Sequence[str]
) -> LoadedReward:
    function = load_object(reference, folder)
    if not callable(function) or inspect.isclass(function):
        raise RollqError(f"{reference} is not a function. Name one that returns a list of scores.")
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    # One loop for all calls, as an async client stays bound to the loop that first used it.
    loop = asyncio.new_event_loop()

    def call(rollouts: Sequence[Rollout]) -> Any:
        offered = _trl_arguments(job, rollouts, columns)
        result = function(**{k: v for k, v in offered.items() if takes_any or k in named})
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    required = [name for name, p in named.items() if p.default is p.empty]
    return LoadedReward(call, [name for name in required if name not in TRL_ARGUMENTS])


def _trl_arguments(
    job: Job, rollouts: Sequence[Rollout], columns: Sequence[str]
) -> Mapping[str, Any]:
    prompts = [without_answer(rollout["data"][job.data.prompt_column]) for rollout in rollouts]
    return {
        **{column: [rollout["data"].get(column) for rollout in rollouts] for column in columns},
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
    }
