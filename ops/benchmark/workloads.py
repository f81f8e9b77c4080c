"""The jobs that the benchmarks train. Their data is in order, so that TRL gets the same."""

import json
import random
import re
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
    """Writes a job with long responses, on GSM8K."""
    problems = gsm8k_split(gsm8k, "train")
    rows = [{"prompt": problem["question"], "answer": ""} for problem in problems]
    sizes = ["train.steps=3", "train.prompts_per_step=2", "generate.max_new_tokens=96"]
    sizes += ["train.learning_rate=1e-6"]
    return _write(folder, rows, seed, [*sizes, f"rewards.0.function={folder}/rewards.py:digits"])


def calculator(folder: Path, seed: int, gsm8k: Path | None, *overrides: str) -> Path:
    """Writes a job on the calculator steps in GSM8K's solutions, with its test split's held out."""
    held_out = _calculator_steps(gsm8k_split(gsm8k, "test"))
    seen = {row["prompt"] for row in held_out}
    rows = [
        row for row in _calculator_steps(gsm8k_split(gsm8k, "train")) if row["prompt"] not in seen
    ]
    # Every seed is evaluated on the same ones.
    random.Random(0).shuffle(held_out)
    folder.mkdir(parents=True, exist_ok=True)
    _write_rows(folder / "eval.jsonl", held_out)
    return _write(folder, rows, seed, [f"data.eval={folder}/eval.jsonl", *overrides])


def waiting(folder: Path, seconds: float, *overrides: str) -> Path:
    """Writes the short job with a reward that waits, and whose scores differ in every group."""
    reward = {"type": "python", "function": f"{folder}/rewards.py:slow", "micro_batch_size": 9999}
    reward["kwargs"] = {"seconds": seconds}
    return short(
        folder, 0, f"rewards.0={json.dumps(reward)}", "train.learning_rate=1e-7", *overrides
    )


def gsm8k_split(train_file: Path | None, split: str) -> list[dict[str, str]]:
    """Reads a split of GSM8K from the folder of its train.jsonl, or without one from the hub."""
    if train_file:
        return list(map(json.loads, train_file.with_stem(split).read_bytes().splitlines()))
    import datasets

    return list(datasets.load_dataset("openai/gsm8k", "main", split=split))


def _calculator_steps(problems: list[dict[str, str]]) -> list[dict[str, str]]:
    """Makes a row of each distinct step that calculates a whole number, such as <<9*2=18>>."""
    results = {
        expression: result
        for problem in problems
        for expression, result in re.findall(r"<<([^=>]+)=(\d+)>>", problem["answer"])
        if re.search(r"[-+*/]", expression[1:])
    }
    return [{"prompt": f"What is {asked}?", "answer": result} for asked, result in results.items()]


def _write_rows(file: Path, rows: list[dict[str, str]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write(folder: Path, rows: list[dict[str, str]], seed: int, overrides: list[str]) -> Path:
    """Writes the data, the rewards and the resolved job to `folder`, and returns the job file."""
    folder.mkdir(parents=True, exist_ok=True)
    random.Random(seed).shuffle(rows)
    _write_rows(folder / "train.jsonl", rows[:400])
    (folder / "rewards.py").write_text(REWARDS)
    data = [f"data.train={folder}/train.jsonl", "data.shuffle=false", f"seed={seed}"]
    job = load_job(job_file("example:arithmetic"), [*data, *overrides])
    (folder / "job.json").write_text(job.model_dump_json(exclude_none=True))
    return folder / "job.json"
