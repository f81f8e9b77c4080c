"""The settings and the metrics of on-policy distillation."""

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from rollq.schemas.sections.algorithms.base import TokenColumn
from rollq.schemas.sections.algorithms.grpo import FamilyConfig
from rollq.schemas.sections.algorithms.teacher import Teacher, TeacherConfig, TeacherServer

if TYPE_CHECKING:
    from rollq.schemas.job import Job

DISTILL = {
    "logprob/teacher_kl": "Reverse KL from the teacher in nats per token: the mean over the step's "
    "response tokens of `logprobs` - `teacher_logprobs`.",
}


class DistillConfig(FamilyConfig):
    """On-policy distillation, in which a teacher scores each token that the policy samples."""

    needs_rewards: ClassVar[bool] = False
    held_out_metric: ClassVar[str] = "eval/teacher_kl"

    type: Literal["distill"] = Field(
        description="`distill` trains the policy toward a teacher, on the policy's own responses."
    )
    teacher: TeacherConfig = Field(
        description="The teacher, which must have the policy's vocabulary: a Hugging Face id or a "
        "folder, a section with `path`, or one with the `base_url` and `model` of a vLLM server.",
    )
    teacher_weight: float = Field(
        1.0,
        gt=0,
        description="The weight of the teacher's part of a token's advantage, which is added to "
        "any advantage from rewards.",
    )

    @property
    def columns(self) -> set[TokenColumn]:
        return super().columns | {"teacher_logprobs", "token_advantages"}

    @property
    def metrics(self) -> dict[str, str]:
        return super().metrics | DISTILL

    @property
    def taught_by(self) -> Teacher:
        return self.teacher

    @property
    def compares_rollouts(self) -> bool:
        return super().compares_rollouts or self.advantage != "whitened"

    @property
    def why_separate(self) -> str:
        return "the teacher scores each batch on a worker that serves logprob"

    def check(self, job: "Job") -> None:
        super().check(job)
        if self.has_kl_in_reward and not job.may_have_rewards:
            raise ValueError("algorithm.kl_in: there is no reward to put it in. Set it to loss")
        if not isinstance(self.teacher, TeacherServer):
            return
        # An evaluation's 0 is greedy decoding, which is scored at 1.
        in_evaluation = job.eval.temperature if job.eval else None
        temperatures = {"generate": job.generate.temperature, "eval": in_evaluation or 1}
        for section, temperature in temperatures.items():
            if temperature != 1:
                raise ValueError(
                    f"{section}.temperature: policy and teacher are compared at the same "
                    "temperature, and a vLLM server scores only at 1. Set it to 1, or name the "
                    "teacher's model in place of its server"
                )
