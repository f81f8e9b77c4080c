"""The settings of supervised fine-tuning."""

from typing import TYPE_CHECKING, ClassVar, Literal, get_args

from pydantic import Field

from rollq.schemas.sections.algorithms.base import AlgorithmBase
from rollq.schemas.sections.section import Text
from rollq.schemas.sections.watching import Symptom

if TYPE_CHECKING:
    from rollq.schemas.job import Job


class SftConfig(AlgorithmBase):
    """Supervised fine-tuning, on responses that come from the data."""

    needs_rewards: ClassVar[bool] = False
    samples_responses: ClassVar[bool] = False
    held_out_metric: ClassVar[str] = "eval/loss"
    unwatched: ClassVar[tuple[Symptom, ...]] = get_args(Symptom)

    type: Literal["sft"] = Field(
        description="`sft` trains on the responses in the data (supervised fine-tuning)."
    )
    response_column: Text | None = Field(
        None,
        description="The data column with the response to train on: a string, or a list of chat "
        "messages. By default a chat's assistant turns are trained on, or else the column is "
        "found by a usual name, such as `completion`, `response`, `output` or `answer`.",
    )

    def check(self, job: "Job") -> None:
        for_sampling = {
            "algorithm.overlong_buffer": self.overlong_buffer,
            "algorithm.sampling_rounds": self.sampling_rounds > 1,
            "data.skip_solved": job.data.skip_solved is not None,
            "data.continue_final_message": job.data.continue_final_message,
        }
        for key, is_set in for_sampling.items():
            if is_set:
                raise ValueError(f"{key}: sft samples no responses for it to work on. Remove it")
