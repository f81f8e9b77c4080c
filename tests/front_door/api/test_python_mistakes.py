"""Each mistake in a job's dict or in a call is an InputError that names the fix."""

import asyncio
import threading

import datasets
import pandas as pd
import peft
import pytest
import torch

import rollq
from rollq.pipeline.system.pickled_code import pickling
from tests.front_door.api.dict_jobs import ROWS, gathered, share_of_a, tiny_job

LOCK = threading.Lock()
CIRCLE = {}
CIRCLE["self"] = CIRCLE


def holding(thing):
    return lambda completions: [float(bool(thing))] * len(completions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trian": {}}, "trian: unknown key. Did you mean 'train'"),
        ({5: 1}, "5"),
        ({"model": torch.nn.Linear(1, 1)}, "model: it cannot be a Linear. Give the model's name"),
        ({"lora": peft.LoraConfig()}, "lora: it cannot be a LoraConfig. Write {'rank'"),
        ({"data": {"train": datasets.DatasetDict()}}, "data.train: .* Give one of its splits"),
        ({"data": {"train": (row for row in ROWS)}}, "data.train: .* a list of dicts, a Dataset"),
        ({"data": {"train": [*ROWS, "b"]}}, "row 9: it is a str. Make each row a dict"),
        ({"data": {"train": [{"prompt": "b", "x": LOCK}]}}, "row 1: a column holds a lock"),
        ({"data": {"train": pd.DataFrame({"prompt": []})}}, "has no rows"),
        ({"data": {"train": pd.DataFrame({"prompt": ["b", 1]})}}, "column prompt.* one type"),
        ({"data": {"train": "<memory>:train"}}, "data.train: .* Give the object again"),
        ({"data": {"train": pd.DataFrame({"prompt": ["b"], "x": [2**70]})}}, "cannot be read"),
        ({"data": {"train": ["What is 2 + 2? " * 99]}}, "data.train: give rows as a list of dicts"),
        ({"data": {"train": {"prompt": ["b"]}}}, "data.train: give rows as a list of dicts"),
        ({"data": pd.DataFrame(ROWS)}, "data: it cannot be a DataFrame"),
        ({"train": {"learning_rate": lambda step: 1.0}}, "train.learning_rate: it cannot be code"),
        ({"rewards": [holding(LOCK)]}, r"rewards.0.function: .*_thread.lock.* inside the function"),
        ({"rewards": [holding(bytes(2000))]}, "rewards.0.function: it takes along over"),
        ({"rewards": [{"function": share_of_a, "include": ["*"]}]}, "this code is in memory"),
        ({"mlflow": CIRCLE}, "mlflow: it contains itself"),
    ],
)
def test_a_mistake_in_a_dict_is_an_input_error(tmp_path, model, monkeypatch, changes, message):
    monkeypatch.setattr(pickling, "MAX_BYTES", 2000)
    with pytest.raises(rollq.InputError, match=message):
        gathered(tmp_path, tiny_job(model) | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda job: rollq.run([job]), "a job cannot be a list"),
        (lambda job: rollq.run(job, "train.steps=1"), r"overrides: write \{'train.steps': 10\}"),
        (lambda job: rollq.run(job, on_step=lambda step, metrics: 0), "on_step: .* one argument"),
        (lambda job: rollq.run(job, on_step="log"), "on_step: give a function"),
        (lambda job: rollq.run(job, on_step=asyncio.sleep), "on_step: nothing would await it"),
        (lambda job: rollq.run(job, thread=2), "no argument 'thread'. Did you mean 'threads'"),
        (lambda job: rollq.run(job, threads=0), "threads: it must be greater than 0"),
        (lambda job: rollq.run(job, out=5), "out: it must be"),
        (lambda job: rollq.run(), "missing a required argument: 'job'"),
        (lambda job: rollq.evaluate(5), "int cannot be evaluated"),
        (lambda job: rollq.Client().submit(job, priority="high"), "priority: it must be"),
        (lambda job: rollq.Client().export("a", "b", step="last"), "step: it must be .* or 'best'"),
        (lambda job: rollq.Client().sweep(job, {"seed": 3}), "seed: a sweep needs a list"),
        (lambda job: rollq.Client().metrics(None), "job_id: it must be"),
        (
            lambda job: rollq.Client().submit(None, {"data.train": ROWS}, branch_from="a@1"),
            "data.train: a branch keeps its parent's data and code. Give a job too",
        ),
    ],
)
def test_a_mistake_in_a_call_is_an_input_error(model, call, message):
    with pytest.raises(rollq.InputError, match=message):
        call(tiny_job(model))
