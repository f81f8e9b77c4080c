"""A job file's `model` section."""

import re
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rollq.schemas.sections.section import Dtype, Section

JOB_PREFIX = "job:"
JOB_FILE_ENDINGS = (".yaml", ".yml", ".json")
# Which step of a job another starts from. None is its last.
WantedStep = int | Literal["best"] | None


class JobStep(NamedTuple):
    """A version of some job's weights."""

    job_id: str
    step: WantedStep = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Reads ID, ID@STEP or ID@best, and returns None for any other text."""
        found = re.fullmatch(r"(?P<id>[\w-]+)(?:@(?P<step>\d{1,9}|best))?", text)
        if found is None:
            return None
        step = found["step"]
        return cls(found["id"], int(step) if step and step.isdecimal() else step)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self.job_id if self.step is None else f"{self.job_id}@{self.step}"


class ModelConfig(Section):
    """The model that is trained, which is also called the policy."""

    path: str = Field(
        min_length=1,
        description="The model to train: a Hugging Face id, a local folder, or the result of "
        "another job as `job:ID`, `job:ID@STEP` or `job:ID@best`, which is waited for. "
        "`job:FILE.yaml` trains the job in that file first, and starts from its result. `model: X` "
        "is short for `model: {path: X}`.",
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

    @model_validator(mode="after")
    def _check_source_job(self) -> Self:
        if not self.path.startswith(JOB_PREFIX):
            return self
        if self.source_job is None and self.start_file is None:
            raise ValueError(
                "write job:ID, job:ID@STEP or job:ID@best, with an id from `rollq jobs`, or "
                f"job:FILE.yaml, not {self.path!r}"
            )
        if self.revision:
            raise ValueError("only a hub model has a revision. Remove it, and write job:ID@STEP")
        return self

    def dtype_of_other(self, own: Literal["auto", Dtype]) -> Literal["auto", Dtype]:
        """Returns the dtype of a teacher or a reward model, whose `auto` is the policy's dtype."""
        return self.dtype if own == "auto" else own

    @property
    def source_job(self) -> JobStep | None:
        """The version of another job that this job starts from, if it names one."""
        is_job = self.path.startswith(JOB_PREFIX) and self.start_file is None
        return JobStep.parse(self.path.removeprefix(JOB_PREFIX)) if is_job else None

    @property
    def start_file(self) -> str | None:
        """The file of a job that is to be trained first, and whose result is this model."""
        is_file = self.path.startswith(JOB_PREFIX) and self.path.endswith(JOB_FILE_ENDINGS)
        return self.path.removeprefix(JOB_PREFIX) if is_file else None
