"""Compares how rollq and TRL learn GSM8K's calculator steps, by step and by wall time."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ops.benchmark import workloads
from ops.benchmark.against_trl.runs import Result, run_rollq, run_trl
from ops.benchmark.measure import show

PLOT = Path(__file__).parents[3] / "docs/learning.png"
# At the example's own rate, accuracy can fall by two thirds within four steps.
SETTINGS = ("train.learning_rate=3e-6", "eval={prompts: 256, temperature: 0}")
# rollq goes on for longer, so that its curve shows what the time saved buys.
LENGTHS = {
    "rollq": ("train.steps=24", "eval.every=2"),
    "TRL": ("train.steps=16", "eval.every=4"),
}
COLOURS = {"rollq": "tab:blue", "TRL": "tab:orange"}


class Curves(NamedTuple):
    """One trainer's evaluations. The last two are [seeds, evaluations]."""

    steps: list[int]
    # Of training before each, without loading and evaluating.
    seconds: np.ndarray
    accuracy: np.ndarray


def main(folder: Path, repeats: int, trl_python: Path, gsm8k: Path | None) -> None:
    runs: dict[str, list[Result]] = {"rollq": [], "TRL": []}
    for seed in range(repeats):
        for name, length in LENGTHS.items():
            job = workloads.calculator(folder / f"{name}-{seed}", seed, gsm8k, *SETTINGS, *length)
            runs[name].append(run_rollq(job) if name == "rollq" else run_trl(job, trl_python))
    curves = {name: _curves_of(results) for name, results in runs.items()}
    for name, (steps, seconds, accuracy) in curves.items():
        for index, step in enumerate(steps):
            show(f"{name}: accuracy at step {step}", accuracy[:, index])
            show(f"{name}: mean accuracy at step {step}", [accuracy[:, index].mean()])
            show(f"{name}: seconds to step {step}", seconds[:, index])
    _show_time_to_level(curves["rollq"], curves["TRL"])
    _plot(curves)


def chance(folder: Path, repeats: int, gsm8k: Path | None) -> None:
    """Shows how far sampling alone moves rollq's accuracy, on the data of the first three seeds."""
    accuracies = []
    for repeat in range(repeats):
        other_draws = ("train.steps=8", "eval.every=8", f"seed={10 + repeat}")
        job = workloads.calculator(folder / str(repeat), repeat % 3, gsm8k, *SETTINGS, *other_draws)
        result = run_rollq(job, "--inline", "--threads", "1")
        accuracies.append(result.steps[-1]["eval/reward_mean"])
    show("accuracy at step 8", accuracies)
    show("its mean", [float(np.mean(accuracies))])


def _curves_of(results: list[Result]) -> Curves:
    seconds = []
    accuracy = []
    for result in results:
        lines = result.steps
        evaluated = [line["step"] for line in lines if "eval/reward_mean" in line]
        elapsed = np.cumsum([line.get("step/seconds", 0) for line in lines])
        # rollq's next step waits for an evaluation, and counts its time.
        evaluating = np.cumsum([0, *(line.get("eval/seconds", 0) for line in lines[:-1])])
        seconds.append((elapsed - evaluating)[evaluated])
        accuracy.append([lines[step]["eval/reward_mean"] for step in evaluated])
    return Curves(evaluated, np.array(seconds), np.array(accuracy))


def _show_time_to_level(ours: Curves, trl: Curves) -> None:
    """Prints when rollq's mean over the seeds is first as high as TRL's is at its end."""
    level = trl.accuracy.mean(0)[-1]
    show("TRL's final mean accuracy", [level])
    reached = np.flatnonzero(ours.accuracy.mean(0) >= level)
    if not len(reached):
        show("rollq does not reach it. Its highest mean", [ours.accuracy.mean(0).max()])
        return
    show("rollq reaches it at step", [ours.steps[reached[0]]])
    show("share of TRL's time by then", ours.seconds[:, reached[0]] / trl.seconds[:, -1])


def _plot(curves: dict[str, Curves]) -> None:
    """Draws each trainer's mean over the seeds, in a band from their lowest to their highest."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, (steps, seconds, accuracy) in curves.items():
        colour = COLOURS[name]
        for axes, places in ((by_step, steps), (by_time, seconds.mean(0))):
            axes.plot(places, accuracy.mean(0), marker="o", color=colour, label=name)
            axes.fill_between(places, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.2)
    by_step.set(xlabel="step", ylabel="held-out accuracy", xticks=curves["rollq"].steps[::2])
    by_time.set(xlabel="seconds of training, on 2 CPU cores")
    by_time.legend(loc="lower right")
    figure.savefig(PLOT, dpi=110)
