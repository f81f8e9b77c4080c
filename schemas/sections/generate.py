"""A job file's `generate` section."""

from typing import Annotated, Literal

from pydantic import Field

from rollq.schemas.sections.section import EngineName, Section, Text

# About the most that a batch has, unless `prompts_per_batch` is set.
ROLLOUTS_PER_BATCH = 128


class GenerateConfig(Section):
    """How responses (completions) are sampled from the policy."""

    engine: Literal["auto", EngineName] = Field(
        "auto",
        description="The inference engine that samples the responses. `auto` is vLLM if a worker "
        "that serves generate has vLLM and a GPU, else transformers.",
    )
    rollouts_per_prompt: int = Field(
        8,
        ge=1,
        description="Responses sampled for each prompt: the group size, or number of generations.",
    )
    max_new_tokens: int = Field(
        256,
        ge=1,
        description="The most tokens in a response (the maximum completion length). A longer "
        "response is cut off.",
    )
    temperature: float = Field(
        1.0,
        gt=0,
        description="The sampling temperature. It divides the logits in sampling, and in every "
        "log-prob that is used for training.",
    )
    top_k: int = Field(
        0,
        ge=0,
        description="Sample each token from only this many of the likeliest tokens. 0 turns top-k "
        "sampling off.",
    )
    top_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Sample each token from the fewest likeliest tokens whose probabilities add "
        "up to this (nucleus sampling). 1 turns it off.",
    )
    stop: list[Text] = Field(
        [],
        description="Stop strings. A response ends at an EOS token, or with the token that "
        "completes one of these strings.",
    )
    prompts_per_batch: int | None = Field(
        None,
        ge=1,
        description="Prompts in a batch, which is the part of a step that one worker takes at a "
        f"time. By default a step is split evenly into batches of about {ROLLOUTS_PER_BATCH} "
        "rollouts at most.",
    )
    micro_batch_size: int = Field(
        128,
        ge=1,
        description="The most responses that the engine decodes together. It is halved when "
        "memory runs out.",
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        description="The number of GPUs over which vLLM splits the model. Above 1 it needs "
        "`engine: vllm`.",
    )
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = Field(
        "auto",
        description="The share of each GPU's memory, from 0 to 1, that vLLM takes while it is "
        "awake to sample. `auto` is what the model and the cache of `micro_batch_size` responses "
        "need, as far as the GPU has room.",
    )
