"""The jobs that the benchmarks train. Their data is in order, so that TRL gets the same."""

import json
import random
from pathlib import Path

from rollq.examples import job_file
from rollq.schemas.job_file import load_job

REWARDS = """
import time

def digits(completions, **unused):
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]

def slow(completions, seconds):
    time.sleep(seconds)
    return [len(set(text)) / 20 for text in completions]
"""


def short(folder: Path, seed: int = 0, *overrides: str) -> Path:
    """Writes a job with short responses: `example:arithmetic` for 5 steps."""
    rows = job_file("example:arithmetic").with_name("train.jsonl").read_text().splitlines()
    return _write(folder, list(map(json.loads, rows)), seed, ["train.steps=5", *overrides])


def long(folder: Path, seed: int, gsm8k: Path | None) -> Path:
    """Writes a job with long responses, on GSM8K from that file or else from the hub."""
    if gsm8k:
        problems = list(map(json.loads, gsm8k.read_bytes().splitlines()))
    else:
        import datasets

        problems = list(datasets.load_dataset("openai/gsm8k", "main", split="train"))
    rows = [{"prompt": problem["question"], "answer": ""} for problem in problems]
    sizes = ["train.steps=3", "train.prompts_per_step=2", "generate.max_new_tokens=96"]
    # One group to a micro-batch, which repeats no token and halves the activations.
    sizes += ["train.learning_rate=1e-6", "train.micro_batch_tokens=1024"]
    return _write(folder, rows, seed, [*sizes, f"rewards.0.function={folder}/rewards.py:digits"])


def waiting(folder: Path, seconds: float, *overrides: str) -> Path:
    """Writes the short job with a reward that waits, and whose scores differ in every group."""
    reward = {"type": "python", "function": f"{folder}/rewards.py:slow", "micro_batch_size": 9999}
    reward["kwargs"] = {"seconds": seconds}
    return short(
        folder, 0, f"rewards.0={json.dumps(reward)}", "train.learning_rate=1e-7", *overrides
    )


def _write(folder: Path, rows: list[dict[str, str]], seed: int, overrides: list[str]) -> Path:
    """Writes the data, the rewards and the resolved job to `folder`, and returns the job file."""
    folder.mkdir(parents=True, exist_ok=True)
    random.Random(seed).shuffle(rows)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:400]))
    (folder / "rewards.py").write_text(REWARDS)
    data = [f"data.train={folder}/train.jsonl", "data.shuffle=false", f"seed={seed}"]
    job = load_job(job_file("example:arithmetic"), [*data, *overrides])
    (folder / "job.json").write_text(job.model_dump_json(exclude_none=True))
    return folder / "job.json"
