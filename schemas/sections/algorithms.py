"""A job file's `algorithm` section."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from rollq.schemas.sections.section import CodeReference, Section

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
    overlong_filter: bool = Field(
        False, description="Leave responses that reached `max_new_tokens` out of the loss."
    )
    overlong_buffer: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The last share of `max_new_tokens`, over which a length penalty rises from "
        "0 to `overlong_penalty`. 0 is off.",
    )
    overlong_penalty: float = Field(
        1.0, ge=0, description="What a response of full length loses of its reward."
    )
    sampling_rounds: int = Field(
        1,
        ge=1,
        le=100,
        description="Above 1, groups of equal rewards are left out, and a step samples up to "
        "this many rounds of `prompts_per_step` prompts to replace them.",
    )


class ClippedConfig(AlgorithmBase):
    beta: float = Field(
        0.0, ge=0, description="Weight of the KL penalty. At 0 no reference is loaded."
    )
    epsilon_low: float = Field(
        0.2, ge=0, le=1, description="The ratio is clipped below 1 - `epsilon_low`."
    )
    epsilon_high: float = Field(
        0.2, ge=0, description="The ratio is clipped above 1 + `epsilon_high`."
    )
    ratio: Literal["token", "sequence_mean", "sequence_product"] = Field(
        "token", description="Each token's own, or the geometric mean or product of a response's."
    )
    clipping: Literal["objective", "weight"] = Field(
        "objective", description="Whether a clipped token loses its gradient, or only some weight."
    )
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = Field(
        "token_mean", description="How the tokens' losses become one."
    )
    importance_cap: float | None = Field(
        None,
        ge=0,
        description="Truncates the importance weights that correct for the gap between sampler "
        "and trainer. 0 turns them off. By default 2 with vLLM, else 0.",
    )


class FamilyConfig(ClippedConfig):
    advantage: Literal["standardised", "centred", "leave_one_out", "whitened"] = Field(
        "standardised", description="How rewards become advantages."
    )
    kl_in: Literal["loss", "reward"] = Field("loss", description="Where the KL penalty goes.")


class GrpoConfig(FamilyConfig):
    type: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp"] = "grpo"

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, fields: Any) -> Any:
        return PRESETS[fields.get("type", "grpo")] | fields if isinstance(fields, dict) else fields


class PpoConfig(ClippedConfig):
    type: Literal["ppo"]
    beta: float = Field(0.05, ge=0, description="Weight of the per-token KL in the reward.")
    gamma: float = Field(1.0, ge=0, le=1, description="The discount from one token to the next.")
    gae_lambda: float = Field(
        0.95, ge=0, le=1, description="λ of generalised advantage estimation."
    )
    whiten: bool = Field(True, description="Give a step's advantages mean 0 and variance 1.")
    value_weight: float = Field(0.1, ge=0, description="The value loss's factor in the loss.")
    value_clip: float = Field(
        0.2, ge=0, description="How far a value may move in a step and still be trained. 0 is off."
    )
    critic_learning_rate: float = Field(
        1e-3, ge=0, description="The value head's peak rate. It follows `train.schedule`."
    )
    target_kl: float | None = Field(
        None, gt=0, description="Adapt `beta` to hold the KL of a response at this."
    )
    kl_horizon: int = Field(10_000, ge=1, description="Rollouts over which `beta` adapts.")


class OnlineDpoConfig(AlgorithmBase):
    type: Literal["online_dpo"]
    beta: float = Field(0.1, gt=0, description="Higher keeps the policy nearer the reference.")
    loss: Literal["sigmoid", "ipo"] = Field("sigmoid", description="The loss of a pair.")
    nll_weight: float = Field(
        0.0, ge=0, description="Adds the chosen response's mean negative log-prob to the loss."
    )
    length_normalise: bool = Field(
        False, description="Use the mean of a response's log-ratios in place of their sum."
    )


class OwnConfig(FamilyConfig):
    type: CodeReference
    options: dict[str, JsonValue] = Field({}, description="Any settings of your own.")
    include: list[str] = Field([], description="Patterns of files beside `file.py` that it reads.")


def _kind(section: Any) -> str:
    if isinstance(section, Section):
        section = section.model_dump()
    kind = str(section.get("type", "grpo")) if isinstance(section, dict) else "grpo"
    return "grpo" if kind in PRESETS else "file.py:name" if ":" in kind else kind


AlgorithmConfig = Annotated[
    Annotated[GrpoConfig, Tag("grpo")]
    | Annotated[PpoConfig, Tag("ppo")]
    | Annotated[OnlineDpoConfig, Tag("online_dpo")]
    | Annotated[OwnConfig, Tag("file.py:name")],
    Discriminator(_kind),
]
