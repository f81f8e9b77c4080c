"""Submits a million prompts, and compares the time of a step with that on a hundred."""

import json
import statistics
import tempfile
from pathlib import Path

import pyarrow.json
import pyarrow.parquet as pq

from ops.benchmark.measure import measure, spread
from rollq.pipeline.processes import PYTHON
from tests.drivers import train
from tests.services import redis_server
from tests.tiny import make_model, write_job

ROWS = 1_000_000


def write_rows(file: Path, count: int) -> Path:
    """In verl's layout, at about 500 bytes a row."""
    with file.open("w") as lines:
        for n in range(count):
            prompt = [{"role": "user", "content": f"{n} " + "bad cage " * 36}]
            row = {"data_source": "sums", "prompt": prompt, "extra_info": {"index": n}}
            print(
                json.dumps(row | {"reward_model": {"style": "rule", "ground_truth": str(n)}}),
                file=lines,
            )
    return file


def main(repeats: int = 3) -> None:
    with tempfile.TemporaryDirectory() as name, redis_server() as url:
        folder = Path(name)
        model = make_model(folder / "model", chat_template="{{ messages[0].content[:8] }}")
        job = write_job(folder, model, rewards=[{"type": "exact"}, {"type": "repetition"}])
        large, small = write_rows(folder / "l.jsonl", ROWS), write_rows(folder / "s.jsonl", 100)
        pq.write_table(pyarrow.json.read_json(large), folder / "l.parquet")
        settings = {"ROLLQ_HOME": name, "ROLLQ_REDIS_URL": url}
        for file in (large, folder / "l.parquet"):
            command = [*PYTHON, "-m", "rollq", "submit", str(job), f"data.train={file}"]
            runs = [measure(command, settings) for _ in range(repeats)]
            seconds, gigabytes = spread(r.seconds for r in runs), spread(r.peak_gb for r in runs)
            print(f"submit {ROWS:,} rows of {file.suffix}: {seconds} s, {gigabytes} GB")
        steps = [
            [
                statistics.median(
                    train(job, f"data.train={file}", "train.steps=30").metric("step/seconds")
                )
                for file in (large, small)
            ]
            for _ in range(repeats)
        ]
        print(f"a step on {ROWS:,} rows / on 100: {spread(a / b for a, b in steps)}")


if __name__ == "__main__":
    main()
