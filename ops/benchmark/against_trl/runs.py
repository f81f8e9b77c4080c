"""Trains a job with rollq or with TRL, and reads what that measured."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

from ops.benchmark.measure import measure
from rollq.local.stack import find_redis_server
from rollq.pipeline.models.fast_path.tree import build_tree
from rollq.pipeline.system.processes import PYTHON


@dataclass
class Result:
    """What one training run measured: each step's metrics, and the peak of its memory."""

    steps: list[dict[str, float]]
    peak_gb: float
    # The distinct tokens of each step, in rollq's runs.
    tokens: list[int]

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)

    @property
    def seconds(self) -> float:
        """The mean time of a step after the first, which loads the model and warms up."""
        return fmean(step["step/seconds"] for step in self.steps[1:])


def run_rollq(job: Path, *options: str, keep_as: Path | None = None) -> Result:
    if not find_redis_server():
        raise SystemExit("There is no redis-server, so rollq would run inline. Run `make install`.")
    out = job.with_name("out")
    command = [*PYTHON, "-m", "rollq", "run", str(job), "--no-ui", "--out", str(out), *options]
    return _run(command, out, keep_as)


def run_trl(job: Path, python: Path, *options: str, keep_as: Path | None = None) -> Result:
    script = Path(__file__).with_name("train_with_trl.py")
    out = job.with_name("out")
    return _run([str(python), str(script), str(job), str(out), *options], out, keep_as)


def _run(command: list[str], out: Path, keep_as: Path | None) -> Result:
    """Measures a training command, reads what it wrote to `out`, and moves or deletes that."""
    out.mkdir()
    peak_gb = measure(command, {"ROLLQ_HOME": str(out / "home")}).peak_gb
    steps = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    tables = [pq.read_table(file).to_pylist() for file in sorted(out.glob("rollouts/*"))]
    trees = [
        build_tree([r["prompt_ids"] + r["response_ids"][:-1] for r in rows]) for rows in tables
    ]
    if keep_as:
        out.rename(keep_as)
    else:
        shutil.rmtree(out)
    return Result(steps, peak_gb, [len(tree.tokens) for tree in trees])
