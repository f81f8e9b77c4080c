"""A job file's `algorithm` section."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from rollq.schemas.sections.section import CodeName, Section

# Stands for the `type` of any algorithm of the user's own.
OWN_TYPE = "file.py:name"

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


class AlgorithmBase(Section):
    """The keys that every algorithm has."""

    overlong_filter: bool = Field(
        False,
        description="Whether responses that were cut off at `generate.max_new_tokens` are left "
        "out of the loss (masks truncated completions).",
    )
    overlong_buffer: float = Field(
        0.0,
        ge=0,
        le=1,
        description="DAPO's soft length penalty: the last share of `generate.max_new_tokens`, "
        "from 0 to 1, over which the penalty rises from 0 to `overlong_penalty`. 0 turns it off.",
    )
    overlong_penalty: float = Field(
        1.0,
        ge=0,
        description="The length penalty that is taken from the reward of a response of "
        "`generate.max_new_tokens` tokens. It applies only if `overlong_buffer` is above 0.",
    )
    sampling_rounds: int = Field(
        1,
        ge=1,
        le=100,
        description="DAPO's dynamic sampling: above 1, groups whose rewards are all equal are "
        "left out, and a step samples up to this many rounds of `train.prompts_per_step` prompts "
        "to replace them. 1 turns it off.",
    )


class ClippedConfig(AlgorithmBase):
    """The keys of the clipped policy gradient, which PPO and the GRPO family share."""

    beta: float = Field(
        0.0,
        ge=0,
        description="The KL coefficient: the weight of the penalty for moving away from the "
        "reference model. At 0 no reference model is loaded.",
    )
    epsilon_low: float = Field(
        0.2,
        ge=0,
        le=1,
        description="The lower clip range: the ratio of new to old probability is clipped below 1 "
        "- `epsilon_low`.",
    )
    epsilon_high: float = Field(
        0.2,
        ge=0,
        description="The upper clip range (clip-higher): the ratio of new to old probability is "
        "clipped above 1 + `epsilon_high`.",
    )
    ratio: Literal["token", "sequence_mean", "sequence_product"] = Field(
        "token",
        description="The level of the ratio of new to old probability (the importance sampling "
        "level). `token` is each token's own ratio, `sequence_mean` the geometric mean over its "
        "response as in GSPO, and `sequence_product` the product over its response.",
    )
    clipping: Literal["objective", "weight"] = Field(
        "objective",
        description="What clipping the probability ratio does to a token. With `objective` the "
        "token loses its gradient, as in PPO. With `weight` it keeps its gradient, weighted by "
        "the clipped ratio, as in CISPO.",
    )
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = Field(
        "token_mean",
        description="How the tokens' losses are averaged (the loss aggregation mode). "
        "`token_mean` is the mean over all tokens, `sequence_mean` the mean over responses of "
        "each one's token mean, and `constant` divides their sum by the number of responses times "
        "`generate.max_new_tokens`, as in Dr. GRPO.",
    )
    importance_cap: float | None = Field(
        None,
        ge=0,
        description="Truncated importance sampling: the cap, 1 or more, on the weights that "
        "correct for the gap between the sampler's and the trainer's log-probs. 0 turns the "
        "weights off. By default 2 with vLLM, else 0.",
    )


class FamilyConfig(ClippedConfig):
    """The keys of the algorithms that have no critic: the GRPO family, and a user's own."""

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


class OnlineDpoConfig(AlgorithmBase):
    """Online DPO, which prefers the best response of each group to its worst."""

    type: Literal["online_dpo"] = Field(
        description="`online_dpo` trains with DPO on each prompt's best (chosen) and worst "
        "(rejected) response.",
    )
    beta: float = Field(
        0.1,
        gt=0,
        description="DPO's β. A higher value keeps the policy nearer to the reference model.",
    )
    loss: Literal["sigmoid", "ipo"] = Field(
        "sigmoid",
        description="The loss of a pair of chosen and rejected responses. `sigmoid` is DPO's "
        "logistic loss, and `ipo` is IPO's squared loss.",
    )
    nll_weight: float = Field(
        0.0,
        ge=0,
        description="The weight of an added supervised (SFT) loss: the chosen response's mean "
        "negative log-prob. 0 turns it off.",
    )
    length_normalise: bool = Field(
        False,
        description="Whether a response's log-ratio of policy to reference model is the mean over "
        "its tokens, in place of their sum.",
    )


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


def _tag_of(section: Any) -> str:
    """Returns the tag of the class in `AlgorithmConfig` that is to validate a section."""
    if isinstance(section, Section):
        section = section.model_dump()
    if not isinstance(section, dict):
        return "grpo"
    type_name = str(section.get("type", "grpo"))
    if type_name in PRESETS:
        return "grpo"
    if ":" in type_name:
        return OWN_TYPE
    return type_name


AlgorithmConfig = Annotated[
    Annotated[GrpoConfig, Tag("grpo")]
    | Annotated[PpoConfig, Tag("ppo")]
    | Annotated[OnlineDpoConfig, Tag("online_dpo")]
    | Annotated[OwnConfig, Tag(OWN_TYPE)],
    Discriminator(_tag_of),
]
