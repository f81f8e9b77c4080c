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
    scoring: Literal["all_or_nothing", "share"] = Field(
        "all_or_nothing",
        description="How a response's tests become its score. `all_or_nothing` gives 1 if every "
        "test passes and else 0, and `share` gives the share of them that pass.",
    )
    timeout_seconds: float = Field(
        60.0,
        gt=0,
        le=86400,
        description="Seconds that one response's code may take over all of its tests. Each run "
        "of it is also held to `sandbox.timeout_seconds`.",
    )
