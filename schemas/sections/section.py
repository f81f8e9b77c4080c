"""The base of every part of a job file."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

Text = Annotated[str, Field(min_length=1)]
Dtype = Literal["float32", "bfloat16"]
EngineName = Literal["transformers", "vllm"]


class Section(BaseModel):
    """A part of a job file, which is immutable and refuses unknown keys."""

    # Strict, so that `steps: true` is an error and not one step.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        """Returns its fields by their keys in a job file, where one may be a word of Python's."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}


def _check_code_name(code_name: str) -> str:
    source, _, name = code_name.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"write it as file.py:name, such as rewards.py:score, not {code_name!r}")
    return code_name


# Names a user's function or class, as `file.py:name` or `module:name`.
CodeName = Annotated[str, AfterValidator(_check_code_name)]
