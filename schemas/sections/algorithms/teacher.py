"""The teacher of a distillation: a model that workers load, or a vLLM server."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from rollq.schemas.sections.remote_rewards import Address, VariableName
from rollq.schemas.sections.section import Dtype, Section, Text


class TeacherModel(Section):
    """A teacher that each worker of the logprob stage loads."""

    path: Text = Field(
        description="The teacher model: a Hugging Face id, or a local folder. `teacher: X` is "
        "short for `teacher: {path: X}`.",
    )
    revision: str | None = Field(
        None,
        description="The teacher's branch, tag or commit on the Hugging Face hub. It is pinned to "
        "a commit at submit.",
    )
    store_weights: bool = Field(
        False,
        description="Copies the weights of a teacher on the Hugging Face hub into the store at "
        "submit, for workers that cannot reach the hub.",
    )
    dtype: Literal["auto", Dtype] = Field(
        "auto", description="The precision of the teacher's weights. `auto` is `model.dtype`."
    )


class TeacherServer(Section):
    """A teacher that a vLLM server runs."""

    base_url: Address = Field(
        description="The base URL of the teacher's vLLM server, such as `http://localhost:8000/v1`."
    )
    model: Text = Field(description="The name of the teacher model on the server at `base_url`.")
    api_key_env: VariableName | None = Field(
        None,
        description="The name of the environment variable, on the logprob workers, with the API "
        "key of the teacher's server.",
    )
    concurrency: int = Field(
        16,
        ge=1,
        le=1024,
        description="The most requests to the teacher that one worker has open at once.",
    )
    timeout_seconds: float = Field(
        300.0,
        gt=0,
        le=86400,
        description="Seconds that the teacher's server may take to score one rollout.",
    )
    retries: int = Field(
        4,
        ge=0,
        le=20,
        description="How many more times a request to the teacher is tried, before the job shows "
        "that it waits for the server.",
    )


def _tag_of(teacher: Any) -> str:
    has_url = isinstance(teacher, dict) and "base_url" in teacher
    return "TeacherServer" if has_url or isinstance(teacher, TeacherServer) else "TeacherModel"


Teacher = TeacherModel | TeacherServer
TeacherConfig = Annotated[
    Annotated[TeacherModel, Tag("TeacherModel")] | Annotated[TeacherServer, Tag("TeacherServer")],
    Discriminator(_tag_of),
]
