"""Compares rollq's losses and gradients with TRL's on the same tensors, in TRL's environment."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.registry import load_algorithm
from rollq.pipeline.algorithms.samples import PerToken, Sample
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.policy import TokenScores
from rollq.pipeline.models.tokens import Tokens
from rollq.schemas.job import Job
from tests.tiny import make_model, make_tokenizer

TOLERANCE = 1e-5
# Rollouts i and i + PROMPTS are a group, which is the order of TRL's online DPO.
PROMPTS = 8
TOKENS = 12

torch.manual_seed(0)
# All but REWARDS are [rollouts, tokens]. NEW, OLD, REFERENCE and SAMPLER are log-probs.
MASK = torch.arange(TOKENS) < torch.randint(1, TOKENS + 1, (2 * PROMPTS, 1))
NEW = -3 * torch.rand(MASK.shape)
OLD = NEW + 0.3 * torch.randn(MASK.shape)
REFERENCE = NEW + 0.3 * torch.randn(MASK.shape)
SAMPLER = NEW + 0.3 * torch.randn(MASK.shape)
REWARDS = torch.randn(2 * PROMPTS)
IDS = torch.full(MASK.shape, 5)
DATA = Dataset.from_dict({"prompt": ["a"] * 16})

# From the model's folder, the log-probs and rollq's advantages to TRL's loss.
TrlLoss = Callable[[str, Tensor, Tensor], Tensor]


def sample_of(row: int) -> Sample:
    """Makes the sample of one row of the tensors."""

    def unpadded(table: Tensor) -> PerToken:
        return table[row][MASK[row]].double().numpy()

    return Sample(
        group=row % PROMPTS,
        # The prompt only serves to find the row again.
        tokens=Tokens(prompt=[row], response=[]),
        reward=REWARDS[row].item(),
        truncated=False,
        loss_mask=np.ones(int(MASK[row].sum()), dtype=bool),
        logprobs=unpadded(OLD),
        sampler_logprobs=unpadded(SAMPLER),
        ref_logprobs=unpadded(REFERENCE),
        # No loss reads it.
        entropy=unpadded(OLD),
    )


def rollq_loss(settings: dict[str, Any], logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the loss and the advantages of rollq's algorithm with these settings."""
    sections = {
        "model": {"path": "-"},
        "data": {"train": "-"},
        "rewards": [{"type": "math"}],
        "algorithm": settings,
        "generate": {"max_new_tokens": TOKENS},
    }
    algorithm = load_algorithm(Inputs(Job.model_validate(sections), Path()))
    samples = [sample_of(row) for row in range(len(MASK))]
    algorithm.prepare(samples)
    trained = [sample for example in algorithm.examples(samples) for sample in example]
    rows = [sample.tokens.prompt[0] for sample in trained]
    batch = MicroBatch(trained, TokenScores(logprobs[rows][MASK[rows]]))
    advantages = torch.tensor([sample.advantage for sample in samples])
    return algorithm.loss(batch) / algorithm.denominator(samples), advantages


