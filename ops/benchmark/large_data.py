"""Submits a million prompts, and compares the time of a step with that on a hundred."""

import json
from pathlib import Path

import numpy as np
import pyarrow.json
import pyarrow.parquet as pq

from ops.benchmark.measure import measure, show
from rollq.pipeline.system.processes import PYTHON
from tests.drivers import train
from tests.processes.services import redis_server
from tests.tiny import make_model, write_job

ROWS = 1_000_000


def write_rows(file: Path, count: int) -> Path:
    """Writes a JSONL file in verl's layout, at about 500 bytes a row."""
    with file.open("w") as lines:
        for n in range(count):
            prompt = [{"role": "user", "content": f"{n} " + "bad cage " * 36}]
            row = {"data_source": "sums", "prompt": prompt, "extra_info": {"index": n}}
            row["reward_model"] = {"style": "rule", "ground_truth": str(n)}
            print(json.dumps(row), file=lines)
    return file


def main(folder: Path, repeats: int) -> None:
    model = make_model(folder / "model", chat_template="{{ messages[0].content[:8] }}")
    job = write_job(folder, model, rewards=[{"type": "exact"}, {"type": "repetition"}])
    large = write_rows(folder / "l.jsonl", ROWS)
    small = write_rows(folder / "s.jsonl", 100)
    pq.write_table(pyarrow.json.read_json(large), folder / "l.parquet")
    with redis_server() as url:
        for file in (large, folder / "l.parquet"):
            command = [*PYTHON, "-m", "rollq", "submit", str(job), f"data.train={file}"]
            runs = [measure(command, {"ROLLQ_REDIS_URL": url}) for _ in range(repeats)]
            show(f"submitting {file.suffix}: seconds", (run.seconds for run in runs))
            show(f"submitting {file.suffix}: peak memory, GB", (run.peak_gb for run in runs))
    # The first steps load the model, and each later run of 30 steps is a repeat.
    steps = f"train.steps={30 * repeats + 5}"
    seconds = [
        train(job, f"data.train={f}", steps).metric("step/seconds")[5:] for f in (large, small)
    ]
    medians = np.median(np.reshape(seconds, (2, repeats, 30)), axis=-1)
    show(f"a step on {ROWS:,} rows / on 100", medians[0] / medians[1])
