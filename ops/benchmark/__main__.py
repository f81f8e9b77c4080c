"""Runs the benchmarks of docs/performance.md. Nothing else should run on the machine meanwhile."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ops.benchmark import (
    deltas,
    episodes,
    fits,
    growth,
    large_data,
    large_step,
    long_attention,
    many_workers,
    overlap,
    plain_decoding,
    ranks,
    recipes,
    rounding,
    sweep,
)
from ops.benchmark.against_trl import learning, same_rollouts, speed
from rollq.pipeline.system.vllm_setup import has_vllm
from rollq.workers.tracking.mlflow_setup import set_environment


def main(
    names: Annotated[list[str] | None, typer.Argument(help="By default all.")] = None,
    repeats: int = 3,
    trl_python: Path = Path(".venv-trl/bin/python"),
    gsm8k: Annotated[
        Path | None, typer.Option(help="Its train.jsonl, beside test.jsonl, in place of the hub.")
    ] = None,
) -> None:
    benchmarks = {
        "short": lambda *given: speed.short(*given, trl_python),
        "long": lambda *given: speed.long(*given, trl_python, gsm8k),
        "learning": lambda *given: learning.main(*given, trl_python, gsm8k),
        "learning-chance": lambda *given: learning.chance(*given, gsm8k),
        "same-rollouts": lambda *given: same_rollouts.main(*given, trl_python, gsm8k),
        "trl-batching": lambda *given: speed.continuous_batching(*given, trl_python),
        "growth": growth.main,
        "plans": overlap.plans,
        "staleness": overlap.staleness,
        "stale-learning": overlap.stale_learning,
        "samplers": overlap.samplers,
        "many-workers": many_workers.main,
        "unit-cost": many_workers.unit_cost,
        "deltas": deltas.main,
        "rounding": rounding.main,
        "long-attention": long_attention.main,
        "plain-decoding": plain_decoding.main,
        "fits": fits.main,
        "large-step": large_step.main,
        "ranks": ranks.main,
        "large-data": large_data.main,
        "sweep": lambda *given: sweep.main(*given, gsm8k),
        "distill": lambda *given: recipes.distill(*given, gsm8k),
        "skip-solved": recipes.skip_solved,
        "slow-tools": episodes.slow_tools,
        "many-turns": episodes.many_turns,
    }
    if has_vllm():
        benchmarks["teacher-server"] = lambda *given: recipes.teacher_server(*given, gsm8k)
    if unknown := set(names or ()) - set(benchmarks):
        raise typer.BadParameter(f"{unknown.pop()} is none of {', '.join(benchmarks)}")
    set_environment()
    for name in names or benchmarks:
        print(f"\n| {name} | median (lowest to highest) of {repeats} |\n|---|---|", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ROLLQ_HOME"] = scratch
            benchmarks[name](Path(scratch), repeats)


typer.run(main)
