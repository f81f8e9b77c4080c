"""Has TRL train on the rollouts of a rollq run, which takes chance out of their comparison."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ops.benchmark import workloads
from ops.benchmark.against_trl.runs import Result, run_rollq, run_trl
from ops.benchmark.measure import show
from rollq.schemas.job_file import load_job

SETTINGS = ("train.steps=8", "eval={every: 4, prompts: 128, temperature: 0}")


def main(folder: Path, repeats: int, trl_python: Path, gsm8k: Path | None) -> None:
    runs = [_compare(folder / str(seed), seed, trl_python, gsm8k) for seed in range(repeats)]
    for label in runs[0]:
        show(label, (run[label] for run in runs))


def _compare(folder: Path, seed: int, trl_python: Path, gsm8k: Path | None) -> dict[str, float]:
    """Runs rollq and then TRL with one seed, and returns the figures by their labels."""
    job = workloads.calculator(folder, seed, gsm8k, *SETTINGS)
    ours = run_rollq(job, keep_as=folder / "rollq")
    rollouts = str(folder / "rollq/rollouts")
    trl = run_trl(job, trl_python, "--rollouts", rollouts, keep_as=folder / "trl")
    start = _weights(load_job(job).model.path)
    our_change = _weights(folder / "rollq/model") - start
    trl_change = _weights(folder / "trl/model") - start
    accuracies = _values(ours, "eval/reward_mean")
    return {
        "rollq's final accuracy": accuracies[-1].item(),
        "largest gap in accuracy": _largest_gap(ours, trl, "eval/reward_mean"),
        "largest gap in a step's mean reward": _largest_gap(ours, trl, "reward/mean"),
        "largest gradient norm": _values(ours, "update/grad_norm").max().item(),
        "largest gap in gradient norm": _largest_gap(ours, trl, "update/grad_norm"),
        "distance between the final weights / how far TRL's moved": (
            (our_change - trl_change).norm() / trl_change.norm()
        ).item(),
    }


def _weights(model: Path | str) -> torch.Tensor:
    """Loads a model's weights as one vector."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.nn.utils.parameters_to_vector(loaded.parameters()).detach().double()


def _values(result: Result, metric: str) -> torch.Tensor:
    return torch.tensor([step[metric] for step in result.steps if metric in step])


def _largest_gap(ours: Result, trl: Result, metric: str) -> float:
    return (_values(ours, metric) - _values(trl, metric)).abs().max().item()
