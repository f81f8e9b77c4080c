"""The settings of the reward that runs a response's code."""

from typing import Literal

from pydantic import Field

from rollq.schemas.sections.reward_base import RewardBase


class CodeReward(RewardBase):
    """A reward for code that passes the tests in its row."""

    type: Literal["code"] = Field(
        description="`code` runs the response's Python code in the sandbox, against the tests in "
        "its row of the data.",
    )
