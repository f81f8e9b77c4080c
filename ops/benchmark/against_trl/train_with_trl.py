"""Trains a rollq job with TRL's GRPOTrainer. Runs in TRL's environment, which has no rollq."""

import argparse
import json
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepTimer(TrainerCallback):  # type: ignore[misc]
    """Times each step, and calls `evaluate` between steps, off the clock."""

    def __init__(self, evaluate: Callable[[int], dict[str, float]]) -> None:
        self._evaluate = evaluate
        # By step, from 0.
        self.lines: list[dict[str, float]] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._end_step({})

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._end_step({"step/seconds": time.perf_counter() - self._started})

    def _end_step(self, metrics: dict[str, float]) -> None:
        step = len(self.lines)
        self.lines.append({"step": step, **metrics, **self._evaluate(step)})
        self._started = time.perf_counter()


def read_chats(file: str) -> list[dict[str, Any]]:
    rows = map(json.loads, Path(file).read_text().splitlines())
    return [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]


def greedy_responses(trainer: GRPOTrainer, chats: list[dict[str, Any]], tokens: int) -> list[str]:
    tokenizer = trainer.processing_class
    inputs = tokenizer.apply_chat_template(
        [chat["prompt"] for chat in chats],
        add_generation_prompt=True,
        padding=True,
        tokenizer_kwargs={"padding_side": "left"},
        return_tensors="pt",
    )
    ids = trainer.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)
    return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def replaying(folder: Path) -> Callable[[list[Any], GRPOTrainer], dict[str, Any]]:
    """Returns what gives TRL the responses of a rollq run, in place of its own sampling."""
    files = sorted(folder.iterdir())

    def rollouts(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        # TRL renders the prompts, and later scores the responses, by itself.
        chats = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)
        responses = pq.read_table(files[trainer.state.global_step])["response_ids"].to_pylist()
        return {"prompt_ids": chats["input_ids"], "completion_ids": responses, "logprobs": None}

    return rollouts


def main(job_file: Path, out: Path, continuous: bool, rollouts: Path | None) -> None:
    job = json.loads(job_file.read_text())
    generate = job["generate"]
    train = job["train"]
    source, _, name = job["rewards"][0]["function"].rpartition(":")
    function = runpy.run_path(source)[name]

    def reward(completions: list[Any], answer: list[str], **unused: object) -> Any:
        return function([completion[0]["content"] for completion in completions], answer=answer)

    def evaluate(step: int) -> dict[str, float]:
        if "eval" not in job or step % job["eval"]["every"]:
            return {}
        chats = read_chats(job["data"]["eval"])[: job["eval"]["prompts"]]
        responses = greedy_responses(trainer, chats, generate["max_new_tokens"])
        scores = function(responses, answer=[chat["answer"] for chat in chats])
        return {"eval/reward_mean": fmean(scores)}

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
    timer = StepTimer(evaluate)
    dataset = Dataset.from_list(read_chats(job["data"]["train"]))
    trainer = GRPOTrainer(
        job["model"]["path"],
        reward,
        config,
        dataset,
        callbacks=[timer],
        rollout_func=replaying(rollouts) if rollouts else None,
    )
    trainer.train()
    if rollouts:
        trainer.save_model(str(out / "model"))
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    for line, entry in zip(timer.lines[1:], logs, strict=True):
        line["reward/mean"] = entry["reward"]
        line["update/grad_norm"] = entry["grad_norm"]
        line["generate/response_len_mean"] = entry["completions/mean_length"]
    # As in rollq, there is a step 0 only if it is evaluated.
    lines = timer.lines if "eval" in job else timer.lines[1:]
    (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job_file", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--continuous", action="store_true", help="Use continuous batching.")
    parser.add_argument("--rollouts", type=Path, help="Train on those of a rollq run.")
    main(**vars(parser.parse_args()))
