"""Trains a rollq job with TRL's GRPOTrainer. Runs in TRL's environment, which has no rollq."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepTimer(TrainerCallback):  # type: ignore[misc]
    """Notes the time when training begins, and when each step ends."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())

    on_step_end = on_train_begin


def main(job_file: Path, out: Path, continuous: bool) -> None:
    job = json.loads(job_file.read_text())
    generate = job["generate"]
    train = job["train"]
    source, _, name = job["rewards"][0]["function"].rpartition(":")
    function = runpy.run_path(source)[name]

    def reward(completions: list[Any], answer: list[str], **unused: object) -> Any:
        return function([completion[0]["content"] for completion in completions], answer=answer)

    rows = map(json.loads, Path(job["data"]["train"]).read_text().splitlines())
    chats = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    config = GRPOConfig(
        output_dir=str(out / "trl"),
        max_steps=train["steps"],
        per_device_train_batch_size=train["prompts_per_step"] * generate["rollouts_per_prompt"],
        num_generations=generate["rollouts_per_prompt"],
        max_completion_length=generate["max_new_tokens"],
        learning_rate=train["learning_rate"],
        lr_scheduler_type="constant",
        beta=0.0,
        seed=job["seed"],
        shuffle_dataset=False,
        # Both of TRL's defaults here would slow it down on a CPU.
        gradient_checkpointing=False,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        use_transformers_continuous_batching=continuous,
        # Else its cache takes most of the machine's memory.
        transformers_continuous_batching_config={"num_blocks": 64, "max_batch_tokens": 2048},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    timer = StepTimer()
    trainer = GRPOTrainer(
        job["model"]["path"], reward, config, Dataset.from_list(chats), callbacks=[timer]
    )
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    lines = [
        {
            "step/seconds": end - start,
            "reward/mean": entry["reward"],
            "generate/response_len_mean": entry["completions/mean_length"],
        }
        for start, end, entry in zip(timer.marks[:-1], timer.marks[1:], logs, strict=True)
    ]
    (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), continuous="--continuous" in sys.argv)
