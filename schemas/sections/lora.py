"""A job file's `lora` section."""

from typing import Self

from pydantic import Field, model_validator

from rollq.schemas.sections.section import Section

DEFAULT_RANK = 16


class LoraConfig(Section):
    rank: int | None = Field(None, ge=1, description=f"By default {DEFAULT_RANK}.")
    alpha: float | None = Field(
        None, gt=0, description="The adapter is scaled by `alpha` / `rank`. By default 2 * `rank`."
    )
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="Names of layers, such as `q_proj`. By default every linear layer but the "
        "output head.",
    )
    adapter: str | None = Field(
        None,
        min_length=1,
        description="A peft adapter to start from: a Hugging Face id or a folder. It brings its "
        "own rank, alpha and layers, and is part of the reference.",
    )

    @model_validator(mode="after")
    def _one_source_of_shape(self) -> Self:
        if self.adapter and (self.rank or self.alpha or self.target_modules):
            raise ValueError(
                "an adapter brings its own rank, alpha and target_modules. Remove them"
            )
        return self
