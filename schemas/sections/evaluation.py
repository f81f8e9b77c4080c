"""A job file's `eval` section."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from rollq.schemas.sections.section import Section

# The keys that an evaluation takes from `generate`, unless `eval` has them too.
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "max_new_tokens")


class EvalConfig(Section):
    """The evaluation (validation) of the policy on held-out prompts."""

    every: int = Field(
        20,
        ge=1,
        description="Steps between evaluations. There is also one before the first step, and one "
        "after the last.",
    )
    prompts: int | None = Field(
        None,
        ge=1,
        description="Evaluate on only this many held-out prompts, from the first on, and evenly "
        "from any named sets. By default on all.",
    )
    rollouts_per_prompt: int = Field(
        1, ge=1, description="Responses sampled for each held-out prompt in an evaluation."
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens in a response during evaluation. By default "
        "`generate.max_new_tokens`.",
    )
    temperature: float | None = Field(
        None,
        ge=0,
        description="The sampling temperature during evaluation. 0 is greedy decoding. By default "
        "`generate.temperature`.",
    )
    top_k: int | None = Field(
        None,
        ge=0,
        description="During evaluation, sample each token from only this many of the likeliest "
        "tokens. 0 turns top-k sampling off. By default `generate.top_k`.",
    )
    top_p: float | None = Field(
        None,
        gt=0,
        le=1,
        description="During evaluation, sample each token from the fewest likeliest tokens whose "
        "probabilities add up to this. 1 turns it off. By default `generate.top_p`.",
    )
    pass_at: list[PositiveInt] | None = Field(
        None,
        description="The values of k for which pass@k is logged. By default "
        "`eval.rollouts_per_prompt` and the powers of 2 below it.",
    )
    pass_reward: str | None = Field(
        None,
        description="The name of the reward whose score decides whether a response passes, for "
        "pass@k, pass rates and `data.skip_solved`. By default the job's first reward, or in a mix "
        "the first whose `when` fits the row.",
    )
    pass_threshold: float = Field(
        1.0,
        description="The lowest score of `pass_reward` with which a response passes, for pass@k.",
    )

    @model_validator(mode="after")
    def _check_for_enough_rollouts(self) -> Self:
        largest = max(self.ks, default=0)
        if largest > self.rollouts_per_prompt:
            raise ValueError(
                f"pass@{largest} needs that many responses to each prompt. Raise "
                "eval.rollouts_per_prompt, or lower eval.pass_at"
            )
        return self

    @property
    def ks(self) -> list[int]:
        """The k of each pass@k that is logged, in rising order."""
        if self.pass_at is not None:
            return sorted(set(self.pass_at))
        count = self.rollouts_per_prompt
        powers_of_two = [2**power for power in range(count.bit_length())]
        return sorted({count, *powers_of_two})
