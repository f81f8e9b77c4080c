"""The entries of a job file's `rewards` list."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from rollq.schemas.sections.code_reward import CodeReward
from rollq.schemas.sections.remote_rewards import HttpReward, JudgeReward
from rollq.schemas.sections.reward_base import Pattern, RewardBase, WithReferenceAnswer
from rollq.schemas.sections.section import CodeName, Dtype, EngineName


class MathReward(WithReferenceAnswer):
    """A reward that checks a mathematical answer."""

    type: Literal["math"] = Field(
        description="`math` scores 1 if the response's final answer is mathematically equal to "
        "the reference answer, else 0.",
    )


class ExactReward(WithReferenceAnswer):
    """A reward for an exact match with the reference answer."""

    type: Literal["exact"] = Field(
        description="`exact` scores 1 if the response's answer is the same text as the reference "
        "answer, apart from white space, else 0.",
    )
    extract: Pattern | None = Field(
        None,
        description="A regular expression that extracts the answer from the response: its last "
        "match, or that match's first group. By default the answer is the whole response.",
    )
    ignore_case: bool = Field(
        False,
        description="Whether the answer is compared with the reference answer regardless of case, "
        "so that `Paris` equals `paris`.",
    )


class RegexReward(RewardBase):
    """A reward for matching a regular expression."""

    type: Literal["regex"] = Field(
        description="`regex` scores 1 if the response matches the regular expression in "
        "`pattern`, else 0.",
    )
    pattern: Pattern = Field(
        description="The regular expression that the response must match, in Python's syntax. `.` "
        "matches a line break too.",
    )
    whole: bool = Field(
        False,
        description="Whether `pattern` must match the whole response, less the white space at its "
        "ends. If false, a match anywhere in the response counts.",
    )


class FormatReward(RewardBase):
    """A reward for a response in tags, such as `<think>…</think>` and then an answer."""

    type: Literal["format"] = Field(
        description="`format` scores 1 if the response has each of `tags` once, in order and "
        "around some text, else 0. Nothing may come before or between the tags. An answer must "
        "follow a last `think` tag, and nothing may follow any other last tag.",
    )
    tags: list[Annotated[str, Field(pattern=r"^[^<>/\s]+$")]] = Field(
        ["think"],
        min_length=1,
        description="The names of the tags that the response must open and close, in order, such "
        "as `[think, answer]`.",
    )


class LengthReward(RewardBase):
    """A penalty for long responses."""

    type: Literal["length"] = Field(
        description="`length` is a length penalty, whose score falls linearly from 0 at "
        "`free_tokens` to -1 at `max_tokens`.",
    )
    free_tokens: int = Field(
        0,
        ge=0,
        description="The response length in tokens up to which there is no length penalty, and "
        "the score is 0.",
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="The response length in tokens from which the length penalty is full, and the "
        "score is -1. By default `generate.max_new_tokens`.",
    )


class RepetitionReward(RewardBase):
    """A penalty for responses that repeat themselves."""

    type: Literal["repetition"] = Field(
        description="`repetition` is a penalty from 0 to -1: minus the share of the response's "
        "n-grams that repeat an earlier one.",
    )
    ngram: int = Field(
        4, ge=1, description="The length in tokens of the n-grams whose repetition is penalised."
    )


class PythonReward(WithReferenceAnswer):
    """A reward function of your own."""

    type: Literal["python"] = Field(
        description="`python` scores with your own reward function, as written for TRL, verl, "
        "ms-swift or OpenRLHF."
    )
    function: CodeName = Field(
        description="Your reward function or class: `file.py:name`, or `module:name` for installed "
        "code."
    )
    convention: Literal["auto", "trl", "verl", "ms-swift", "openrlhf"] = Field(
        "auto",
        description="The framework whose way of calling a reward function yours was written for. "
        "`auto` goes by its parameters, its name and its class.",
    )
    completion_format: Literal["auto", "text", "messages"] = Field(
        "auto",
        description="The form in which a function of TRL's convention gets each prompt and "
        "completion: `text` is a string, and `messages` a list of chat messages. `auto` is the "
        "form of the row's prompt.",
    )
    concurrency: int | None = Field(
        None,
        ge=1,
        le=256,
        description="The most calls of the reward function that one worker runs at once, each "
        "with its own time limit. By default 8 for a function that is called for each rollout, as "
        "verl's and OpenRLHF's are, 16 if it is `async` too, and else 1.",
    )
    in_episode: bool = Field(
        False,
        description="Whether the reward function is called at the end of each episode, in its "
        "process, and so gets the live instance in `environments`. It is turned on at submit for "
        "a function that names `environments`.",
    )
    kwargs: dict[str, JsonValue] = Field(
        {},
        description="More keyword arguments for every call of the reward function. A class gets "
        "those that its `__call__` does not name when it is made, also as the attributes of "
        "ms-swift's `args`.",
    )
    include: list[str] = Field(
        [],
        description="Glob patterns of the files beside the reward's `file.py` that it reads, such "
        "as `words/*.txt`. They are copied with it at submit.",
    )


class ModelReward(RewardBase):
    """A reward model: a sequence classifier that scores each response."""

    type: Literal["model"] = Field(
        description="`model` scores each response with a reward model, which is a sequence "
        "classifier.",
    )
    model: str = Field(
        min_length=1, description="The reward model: a Hugging Face id, or a local folder."
    )
    revision: str | None = Field(
        None,
        description="The reward model's branch, tag or commit on the Hugging Face hub. It is "
        "pinned to a commit at submit.",
    )
    store_weights: bool = Field(
        False,
        description="Copies the weights of a reward model on the Hugging Face hub into the store "
        "at submit, for workers that cannot reach the hub (offline nodes).",
    )
    engine: EngineName = Field(
        "transformers", description="The inference engine that runs the reward model."
    )
    dtype: Literal["auto", Dtype] = Field(
        "auto",
        description="The precision in which the reward model runs. `auto` is the policy's "
        "`model.dtype`. The reward model's head is always float32.",
    )
    input: Literal["conversation", "response", "pair"] = Field(
        "conversation",
        description="What the reward model reads. `conversation` is prompt and response together, "
        "in its chat template if it has one. `response` is the response alone, and `pair` is the "
        "two as a text pair, as for a cross-encoder.",
    )
    label: str | int | None = Field(
        None,
        description="The reward model's output label that gives the score, by name or by position "
        "from 0. It is required if the model has several labels.",
    )
    output: Literal["logit", "probability"] = Field(
        "logit",
        description="The form of the reward model's score. `logit` is its raw output, and "
        "`probability` is a softmax over several labels, or the sigmoid of a single one.",
    )
    max_tokens: int | None = Field(
        None,
        ge=4,
        description="The most tokens that the reward model reads. A longer input loses its start, "
        "and counts in `reward/NAME/truncated_fraction`. By default the reward model's context "
        "length.",
    )
    gpu_memory_utilization: float = Field(
        0.2,
        gt=0,
        le=1,
        description="The share of its GPU's memory, from 0 to 1, that vLLM takes for the reward "
        "model.",
    )


class EnvironmentReward(RewardBase):
    """The reward that an episode's environment or agent gives."""

    type: Literal["environment"] = Field(
        description="`environment` is what `get_reward` or the agent returns, or the sum of what "
        "`step` returns. It is added at submit, so list it only to give it a weight or a place.",
    )


Reward = Annotated[
    MathReward
    | PythonReward
    | ModelReward
    | ExactReward
    | RegexReward
    | FormatReward
    | LengthReward
    | RepetitionReward
    | HttpReward
    | JudgeReward
    | CodeReward
    | EnvironmentReward,
    Field(discriminator="type"),
]


def is_scored_in_episode(reward: Reward) -> bool:
    """Tells whether a reward's score comes with the episode, and not from the reward stage."""
    return reward.type == "environment" or (reward.type == "python" and reward.in_episode)


def as_metric_name(text: str) -> str:
    """Rewrites any text so that it is valid as one part of an MLflow metric name."""
    return re.sub(r"[^\w-]+", "_", text.replace("@", "_at_"))[:100]


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    """Returns a name for each reward that is distinct, and valid inside an MLflow metric name."""
    names: list[str] = []
    for reward in rewards:
        stem = as_metric_name(reward.name or _default_name(reward))
        name = stem
        number = 1
        while name in names:
            number += 1
            name = f"{stem}_{number}"
        names.append(name)
    return names


def _default_name(reward: Reward) -> str:
    if reward.type == "python":
        _, _, function_name = reward.function.rpartition(":")
        return function_name
    return reward.type
