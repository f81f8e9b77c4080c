"""The settings of an algorithm that a user has written."""

from pydantic import Field, JsonValue

from rollq.schemas.sections.algorithms.grpo import FamilyConfig
from rollq.schemas.sections.section import CodeName

# Stands for the `type` of any algorithm of the user's own.
OWN_TYPE = "file.py:name"


class OwnConfig(FamilyConfig):
    """An algorithm of your own, written in Python."""

    type: CodeName = Field(
        description="Your algorithm's class, a subclass of `rollq.Algorithm` or `rollq.Grpo`: "
        "`file.py:Name`, or `module:Name` for installed code.",
    )
    options: dict[str, JsonValue] = Field(
        {},
        description="Settings for your own algorithm, which reads them from "
        "`self.job.algorithm.options`.",
    )
    include: list[str] = Field(
        [],
        description="Glob patterns of the files beside the algorithm's `file.py` that it reads. "
        "They are copied with it at submit.",
    )

    @property
    def trains_on_entropy(self) -> bool:
        return True

    @property
    def why_separate(self) -> str:
        return "an algorithm of your own is given the whole step at once"
