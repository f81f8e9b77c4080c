"""Measures steps of many tokens or wide rows, on real workers whose model does no arithmetic."""

import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.parquet as pq
import redis

from ops.benchmark.measure import measure, show
from ops.benchmark.stubbed_worker import WORDS
from rollq.pipeline.system.processes import PYTHON
from rollq.schemas.metrics import Metrics
from rollq.workers.store.manifests import size_of
from tests.processes.pool import Pool
from tests.processes.services import running, wait_until
from tests.tiny import VOCABULARY, make_model, make_tokenizer, write_job

LENGTH = 16_000
GROUP = 10
PROMPTS = 100
TOKENS = PROMPTS * GROUP * LENGTH
# It has every per-token column, and keeps the most for each token.
HEAVIEST = ["algorithm={type: ppo, beta: 0.01}", "model.dtype=bfloat16"]
WIDE_ROWS = 3
WIDE_ROW_BYTES = 4 * 2**20
WIDE_STEP = ["train.prompts_per_step=72", "generate={rollouts_per_prompt: 8, max_new_tokens: 16}"]
REWARD = """
def share_of_a(completions, **unused):
    return [completion.count("a") / len(completion) for completion in completions]
"""


class Step(NamedTuple):
    """What was measured of a job of one step, from its submission until MLflow had it."""

    job_id: str
    metrics: Metrics
    # The least time that was left on the lease of a unit or of the optimiser.
    lease_seconds_left: float
    # The longest that a worker's thread was kept waiting, which bounds any hold on the GIL.
    longest_wait: float
    redis_bytes: int


class StubbedPool(Pool):
    """An updater, a sampler and a reward worker, with the default lease."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, with_mlflow_server=False)
        self._waits = folder / "waits"
        waits = self.enter_context(self._waits.open("a"))
        processes = []
        for stages in ("update", "generate,logprob", "reward"):
            command = [sys.executable, "-m", "ops.benchmark.stubbed_worker", stages]
            worker = running(command, self.environment, stdout=waits, stderr=self.log)
            processes.append(self.enter_context(worker))
        self.updater = psutil.Process(processes[0].pid)
        wait_until(lambda: len(self.ledger.live_workers()) == len(processes), 600)

    def run(self, job: Path, *overrides: str) -> Step:
        server = redis.from_url(self.redis_url)
        job_id = self.client.submit(job, overrides)
        started = time.time()
        written_before = server.info()["total_net_input_bytes"]
        seconds_left = self._least_lease_left(job_id)
        finished = self.finish(job_id)
        assert finished.state.state == "succeeded", finished.state.error
        waits = [map(float, line.split()) for line in self._waits.read_text().splitlines()]
        return Step(
            job_id,
            finished.records[0].metrics,
            seconds_left,
            max((waited for end, waited in waits if end > started), default=0.0),
            server.info()["total_net_input_bytes"] - written_before,
        )

    def _least_lease_left(self, job_id: str) -> float:
        """Watches a job until it is at rest, and returns the least time left on any lease."""
        least = float("inf")
        while True:
            now = time.time()
            state = self.ledger.read(job_id)
            if state.has_ended and state.is_at_rest:
                return least
            assert state.state != "paused", state.error
            leases = [state.holder, *(entry.lease for entry in state.units.values())]
            least = min([least, *(lease.expires - now for lease in leases if lease)])
            time.sleep(0.2)


def main(folder: Path, repeats: int) -> None:
    model = _make_model(folder / "model")
    sizes = {"rollouts_per_prompt": GROUP, "max_new_tokens": LENGTH, "engine": "transformers"}
    train = {"steps": 1, "prompts_per_step": PROMPTS, "micro_batch_tokens": 16_384}
    job = write_job(folder, model, code=REWARD, generate=sizes, train=train)
    with StubbedPool(folder) as pool:
        pool.run(job, "train.prompts_per_step=1")  # So that every worker has done its imports.
        idle_bytes = pool.updater.memory_info().rss
        smaller = [pool.run(job, f"train.prompts_per_step={PROMPTS // 10}") for _ in range(repeats)]
        larger = [pool.run(job) for _ in range(repeats)]
        _show_steps("GRPO", larger, idle_bytes)
        for name in ("step/seconds", "update/seconds"):
            pairs = zip(larger, smaller, strict=True)
            show(
                f"10x the tokens: {name} / base",
                (a.metrics[name] / b.metrics[name] for a, b in pairs),
            )
        command = [*PYTHON, "-m", "rollq", "rollouts", larger[0].job_id, "--groups", "1"]
        runs = [measure(command, pool.environment) for _ in range(repeats)]
        show("`rollq rollouts --groups 1` on it: peak memory, GB", (run.peak_gb for run in runs))
        _show_steps("PPO in bfloat16", [pool.run(job, *HEAVIEST)], idle_bytes)
        _show_wide_rows(pool, folder / "wide", model)


def _make_model(folder: Path) -> Path:
    """Makes a tiny model whose tokens have four letters, as real ones do on average."""
    make_model(folder, vocab_size=WORDS.stop, max_position_embeddings=2 * LENGTH)
    words = [f"{number:04x}" for number in range(0xA000, 0xA000 + WORDS.stop - len(VOCABULARY))]
    make_tokenizer(tokens=[*VOCABULARY, *words]).save_pretrained(folder)
    return folder


def _show_steps(algorithm: str, steps: list[Step], idle_bytes: int) -> None:
    name = f"{algorithm}, {TOKENS / 1e6:.0f}M tokens"
    added = [step.metrics["update/peak_memory_mb"] * 2**20 - idle_bytes for step in steps]
    show(f"{name}: seconds", (step.metrics["step/seconds"] for step in steps))
    show(f"{name}: least seconds left on a lease", (step.lease_seconds_left for step in steps))
    show(f"{name}: longest wait for the GIL, seconds", (step.longest_wait for step in steps))
    show(f"{name}: added to the updater, GB", (size / 1e9 for size in added))
    show(f"{name}: added to the updater, bytes a token", (size / TOKENS for size in added))


def _show_wide_rows(pool: StubbedPool, folder: Path, model: Path) -> None:
    """Runs 576 rollouts of rows of 4 MiB, exports them, and shows what they cost."""
    texts = [random.Random(n).randbytes(WIDE_ROW_BYTES // 2).hex() for n in range(WIDE_ROWS)]
    rows = [{"prompt": "bcd", "tests": text} for text in texts]
    step = pool.run(write_job(folder, model, rows, REWARD, train={"steps": 1}), *WIDE_STEP)
    name = "576 rollouts of rows of 4 MiB"
    show(f"{name}: seconds", [step.metrics["step/seconds"]])
    show(f"{name}: MB written to Redis", [step.redis_bytes / 1e6])
    stored = pool.folder / "store/jobs" / step.job_id / "rollouts"
    show(f"{name}: MB of stored rollouts", [size_of(stored) / 1e6])
    pool.client.export(step.job_id, folder / "out")
    exported = pq.ParquetFile(folder / "out/rollouts/step-000001.parquet")
    lengths = [len(part["data"][0].as_py()) for part in exported.iter_batches(1, columns=["data"])]
    assert len(lengths) == 576
    assert min(lengths) > WIDE_ROW_BYTES
    show(f"{name}: MB of exported rollouts", [size_of(folder / "out/rollouts") / 1e6])
