"""What a stage says about one unit besides its batch. The ledger stores it."""

from pydantic import BaseModel, Field

from rollq.schemas.metrics import Metrics


class RewardFailures(BaseModel):
    """How many rollouts a reward or an environment failed on, and why it failed on the first."""

    count: int
    first_cause: str


class Report(BaseModel):
    """The costs, warnings and counts of one unit of work.

    The ledger parses hundreds of reports at each change, so the dictionaries come from factories,
    which is quicker than copying a default `{}`.
    """

    seconds: float = 0.0
    peak_memory_mb: float = 0.0
    # How often a micro-batch was halved for lack of memory.
    oom_splits: int = 0
    # The part of `seconds` spent on getting a version ready, and the bytes read from the store.
    load_seconds: float = 0.0
    load_bytes: int = 0
    # Warnings by kind, so that a job keeps the first of each kind and not one for every step.
    warnings: dict[str, str] = Field(default_factory=dict)
    # Each reward's failures. In the batch, those rollouts look like the ones that it skipped.
    reward_failures: dict[str, RewardFailures] = Field(default_factory=dict)
    # How many rollouts each reward was given.
    reward_rollouts: dict[str, int] = Field(default_factory=dict)
    # How many rollouts were too long for each reward model to read in full.
    reward_truncations: dict[str, int] = Field(default_factory=dict)
    # How many episodes were run, and those whose environment crashed.
    episodes: int = 0
    episode_failures: RewardFailures | None = None
    # How many groups have rewards that differ. Dynamic sampling goes on until a step has enough.
    informative_groups: int = 0
    metrics: Metrics = Field(default_factory=dict)