def common(folder: str) -> dict[str, Any]:
    """Returns the settings that every TRL trainer gets."""
    return {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": "none"}


def no_reward(**unused: object) -> None:
    """Stands in for the reward function that the trainers want, and never get to call."""


def policy_gradient_loss(trainer: Any, logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Returns a TRL trainer's loss, with our tensors in place of its model's outputs."""
    trainer.model.eval()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, OLD, None)
    tensors = {
        **dict.fromkeys(("prompt_ids", "completion_ids"), IDS),
        **dict.fromkeys(("prompt_mask", "completion_mask"), MASK.long()),
        "advantages": advantages,
        "old_per_token_logps": OLD,
        "old_logps": (OLD * MASK).sum(-1),
        "ref_per_token_logps": REFERENCE,
        "sampling_per_token_logps": SAMPLER,
        "num_items_in_batch": MASK.sum(),
    }
    return trainer._compute_loss(trainer.model, tensors)


def grpo(folder: str, logprobs: Tensor, advantages: Tensor, **settings: Any) -> Tensor:
    settings |= {"max_completion_length": TOKENS, "use_bias_correction_kl": False}
    trainer = GRPOTrainer(folder, no_reward, GRPOConfig(**common(folder), **settings), DATA)
    trainer.use_vllm = "vllm_importance_sampling_mode" in settings
    return policy_gradient_loss(trainer, logprobs, advantages)


def rloo(folder: str, logprobs: Tensor, advantages: Tensor) -> Tensor:
    trainer = RLOOTrainer(folder, no_reward, RLOOConfig(**common(folder)), DATA)
    return policy_gradient_loss(trainer, logprobs, advantages)


def online_dpo(folder: str, logprobs: Tensor, advantages: Tensor, **settings: Any) -> Tensor:
    config = OnlineDPOConfig(**common(folder), **settings)
    trainer = OnlineDPOTrainer(
        folder,
        reward_funcs=no_reward,
        args=config,
        train_dataset=DATA,
        processing_class=make_tokenizer(),
    )
    losses: list[Tensor] = []
    trainer._generate = lambda *_: (IDS, MASK.long(), IDS, MASK.long(), None)
    trainer._forward = lambda model, *_: logprobs if model is trainer.model else REFERENCE
    trainer._calculate_rewards_from_functions = lambda **_: REWARDS.clone()
    trainer.accelerator.backward = losses.append
    trainer.training_step(trainer.model, {"prompt": ["a"] * PROMPTS})
    return losses[0]


CASES: list[tuple[dict[str, Any], TrlLoss]] = [
    ({"beta": 0.1}, partial(grpo, loss_type="dapo", beta=0.1)),
    ({"aggregation": "sequence_mean", "beta": 0.1}, partial(grpo, loss_type="grpo", beta=0.1)),
    ({"type": "dapo"}, partial(grpo, loss_type="dapo", epsilon_high=0.28)),
    ({"type": "dr_grpo"}, partial(grpo, loss_type="dr_grpo")),
    ({"type": "cispo", "epsilon_high": 0.2}, partial(grpo, loss_type="cispo", epsilon_high=1.2)),
    (
        {"type": "gspo"},
        partial(
            grpo,
            loss_type="grpo",
            importance_sampling_level="sequence",
            epsilon=3e-4,
            epsilon_high=4e-4,
        ),
    ),
    (
        {"importance_cap": 1.2},
        partial(
            grpo,
            loss_type="dapo",
            vllm_importance_sampling_mode="token_truncate",
            vllm_importance_sampling_clip_max=1.2,
        ),
    ),
    ({"type": "rloo"}, rloo),
    ({"type": "online_dpo"}, partial(online_dpo, beta=0.1)),
    (
        {"type": "online_dpo", "loss": "ipo", "beta": 0.5},
        partial(online_dpo, beta=0.5, loss_type="ipo"),
    ),
]


def main(folder: str) -> None:
    make_model(Path(folder))
    worst = 0.0
    print("| algorithm | loss | difference | largest in the gradient |\n|---|---|---|---|")
    for settings, trl_loss in CASES:
        logprobs = NEW.clone().requires_grad_()
        ours, advantages = rollq_loss(settings, logprobs)
        difference = ours - trl_loss(folder, logprobs, advantages)
        (gradient,) = torch.autograd.grad(difference, logprobs)
        loss_gap = difference.abs().item()
        gradient_gap = gradient.abs().max().item()
        print(f"| {settings} | {ours.item():.5f} | {loss_gap:.1e} | {gradient_gap:.1e} |")
        # NumPy's maximum keeps a NaN, which then fails the comparison below.
        worst = float(np.max([worst, loss_gap, gradient_gap]))
    if not worst <= TOLERANCE:
        sys.exit(f"They differ by {worst:.1e}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
