"""What a stage says about one unit besides its batch. The ledger stores it."""

from pydantic import BaseModel, Field

from rollq.schemas.metrics import Metrics


class RewardFailures(BaseModel):
    count: int
    first_cause: str


class Report(BaseModel):
    """The ledger parses hundreds at each change, and a factory is quicker than copying `{}`."""

    seconds: float = 0.0
    peak_memory_mb: float = 0.0
    oom_splits: int = 0
    # Of `seconds`, those spent on getting a version ready, and what came from the store for it.
    load_seconds: float = 0.0
    load_bytes: int = 0
    # By kind, so that a job keeps the first warning of each kind and not one a step.
    warnings: dict[str, str] = Field(default_factory=dict)
    # Rollouts on which each reward failed. In the batch they look like those that it skipped.
    reward_failures: dict[str, RewardFailures] = Field(default_factory=dict)
    # Rollouts that each reward was given.
    reward_rollouts: dict[str, int] = Field(default_factory=dict)
    # Rollouts that each reward model could not read whole.
    reward_truncations: dict[str, int] = Field(default_factory=dict)
    # Groups whose rewards differ. Dynamic sampling goes on until a step has enough.
    informative_groups: int = 0
    metrics: Metrics = Field(default_factory=dict)
