"""The entries of a job file's `rewards` list."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from rollq.schemas.section import CodeReference, Dtype, EngineName, Section


class RewardBase(Section):
    name: str | None = Field(
        None, description="Labels its metrics and column. By default the type or function name."
    )
    weight: float = Field(1.0, description="Its factor in the sum that is the reward.")
    micro_batch_size: int = Field(
        16, ge=1, description="Rollouts a call. Halved when memory runs out."
    )
    timeout_seconds: float = Field(
        60.0, gt=0, le=86400, description="How long one call may take before it is killed."
    )


class MathReward(RewardBase):
    type: Literal["math"] = Field(description="1 if the final answer equals the gold, else 0.")
    answer_column: str = Field(
        "answer", description="The column with the gold. Only what follows its last `####` counts."
    )


class PythonReward(RewardBase):
    type: Literal["python"] = Field(description="Your function, in TRL's calling convention.")
    function: CodeReference = Field(
        description="`file.py:name`, or `module:name` for installed code."
    )
    include: list[str] = Field(
        [], description="Patterns of files beside `file.py` that it reads, such as `words/*.txt`."
    )


class ModelReward(RewardBase):
    type: Literal["model"] = Field(description="The output of a sequence classifier.")
    model: str = Field(min_length=1, description="A Hugging Face id or a folder.")
    revision: str | None = Field(None, description="On the hub. Pinned to a commit at submit.")
    engine: EngineName = Field("transformers", description="What runs it.")
    dtype: Literal["auto", Dtype] = Field(
        "auto", description="`auto` is the policy's `model.dtype`. Its head is always float32."
    )
    input: Literal["conversation", "response", "pair"] = Field(
        "conversation", description="What it reads."
    )
    label: str | int | None = Field(
        None, description="Which output, by name or position. Required if it has several."
    )
    output: Literal["logit", "probability"] = Field(
        "logit", description="A probability is a softmax over several labels, else a sigmoid."
    )
    max_tokens: int | None = Field(
        None,
        ge=4,
        description="A longer input loses its start, and is counted. By default the model's "
        "context.",
    )
    gpu_memory_utilization: float = Field(
        0.2, gt=0, le=1, description="The share of its GPU that vLLM takes."
    )


Reward = Annotated[MathReward | PythonReward | ModelReward, Field(discriminator="type")]


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    """One name for each reward, distinct and valid inside an MLflow metric name."""
    names: list[str] = []
    for reward in rewards:
        default = reward.function.rpartition(":")[2] if reward.type == "python" else reward.type
        wanted = (reward.name or default).replace("@", "_at_")
        stem = re.sub(r"[^\w-]+", "_", wanted)[:100]
        name, copy = stem, 1
        while name in names:
            copy += 1
            name = f"{stem}_{copy}"
        names.append(name)
    return names
