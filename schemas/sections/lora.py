"""A job file's `lora` section."""

from typing import Self

from pydantic import Field, model_validator

from rollq.schemas.sections.section import Section

DEFAULT_RANK = 16


class LoraConfig(Section):
    """The LoRA adapter that is trained in place of the model's own weights."""

    rank: int | None = Field(
        None,
        ge=1,
        description=f"The rank r of the LoRA adapter's matrices. By default {DEFAULT_RANK}.",
    )
    alpha: float | None = Field(
        None,
        gt=0,
        description="The LoRA alpha: the adapter's output is scaled by `alpha` / `rank`. By "
        "default 2 * `rank`.",
    )
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="The names of the layers that get a LoRA adapter, such as `q_proj`. By "
        "default every linear layer of the text model but the output head, and on a mixture of "
        "experts only those of attention.",
    )
    adapter: str | None = Field(
        None,
        min_length=1,
        description="A peft adapter to start from: a Hugging Face id or a folder. It brings its "
        "own rank, alpha and target modules, and is part of the reference model.",
    )

    @model_validator(mode="after")
    def _check_that_an_adapter_keeps_its_shape(self) -> Self:
        if self.adapter and (self.rank or self.alpha or self.target_modules):
            raise ValueError(
                "an adapter brings its own rank, alpha and target_modules. Remove them"
            )
        return self
