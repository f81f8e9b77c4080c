"""Measures what is gained by running stages side by side, on real workers."""

import json
import signal
import time
from pathlib import Path
from statistics import fmean

from ops.benchmark import workloads
from ops.benchmark.measure import measure, show
from rollq.pipeline.system.processes import PYTHON
from rollq.schemas.rollouts import from_ipc
from rollq.workers.plan.planner import ready_units
from tests.processes.pool import Pool
from tests.processes.services import wait_until

SMALL = ["model=distilbert/distilgpt2", "train.prompts_per_step=2"]
STEPS = 8
BATCHES = 12
# From step 3 to step 6 the pipeline is neither filling nor draining.
STEADY = slice(2, 6)


def plans(folder: Path, repeats: int) -> None:
    """Compares the fused plan with the separate one, on a sampler and an updater of one thread."""

    def steps_after_the_first(seed: int, recompute: str) -> list[dict[str, float]]:
        sizes = ["train.steps=3", "train.prompts_per_step=8", "generate.prompts_per_batch=1"]
        job = workloads.waiting(folder, 0, *sizes, f"seed={seed}", f"train.recompute={recompute}")
        return [record.metrics for record in pool.finish(pool.client.submit(job), 900).records[1:]]

    def mean(steps: list[dict[str, float]], metric: str = "step/seconds") -> float:
        return fmean(step[metric] for step in steps)

    with Pool(folder, with_mlflow_server=False) as pool:
        pool.start("generate,logprob", "--threads", 1)
        pool.start("update", "--threads", 1)
        pool.start("reward")
        runs = [
            [steps_after_the_first(seed, recompute) for recompute in ("auto", "separate")]
            for seed in range(repeats)
        ]
    for side, plan in enumerate(("fused", "separate")):
        for part in ("step", "generate", "logprob", "update"):
            show(f"{plan}: {part}/seconds", (mean(run[side], f"{part}/seconds") for run in runs))
    show("steps a minute, fused / separate", (mean(apart) / mean(fused) for fused, apart in runs))


def staleness(folder: Path, repeats: int) -> None:
    """Compares staleness 1 with 0, given a reward that takes as long as the other stages."""

    def steps(wait: float, *overrides: str) -> list[dict[str, float]]:
        job = workloads.waiting(folder, wait, *SMALL, f"train.steps={STEPS}", *overrides)
        return [record.metrics for record in pool.finish(pool.client.submit(job), 900).records]

    def seconds(metrics: list[dict[str, float]]) -> float:
        return fmean(step["step/seconds"] for step in metrics[STEADY])

    with Pool(folder, with_mlflow_server=False) as pool:
        pool.start("generate,logprob,update", "--threads", 2)
        pool.start("reward")
        wait = seconds(steps(0))
        show("seconds that the reward waits", [wait])
        runs = [
            [seconds(steps(wait, f"train.staleness={n}")) for n in (0, 1)] for _ in range(repeats)
        ]
    show("steps a minute at staleness 0", (60 / fresh for fresh, _ in runs))
    show("steps a minute, staleness 1 / 0", (fresh / stale for fresh, stale in runs))


def stale_learning(folder: Path, repeats: int) -> None:
    """Shows how far the reward of `example:arithmetic` rises at staleness 1."""
    runs = []
    for seed in range(repeats):
        command = [*PYTHON, "-m", "rollq", "run", "example:arithmetic", "train.staleness=1"]
        out = folder / str(seed)
        measure([*command, f"seed={seed}", "--no-ui", "--out", str(out)], {})
        lines = (out / "metrics.jsonl").read_text().splitlines()
        runs.append([json.loads(line)["reward/mean"] for line in lines])
    show("reward of steps 1 and 2", (fmean(rewards[:2]) for rewards in runs))
    show("reward of the last 5 steps", (fmean(rewards[-5:]) for rewards in runs))


def samplers(folder: Path, repeats: int) -> None:
    """Compares the speed of generate on two workers with that on one.

    The worker for logprob is frozen meanwhile, as there is no core to spare for it.
    """

    def is_sampled(job_id: str) -> bool:
        return all(unit.stage == "logprob" for unit in ready_units(pool.ledger.read(job_id)))

    def tokens_a_second() -> float:
        sizes = [
            "train.steps=1",
            f"train.prompts_per_step={BATCHES}",
            "generate.prompts_per_batch=1",
            "train.recompute=separate",
        ]
        job_id = pool.client.submit(workloads.waiting(folder, 0, *SMALL, *sizes))
        wait_until(lambda: pool.ledger.read(job_id).holder, 300)
        logprob.send_signal(signal.SIGSTOP)
        wait_until(lambda: time.sleep(1) or is_sampled(job_id), 900)
        state = pool.ledger.read(job_id)
        spans = [span for span in state.spans if span.unit.stage == "generate"]
        fences = [state.units[span.unit].output for span in spans]
        batches = [pool.ledger.read_batch(job_id, fence) for fence in fences]
        tokens = sum(len(ids) for batch in batches for ids in from_ipc(batch)["response_ids"])
        pool.client.cancel(job_id)
        logprob.send_signal(signal.SIGCONT)
        # Each sampler loads the model once, and they do so side by side.
        loading = max(unit.report.load_seconds for unit in state.units.values() if unit.report)
        elapsed = max(span.end for span in spans) - min(span.start for span in spans)
        return tokens / (elapsed - loading)

    with Pool(folder, with_mlflow_server=False) as pool:
        pool.start("update")
        pool.start("reward")
        logprob = pool.start("logprob")
        runs = []
        for count in (1, 2):
            pool.start("generate")
            wait_until(lambda count=count: len(pool.ledger.live_workers()) == 3 + count, 300)
            runs.append([tokens_a_second() for _ in range(repeats)])
    show("tokens a second of one sampler", runs[0])
    show("two samplers / one", (two / one for one, two in zip(*runs, strict=True)))
