"""Compares submitting a sweep of 20 jobs with submitting one, in time and in store space."""

import json
import resource
import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from ops.benchmark.measure import measure, show
from ops.benchmark.workloads import gsm8k_split
from rollq.pipeline.preflight.copy_model import SMALL_FILES
from rollq.pipeline.system.processes import PYTHON
from rollq.workers.store.manifests import size_of
from tests.processes.services import redis_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = "train.learning_rate=1e-6,2e-6,5e-6,1e-5,2e-5"
SWEEPS = {
    "learning rate and seed": (RATES, "seed=0,1,2,3"),
    "learning rate, group size and LoRA rank": (
        RATES,
        "generate.rollouts_per_prompt=4,8",
        "lora.rank=8,16",
    ),
}


class Cost(NamedTuple):
    seconds: float
    # Of the command and all that it started.
    cpu_seconds: float
    store_mb: float


def write_gsm8k_job(folder: Path, gsm8k: Path | None) -> Path:
    """Writes a job on all of GSM8K, whose model is a local folder and so goes into the store."""
    files = snapshot_download(MODEL, allow_patterns=[*SMALL_FILES, "model.safetensors"])
    shutil.copytree(files, folder / "model")
    for split in ("train", "test"):
        lines = (json.dumps(row) + "\n" for row in gsm8k_split(gsm8k, split))
        (folder / f"{split}.jsonl").write_text("".join(lines))
    job = {
        "model": "./model",
        "data": {"train": "train.jsonl", "eval": "test.jsonl"},
        "rewards": [{"type": "math"}],
    }
    (folder / "gsm8k.json").write_text(json.dumps(job))
    return folder / "gsm8k.json"


def submit(store: Path, *arguments: str) -> Cost:
    """Submits to an empty queue and an empty store."""
    with redis_server() as url:
        settings = {"ROLLQ_REDIS_URL": url, "ROLLQ_STORE": str(store)}
        before = _cpu_seconds()
        run = measure([*PYTHON, "-m", "rollq", "submit", *arguments], settings)
        cost = Cost(run.seconds, _cpu_seconds() - before, size_of(store) / 1e6)
    shutil.rmtree(store)
    return cost


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(folder: Path, repeats: int, gsm8k: Path | None) -> None:
    jobs = {"GSM8K": str(write_gsm8k_job(folder, gsm8k)), "arithmetic": "example:arithmetic"}
    for job_name, job in jobs.items():
        for sweep_name, sweep in SWEEPS.items():
            first = [swept.partition(",")[0] for swept in sweep]
            options = [f"--sweep={swept}" for swept in sweep]
            pairs = [
                (submit(folder / "store", job, *first), submit(folder / "store", job, *options))
                for _ in range(repeats)
            ]
            for index, unit in enumerate(("seconds", "CPU seconds", "MB in the store")):
                label = f"{job_name}, {sweep_name}: {unit}"
                show(f"{label} of one job", (one[index] for one, _ in pairs))
                show(f"{label} of 20 / of one", (many[index] / one[index] for one, many in pairs))
