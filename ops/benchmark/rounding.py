"""Measures how fast a bfloat16 job learns with each rounding, beside the same job in float32."""

import tempfile
from pathlib import Path
from statistics import fmean, median

from ops.benchmark.measure import show
from rollq.examples import job_file
from tests.drivers import train

ARMS = {
    "float32": ["model.dtype=float32"],
    "bfloat16, unbiased": ["model.dtype=bfloat16", "train.rounding=unbiased"],
    "bfloat16, nearest": ["model.dtype=bfloat16", "train.rounding=nearest"],
}
# For each learning rate, the first and last step of the spans that rewards are averaged over.
SPANS = {1e-5: [(2, 7), (10, 14)], 1e-6: [(6, 15), (16, 25)]}


def main(folder: Path, repeats: int) -> None:
    """Trains `example:arithmetic` with one seed for each repeat."""
    for rate, spans in SPANS.items():
        steps = spans[-1][1]
        for arm, settings in ARMS.items():
            settings = [*settings, f"train.learning_rate={rate}", f"train.steps={steps}"]
            runs = [_metrics(folder, f"seed={seed}", *settings) for seed in range(repeats)]
            for first, last in spans:
                rewards = (fmean(run["reward"][first - 1 : last]) for run in runs)
                show(f"{rate:g}, {arm}: reward of steps {first} to {last}", rewards)
            # The median leaves out the few versions that are snapshots, such as the first and last.
            sizes = (median(run["bytes"]) / 1e6 for run in runs)
            show(f"{rate:g}, {arm}: MB published in the median step", sizes)


def _metrics(folder: Path, *settings: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(dir=folder) as store:
        run = train(job_file("example:arithmetic"), *settings, store_url=store)
        return {"reward": run.metric("reward/mean"), "bytes": run.metric("update/publish_bytes")}
