"""A job file's `stop` and `mute` lists."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rollq.schemas.sections.section import Section

Symptom = Literal["equal_rewards", "truncated", "entropy_collapse", "kl_growth", "sampler_gap"]


class StopRule(Section):
    metric: str = Field(description="Any metric of a step or of an evaluation.")
    above: float | None = Field(None, description="The rule holds while it is above this.")
    below: float | None = Field(None, description="Or while it is below this.")
    in_a_row: int = Field(
        1, ge=1, description="For how many steps, or evaluations, the rule must hold."
    )
    action: Literal["finish", "pause"] = Field(
        "finish", description="`finish` ends the job as succeeded, after a last evaluation."
    )

    @model_validator(mode="after")
    def _has_one_bound(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("give either above or below. For both, write two rules")
        return self

    def holds(self, value: float) -> bool:
        return value > self.above if self.above is not None else value < (self.below or 0)

    def __str__(self) -> str:
        bound = f"above {self.above:g}" if self.above is not None else f"below {self.below:g}"
        return f"{self.metric} was {bound}" + f" {self.in_a_row} times in a row" * (
            self.in_a_row > 1
        )
