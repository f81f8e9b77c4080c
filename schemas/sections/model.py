"""A job file's `model` section."""

from typing import Literal

from pydantic import Field

from rollq.schemas.sections.section import Dtype, Section


class ModelConfig(Section):
    """The model that is trained, which is also called the policy."""

    path: str = Field(
        min_length=1,
        description="The model to train: a Hugging Face id, or a local folder. `model: X` is "
        "short for `model: {path: X}`.",
    )
    revision: str | None = Field(
        None,
        description="The model's branch, tag or commit on the Hugging Face hub. It is pinned to a "
        "commit at submit.",
    )
    store_weights: bool = Field(
        False,
        description="Copies the weights of a model on the Hugging Face hub into the store at "
        "submit, for workers that cannot reach the hub (offline nodes). Those of a local folder "
        "are always copied.",
    )
    dtype: Literal["auto", Dtype] = Field(
        "auto",
        description="The precision of forward passes and of stored versions of the weights. The "
        "optimiser's master weights are always float32. `auto` is bfloat16 on a GPU that supports "
        "it, else float32.",
    )
    head_dtype: Literal["auto", "float32"] = Field(
        "auto",
        description="The precision of the output head's product, in the trainer and in vLLM. "
        "`float32` narrows the gap between their log-probs in a bfloat16 job. `auto` is `dtype`.",
    )
    quantize: Literal["nf4"] | None = Field(
        None,
        description="`nf4` keeps the frozen linear layers of a `lora` job in 4 bits (QLoRA), with "
        "bitsandbytes from the extra `qlora`. It is the default for a checkpoint that is in 4 bits "
        "already, which keeps its own rounding.",
    )
