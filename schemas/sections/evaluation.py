"""A job file's `eval` section."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from rollq.schemas.sections.section import Section


class EvalConfig(Section):
    every: int = Field(20, ge=1, description="Steps between evaluations.")
    prompts: int | None = Field(
        None, ge=1, description="Use only so many rows, from the first. By default all."
    )
    rollouts_per_prompt: int = Field(1, ge=1, description="Responses sampled for each prompt.")
    max_new_tokens: int | None = Field(None, ge=1, description="By default as in `generate`.")
    temperature: float | None = Field(None, ge=0, description="Likewise. 0 is greedy.")
    top_k: int | None = Field(None, ge=0, description="Likewise.")
    top_p: float | None = Field(None, gt=0, le=1, description="Likewise.")
    pass_at: list[PositiveInt] | None = Field(
        None,
        description="The k of each pass@k. By default `rollouts_per_prompt` and the powers of 2 "
        "below it.",
    )
    pass_reward: str | None = Field(
        None, description="The reward whose score decides a pass. By default the first."
    )
    pass_threshold: float = Field(1.0, description="The lowest score that passes.")

    @model_validator(mode="after")
    def _enough_rollouts(self) -> Self:
        if (largest := max(self.ks, default=0)) > self.rollouts_per_prompt:
            raise ValueError(
                f"pass@{largest} needs that many responses to each prompt. Raise "
                "eval.rollouts_per_prompt, or lower eval.pass_at"
            )
        return self

    @property
    def ks(self) -> list[int]:
        count = self.rollouts_per_prompt
        default = [count, *(2**power for power in range(count.bit_length()))]
        return sorted(set(default if self.pass_at is None else self.pass_at))
