"""What every algorithm declares about itself, and the keys that several of them share."""

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from rollq.schemas.sections.section import Section
from rollq.schemas.sections.watching import Symptom

if TYPE_CHECKING:
    from rollq.schemas.job import Job
    from rollq.schemas.sections.algorithms.teacher import Teacher

# The columns with a value for each token that only some algorithms have.
TokenColumn = Literal["ref_logprobs", "teacher_logprobs", "token_advantages", "values"]

# Logged if `algorithm.overlong_buffer` is above 0.
WITH_LENGTH_PENALTY = {
    "update/length_penalty": "Mean length penalty that `algorithm.overlong_buffer` took from a "
    "rollout's reward.",
}

# Logged if `algorithm.sampling_rounds` is above 1.
WITH_DYNAMIC_SAMPLING = {
    "generate/rounds": "Rounds of `train.prompts_per_step` prompts that dynamic sampling took in "
    "this step.",
    "update/groups": "Groups that dynamic sampling kept for training: `train.prompts_per_step`, "
    "unless its rounds ran out.",
}

# Logged with `algorithm.clipping: weight`.
WITH_WEIGHT_CLIPPING = {
    "update/weight_clip_ratio": "Share of the tokens in the loss whose gradient was weighted by a "
    "clipped probability ratio, as in CISPO.",
}


class AlgorithmBase(Section):
    """An algorithm's settings, and what it declares that it needs.

    The stages, the ledger and the checks go by these declarations, and never by its type.
    """

    # Whether a job needs rewards, and whether its responses are sampled or come from its data.
    needs_rewards: ClassVar[bool] = True
    samples_responses: ClassVar[bool] = True
    # The evaluation's metric that comes from log-probs, if it has one. Lower is better.
    held_out_metric: ClassVar[str | None] = None
    # The warnings that mean nothing for it.
    unwatched: ClassVar[tuple[Symptom, ...]] = ()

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

    @property
    def columns(self) -> set[TokenColumn]:
        """The further columns that its rollouts have."""
        return set()

    @property
    def metrics(self) -> dict[str, str]:
        """The further metrics that its steps log, with their meanings."""
        metrics: dict[str, str] = {}
        if self.overlong_buffer:
            metrics |= WITH_LENGTH_PENALTY
        if self.sampling_rounds > 1:
            metrics |= WITH_DYNAMIC_SAMPLING
        return metrics

    @property
    def critic_rate(self) -> float | None:
        """The peak learning rate of its critic, or None if it has no critic."""
        return None

    @property
    def taught_by(self) -> "Teacher | None":
        """The teacher that scores its rollouts, if it has one."""
        return None

    @property
    def trains_on_entropy(self) -> bool:
        """Whether its loss may read each token's entropy."""
        return False

    @property
    def compares_rollouts(self) -> bool:
        """Whether it learns from the differences between the rewards of a prompt's rollouts."""
        return self.sampling_rounds > 1

    @property
    def why_separate(self) -> str | None:
        """Why its log-probs need a pass of their own, or None if they do not."""
        return None

    def check(self, job: "Job") -> None:
        """Raises ValueError if its settings do not go with each other, or with the job's."""
        if job.may_have_rewards:
            return
        if self.needs_rewards:
            raise ValueError(
                "rewards: missing. Add a list of what scores each response, such as "
                "[{type: math}]. Only the algorithms sft and distill do without"
            )
        if self.overlong_buffer or self.sampling_rounds > 1:
            key = "overlong_buffer" if self.overlong_buffer else "sampling_rounds"
            raise ValueError(f"algorithm.{key}: it works on rewards, and there are none. Remove it")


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
    entropy_bonus: float = Field(
        0.0,
        description="The entropy coefficient: each token's loss is lowered by this times the "
        "entropy of the policy there, which keeps it exploring. 0 turns it off.",
    )

    @property
    def columns(self) -> set[TokenColumn]:
        return {"ref_logprobs"} if self.beta else set()

    @property
    def metrics(self) -> dict[str, str]:
        return super().metrics | (WITH_WEIGHT_CLIPPING if self.clipping == "weight" else {})

    @property
    def trains_on_entropy(self) -> bool:
        return self.entropy_bonus != 0

    def check(self, job: "Job") -> None:
        super().check(job)
        if 0 < job.importance_cap < 1:
            raise ValueError("algorithm.importance_cap: set it to 1 or more, or to 0 for none")
