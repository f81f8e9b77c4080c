"""Measures the size of a bfloat16 version's delta at a learning rate of 1e-6."""

from pathlib import Path

from ops.benchmark import workloads
from ops.benchmark.measure import show
from rollq.workers.execution.inline import run_inline
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.version_store import VersionStore
from tests.drivers import submit_inline

# Few tokens, as a CPU without bfloat16 instructions is slow at it.
SIZES = ["train.prompts_per_step=1", "generate.rollouts_per_prompt=4", "generate.max_new_tokens=8"]


def main(folder: Path, repeats: int) -> None:
    """Trains one step for each repeat, and opens each version as another machine would.

    Opening a version checks every byte of it against the trainer's.
    """
    settings = ["model.dtype=bfloat16", "train.learning_rate=1e-6", "train.steps=1000"]
    ledger, store, job_id = submit_inline(workloads.waiting(folder, 0, *SIZES, *settings))
    metrics: dict[int, dict[str, float]] = {}
    with VersionStore(JobStore(store, job_id), folder / "another-node") as versions:
        for _ in run_inline(ledger, store, job_id):
            state = ledger.read(job_id)
            if state.step and state.step not in metrics:
                with versions.open(state, state.step):
                    metrics[state.step] = state.records[state.step].metrics
            if state.step > repeats:
                break
    snapshot, *deltas = metrics.values()
    full_size = snapshot["update/publish_bytes"]
    show("snapshot, MB", [full_size / 1e6])
    show("delta, % of that", (100 * step["update/publish_bytes"] / full_size for step in deltas))
    show("seconds to publish a delta", (step["update/publish_seconds"] for step in deltas))
