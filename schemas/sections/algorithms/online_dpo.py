"""The settings and the metrics of online DPO."""

from typing import Literal

from pydantic import Field

from rollq.schemas.sections.algorithms.base import AlgorithmBase, TokenColumn

ONLINE_DPO = {
    "logprob/chosen_entropy": "Entropy of the policy in nats: the mean over the tokens of the "
    "chosen responses.",
    "logprob/rejected_entropy": "Entropy of the policy in nats: the mean over the tokens of the "
    "rejected responses.",
    "update/pairs": "Pairs of a chosen and a rejected response that the step trained on.",
    "update/tie_fraction": "Share of the step's groups that gave no pair, because no two of their "
    "rewards differ.",
    "update/margin": "DPO's reward margin, averaged over pairs: `beta` times the chosen "
    "response's log-ratio of policy to reference model, less the rejected one's.",
    "update/accuracy": "DPO's reward accuracy: the share of pairs whose margin favours the chosen "
    "response.",
}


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

    @property
    def columns(self) -> set[TokenColumn]:
        return {"ref_logprobs"}

    @property
    def metrics(self) -> dict[str, str]:
        return super().metrics | ONLINE_DPO

    @property
    def compares_rollouts(self) -> bool:
        return True
