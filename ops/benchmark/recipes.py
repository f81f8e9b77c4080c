"""Measures what distillation and `data.skip_solved` achieve."""

import itertools
import json
import math
import os
import random
from pathlib import Path
from typing import NamedTuple

from ops.benchmark.measure import show
from ops.benchmark.workloads import gsm8k_split
from tests.drivers import Finished, train
from tests.tiny import make_model, python_reward, write_job
from tests.vllm.servers import API_KEY, vllm_server

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
DISTILLATION = {
    "rewards": None,
    "data": {"eval": "eval.jsonl"},
    "generate": {"rollouts_per_prompt": 1, "max_new_tokens": 64, "engine": "transformers"},
    "train": {"steps": 30, "prompts_per_step": 16, "learning_rate": 2e-5, "schedule": "linear"},
    "eval": {"every": 15, "prompts": 128},
}

LETTERS = "cdefgh"
# A trivial prompt has any response for an answer. Any other has its last letter, twice.
REPEATING = """
def repeats(completions, wanted):
    return [float(text.startswith(start)) for text, start in zip(completions, wanted)]
"""
HELD_OUT_REWARDS = (0.5, 0.8, 0.95)


class Effort(NamedTuple):
    """The tokens sampled for training until a held-out reward, or else until the run's end."""

    tokens: int
    got_there: bool


def distill(folder: Path, repeats: int, gsm8k: Path | None) -> None:
    """Has SmolLM2-360M teach 135M on GSM8K's questions, with one seed for each repeat."""
    job = _distillation(folder, gsm8k)
    runs = [_evaluations(train(job, f"seed={seed}"), "eval/teacher_kl") for seed in range(repeats)]
    for step in runs[0]:
        show(f"held-out KL to the teacher at step {step}, nats a token", (r[step] for r in runs))


def teacher_server(folder: Path, repeats: int, gsm8k: Path | None) -> None:
    """Compares the teacher's log-probs on a vLLM server with a local copy's. It needs vLLM."""
    job = _distillation(folder, gsm8k)
    os.environ["TEACHER_KEY"] = API_KEY
    with vllm_server(TEACHER, "teacher", "--max-model-len", 1024) as base_url:
        server = {"base_url": base_url, "model": "teacher", "api_key_env": "TEACHER_KEY"}
        gaps = []
        for seed in range(repeats):
            one_step = [f"seed={seed}", "train.steps=1", "data.eval=null", "eval=null"]
            local = train(job, *one_step).rollouts()
            remote = train(job, *one_step, f"algorithm.teacher={json.dumps(server)}").rollouts()
            pairs = [
                zip(here["teacher_logprobs"], there["teacher_logprobs"], strict=True)
                for here, there in zip(local, remote, strict=True)
            ]
            gaps.append(max(abs(a - b) for a, b in itertools.chain(*pairs)))
    show("largest gap between two log-probs of a token, nats", gaps)


def skip_solved(folder: Path, repeats: int) -> None:
    """Counts the tokens that a tiny model samples until it has a held-out reward."""
    job = _half_trivial(folder)
    arms = {
        "without": "data.skip_solved=null",
        "with": "data.skip_solved=0.9",
        # What a rule would save that knew the trivial prompts from the start.
        "trivial prompts removed": f"data.train={folder / 'to_learn.jsonl'}",
    }
    efforts = {
        arm: [_efforts(train(job, f"seed={seed}", setting)) for seed in range(repeats)]
        for arm, setting in arms.items()
    }
    for reward, arm in itertools.product(HELD_OUT_REWARDS, arms):
        of_arm = [of_seed[reward] for of_seed in efforts[arm]]
        reached = sum(effort.got_there for effort in of_arm)
        thousands = [effort.tokens / 1e3 for effort in of_arm]
        show(f"{reward}, {arm}: thousands of tokens, {reached} seeds got there", thousands)
        if arm == "without":
            continue
        pairs = list(zip(of_arm, (of_seed[reward] for of_seed in efforts["without"]), strict=True))
        ratios = [effort.tokens / plain.tokens for effort, plain in pairs]
        show(f"{reward}, {arm}: over without", ratios)
        both = [effort.got_there and plain.got_there for effort, plain in pairs]
        show(f"{reward}, {arm}: the same, where both got there", itertools.compress(ratios, both))


def _distillation(folder: Path, gsm8k: Path | None) -> Path:
    def questions(split: str) -> list[dict[str, str]]:
        return [{"prompt": problem["question"]} for problem in gsm8k_split(gsm8k, split)]

    algorithm = {"type": "distill", "teacher": TEACHER}
    job = write_job(folder, STUDENT, questions("train"), algorithm=algorithm, **DISTILLATION)
    (folder / "eval.jsonl").write_text("\n".join(map(json.dumps, questions("test"))))
    return job


def _half_trivial(folder: Path) -> Path:
    """Writes the job. Its held-out prompts are all of the kind that is not trivial."""
    prompts = ["".join(letters) for letters in itertools.product(LETTERS, repeat=3)]
    random.Random(0).shuffle(prompts)
    to_learn = [{"prompt": prompt, "wanted": prompt[-1] * 2} for prompt in prompts[:96]]
    trivial = [{"prompt": f"{prompt}0", "wanted": ""} for prompt in prompts[96:144]]
    job = write_job(
        folder,
        make_model(folder / "model", initializer_range=0.02),
        [*to_learn[:48], *trivial],
        REPEATING,
        rewards=[python_reward("repeats")],
        data={"eval": "eval.jsonl"},
        generate={"rollouts_per_prompt": 8, "max_new_tokens": 4},
        train={"steps": 200, "prompts_per_step": 16, "learning_rate": 3e-3},
        eval={"every": 5, "rollouts_per_prompt": 4},
        stop=[{"metric": "eval/reward_mean", "above": max(HELD_OUT_REWARDS)}],
    )
    (folder / "to_learn.jsonl").write_text("\n".join(map(json.dumps, to_learn[:48])))
    (folder / "eval.jsonl").write_text("\n".join(map(json.dumps, to_learn[48:])))
    return job


def _evaluations(run: Finished, metric: str) -> dict[int, float]:
    records = run.job_store.read_evaluations(run.state)
    return {record.step: record.metrics[metric] for record in records}


def _efforts(run: Finished) -> dict[float, Effort]:
    """Returns what each of the held-out rewards took."""
    means = _evaluations(run, "eval/reward_mean")
    rollouts = run.rollouts()
    efforts = {}
    for reward in HELD_OUT_REWARDS:
        steps = min((step for step, mean in means.items() if mean >= reward), default=math.inf)
        tokens = sum(len(row["response_ids"]) for row in rollouts if row["step"] <= steps)
        efforts[reward] = Effort(tokens, got_there=steps < math.inf)
    return efforts
