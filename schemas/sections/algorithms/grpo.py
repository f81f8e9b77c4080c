"""The settings of the GRPO family."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from rollq.schemas.sections.algorithms.base import ClippedConfig, TokenColumn

if TYPE_CHECKING:
    from rollq.schemas.job import Job

# What each member of the GRPO family changes. A key in the job file overrides it.
PRESETS: dict[str, dict[str, object]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centred", "aggregation": "constant"},
    "dapo": {"epsilon_high": 0.28, "sampling_rounds": 4, "overlong_buffer": 0.2},
    "gspo": {
        "ratio": "sequence_mean",
        "aggregation": "sequence_mean",
        "epsilon_low": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo": {"clipping": "weight", "epsilon_low": 1.0, "epsilon_high": 4.0},
    "rloo": {
        "advantage": "leave_one_out",
        "kl_in": "reward",
        "ratio": "sequence_product",
        "aggregation": "sequence_mean",
    },
    "reinforce_pp": {"advantage": "whitened", "kl_in": "reward"},
}


class FamilyConfig(ClippedConfig):
    """The keys of the GRPO family, which distillation and a user's own algorithm have too."""

    advantage: Literal["standardised", "centred", "leave_one_out", "whitened"] = Field(
        "standardised",
        description="The advantage estimator. `centred` is the reward less its group's mean, "
        "`standardised` divides that by the group's standard deviation, and `leave_one_out` is "
        "the reward less the mean of the rest of its group. `whitened` normalises over all tokens "
        "of the step, as in REINFORCE++.",
    )
    kl_in: Literal["loss", "reward"] = Field(
        "loss",
        description="Where the KL penalty is applied. `loss` adds it to each token's loss, and "
        "`reward` subtracts it from the reward before advantages are computed.",
    )
    normalise_each_reward: bool = Field(
        False,
        description="GDPO: each reward is standardised within its group before the rewards are "
        "added by weight, and the sums are standardised over the step. So a reward counts by its "
        "weight, and not by its scale.",
    )

    @property
    def columns(self) -> set[TokenColumn]:
        if self.advantage == "whitened":
            return super().columns | {"token_advantages"}
        return super().columns

    def check(self, job: "Job") -> None:
        super().check(job)
        if not self.normalise_each_reward:
            return
        if self.advantage != "standardised" or self.has_kl_in_reward:
            raise ValueError(
                "algorithm.normalise_each_reward: it standardises each reward by itself. Set "
                "algorithm.advantage=standardised and algorithm.kl_in=loss, or remove it"
            )

    @property
    def has_kl_in_reward(self) -> bool:
        return self.beta > 0 and self.kl_in == "reward"


class GrpoConfig(FamilyConfig):
    """GRPO, or one of the variants that differ from it only in their defaults."""

    type: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp"] = Field(
        "grpo",
        description="The member of the GRPO family: GRPO, Dr. GRPO, DAPO, GSPO, CISPO, RLOO or "
        "REINFORCE++. It sets the defaults of the algorithm's other keys.",
    )

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        preset = PRESETS[fields.get("type", "grpo")]
        return preset | fields

    @property
    def compares_rollouts(self) -> bool:
        return super().compares_rollouts or self.advantage != "whitened"

    @property
    def why_separate(self) -> str | None:
        if self.advantage == "whitened":
            return "whitened advantages need the whole step"
        if self.normalise_each_reward:
            return "algorithm.normalise_each_reward standardises advantages over the whole step"
        if self.has_kl_in_reward:
            return "advantages with the KL penalty in the reward need the log-probs first"
        return None
