"""The settings and the metrics of PPO."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from rollq.schemas.sections.algorithms.base import ClippedConfig, TokenColumn

if TYPE_CHECKING:
    from rollq.schemas.job import Job

PPO = {
    "update/policy_loss": "The policy's part of PPO's loss: the mean over the tokens in the loss.",
    "update/value_loss": "The critic's loss, before `algorithm.value_weight`: the mean over the "
    "tokens in the loss.",
    "update/value_clip_ratio": "Share of the tokens in the loss whose value lost its gradient to "
    "`algorithm.value_clip`.",
    "update/explained_variance": "How well the critic predicts returns before the step's updates: "
    "1 - Var(return - value) / Var(return). 1 is perfect.",
    "update/approx_kl": "Approximate KL in nats between the policy that sampled and the one being "
    "updated: the mean of r - 1 - log r over the tokens in the loss, where r is the probability "
    "ratio.",
    "update/beta": "The KL coefficient in this step: `algorithm.beta`, as adapted to any "
    "`algorithm.target_kl`.",
}


class PpoConfig(ClippedConfig):
    """PPO, with a value head on the policy as its critic."""

    type: Literal["ppo"] = Field(
        description="`ppo` trains with PPO, whose advantages come from a value head (the critic)."
    )
    beta: float = Field(
        0.05,
        ge=0,
        description="The KL coefficient: the weight of the penalty, in each token's reward, for "
        "moving away from the reference model. At 0 no reference model is loaded.",
    )
    gamma: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The discount factor on rewards, from one token to the next. 1 is no discount.",
    )
    gae_lambda: float = Field(
        0.95,
        ge=0,
        le=1,
        description="The λ of generalised advantage estimation (GAE). At 0 an advantage relies on "
        "the critic's next value, and at 1 on the rewards that follow.",
    )
    whiten: bool = Field(
        True,
        description="Whether a step's advantages are normalised (whitened) to mean 0 and variance "
        "1.",
    )
    value_weight: float = Field(
        0.1,
        ge=0,
        description="The value function coefficient: the factor of the critic's loss in the total "
        "loss.",
    )
    value_clip: float = Field(
        0.2,
        ge=0,
        description="The value clip range: how far the critic's value for a token may move within "
        "a step and still be trained. 0 turns value clipping off.",
    )
    critic_learning_rate: float = Field(
        1e-3,
        ge=0,
        description="The peak learning rate of the critic's value head. It follows "
        "`train.warmup_steps` and `train.schedule`.",
    )
    target_kl: float | None = Field(
        None,
        gt=0,
        description="Adaptive KL control: `beta` is adapted to keep a response's KL from the "
        "reference model near this many nats. By default `beta` is fixed.",
    )
    kl_horizon: int = Field(
        10_000,
        ge=1,
        description="The number of rollouts over which `beta` adapts to `target_kl`. A larger "
        "horizon adapts more slowly.",
    )

    @property
    def columns(self) -> set[TokenColumn]:
        return super().columns | {"token_advantages", "values"}

    @property
    def metrics(self) -> dict[str, str]:
        return super().metrics | PPO

    @property
    def critic_rate(self) -> float:
        return self.critic_learning_rate

    @property
    def why_separate(self) -> str:
        return "PPO's advantages need the critic's values first"

    def check(self, job: "Job") -> None:
        super().check(job)
        if self.target_kl and not self.beta:
            raise ValueError("algorithm.target_kl: it scales algorithm.beta, so set that above 0")
