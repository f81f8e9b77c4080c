"""Jobs given as dicts, with rows and code that are in no file."""

import asyncio
import functools
import importlib
import json
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import peft
import pyarrow as pa
import pytest
import torch

import rollq
from rollq.api.job_source import as_overrides, reading
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.readers.sources import read_rows
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.gather import gather_inputs
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.system.code_copy import copy_code
from rollq.pipeline.system.pickled_code import pickling
from rollq.pipeline.system.user_code import load_object
from rollq.schemas import given, job_objects
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.store.store import Store
from tests.drivers import drive, undisturbed
from tests.pipeline.episodes.rig import TOOLS, episode_job, make_caller
from tests.tiny import PROMPTS, write_job

ROWS = [{"prompt": prompt} for prompt in PROMPTS]
CHATS = [
    {"prompt": [{"role": "user", "content": "b"}], "answer": "007", "level": 3, "tags": ["x"]},
    {"prompt": [{"role": "user", "content": "c"}], "answer": "1.50", "level": 4, "tags": []},
]


def share_of_a(completions, **unused):
    return [completion.count("a") / 8 for completion in completions]


def tiny_job(model, **changes):
    """The job of `write_job`, as a dict."""
    return {
        "model": model,
        "data": {"train": ROWS},
        "rewards": [share_of_a],
        "generate": {"rollouts_per_prompt": 4, "max_new_tokens": 8},
        "train": {"steps": 3, "prompts_per_step": 4, "learning_rate": 1e-2},
    } | changes


def gathered(folder, job, overrides=()):
    with reading(job) as load:
        return Inputs(gather_inputs(load(as_overrides(overrides)), folder), folder)


def loaded(job, overrides=()):
    with reading(job) as load:
        return load(as_overrides(overrides))


def trained(folder, job, expect="succeeded"):
    store, ledger = Store(str(folder / "store")), MemoryLedger()
    with reading(job) as load:
        state = store_job(load([]), store, enqueue=ledger.create)
    return drive(ledger, store, state.id, expect)


def test_a_dict_trains_on_a_pool_as_its_file_does_and_reports_each_step_once(
    tmp_path, model, empty_pool
):
    empty_pool.start()
    client = empty_pool.client
    job_id = client.submit(tiny_job(model), {"data.eval": ROWS[:4], "eval": {"every": 2}})
    seen = []
    assert client.wait(job_id, timeout=200, on_step=seen.append).state == "succeeded"

    finished = empty_pool.finish(job_id)
    assert finished.checksum == undisturbed(write_job(tmp_path / "file", model)).checksum
    assert seen == client.metrics(job_id)
    assert [(row["step"], "reward/mean" in row, "eval/reward_mean" in row) for row in seen] == [
        (0, False, True),
        (1, True, False),
        (2, True, True),
        (3, True, True),
    ]
    assert [row["reward/share_of_a/mean"] for row in seen[1:]] == finished.metric("reward/mean")


def test_a_worker_of_another_python_leaves_pickled_code_to_others(model, empty_pool, monkeypatch):
    monkeypatch.setattr(job_objects, "CODE_ORIGIN", "<memory-python3.99>")
    # The submit would load it in a child, which is of this Python.
    monkeypatch.setattr("rollq.pipeline.preflight.gather._load_once", lambda *_: Needs())
    empty_pool.start()
    job_id = empty_pool.client.submit(tiny_job(model), trials=False)
    empty_pool.wait_for_workers()
    empty_pool.wait_for_reason(job_id, "no worker serves reward with python3.99")
    assert empty_pool.client.status(job_id).state == "queued"
    with pytest.raises(rollq.RollqError, match=r"runs only on python3\.99"):
        load_object("<memory-python3.99>:share_of_a", Path())


def test_a_sweep_takes_numbers_and_objects_as_its_values(model, empty_pool):
    def share_of_b(completions):
        return [completion.count("b") / 8 for completion in completions]

    values = {"train.learning_rate": np.logspace(-6, -5, 2), "rewards.0": [share_of_a, share_of_b]}
    client = empty_pool.client
    client.sweep(tiny_job(model), values, {"train.steps": 1}, trials=False)
    empty_pool.start()
    rows = []
    for status in client.jobs():
        finished = empty_pool.finish(status.id)
        job = finished.job_store.read_job(finished.state)
        rows.append((job.train.learning_rate, *job.reward_names))
        letter = job.reward_names[0][-1]
        assert all(
            one["reward"] == one["response"].count(letter) / 8 for one in finished.rollouts()
        )
    rates = values["train.learning_rate"]
    assert rows == [(rate, name) for rate in rates for name in ("share_of_a", "share_of_b")]


def transformed():
    hidden = datasets.Dataset.from_dict({"index": [0, 1]})
    return hidden.with_transform(
        lambda batch: {key: [CHATS[at][key] for at in batch["index"]] for key in CHATS[0]}
    )


FORMS = {
    "dicts": lambda: CHATS,
    "numpy": lambda: [row | {"level": np.int64(row["level"])} for row in CHATS],
    "dataset": lambda: datasets.Dataset.from_list(CHATS),
    "selected": lambda: datasets.Dataset.from_list([ROWS[0] | CHATS[1], *CHATS]).select([1, 2]),
    "formatted": lambda: datasets.Dataset.from_list(CHATS).with_format("torch"),
    "transformed": transformed,
    "frame": lambda: pd.DataFrame(CHATS, index=[7, 3]),
    "indexed frame": lambda: pd.DataFrame(CHATS).set_index("answer"),
    "twice indexed": lambda: pd.DataFrame(CHATS).set_index("answer", drop=False),
    "frame of arrays": lambda: datasets.Dataset.from_list(CHATS).to_pandas(),
    "table": lambda: pa.Table.from_pylist(CHATS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_rows(form):
    with reading(tiny_job("a/model", data={"train": FORMS[form]()})) as load:
        data = load([]).data
        found = list(read_rows(data.train, data, {}))
    assert found == [("<memory>:train, row 1", CHATS[0]), ("<memory>:train, row 2", CHATS[1])]


def test_a_mix_takes_files_and_objects_and_the_callers_dict_stays_as_it_was(tmp_path, model):
    file = write_job(tmp_path, model).with_name("train.jsonl")
    mix = [{"name": "own", "dataset": pd.DataFrame(ROWS[:2]), "weight": 3}, {"path": file}]
    job = tiny_job(model, data={"train": mix})
    inputs = gathered(tmp_path / "inputs", job, {"train.steps": 5})
    assert [row["data_source"] for row in Dataset(inputs.train_file)] == ["own"] * 2 + ["train"] * 8
    assert (inputs.job.train.steps, job["train"]["steps"], job["data"]["train"]) == (5, 3, mix)


def test_any_callable_is_a_reward_and_is_called_as_it_was_at_submit(tmp_path, model, monkeypatch):
    (tmp_path / "own_helpers.py").write_text("def count(text, letter): return text.count(letter)")
    monkeypatch.syspath_prepend(tmp_path)
    helpers = importlib.import_module("own_helpers")
    (tmp_path / "own_helpers.py").unlink()

    def counter(letter):
        return lambda completions: [helpers.count(text, letter) for text in completions]

    def scaled(completions, scale):
        return [scale * len(text) for text in completions]

    class Constant:
        def __call__(self, completions, **unused):
            return [0.25] * len(completions)

    async def compute_score(solution_str, **unused):
        return float("c" in solution_str)

    rewards = [counter("a"), counter("b"), functools.partial(scaled, scale=2), Constant()]
    rewards.append({"function": compute_score, "name": "has_c", "weight": 3})
    job = tiny_job(model, rewards=rewards, train={"steps": 1, "prompts_per_step": 4})
    finished = trained(tmp_path, job)

    names = finished.job_store.read_job(finished.state).reward_names
    assert names == ["lambda", "lambda_2", "scaled", "Constant", "has_c"]
    for rollout in finished.rollouts():
        text = rollout["response"]
        scores = [text.count("a"), text.count("b"), 2 * len(text), 0.25, 3 * ("c" in text)]
        assert rollout["reward"] == pytest.approx(sum(scores))


SCALE = 1


class Scaled(rollq.Grpo):
    def loss(self, *arguments):
        return SCALE * super().loss(*arguments)


def test_an_algorithm_in_memory_trains_as_it_is_at_each_submit(tmp_path, model, monkeypatch):
    one_step = {"steps": 1, "prompts_per_step": 4, "learning_rate": 1e-2, "recompute": "separate"}
    (usual,) = trained(tmp_path, tiny_job(model, train=one_step)).metric("update/loss")
    assert usual != 0
    for scale in (-1, 3):
        monkeypatch.setitem(globals(), "SCALE", scale)
        own = trained(tmp_path, tiny_job(model, train=one_step, algorithm=Scaled))
        assert own.metric("update/loss") == pytest.approx([scale * usual])
    assert own.state.requires == {"reward": [given.THIS_PYTHON], "update": [given.THIS_PYTHON]}
    # The stored class names only what is public.
    (stored,) = tmp_path.glob(f"store/jobs/{own.state.id}/inputs/algorithm/*.pickle")
    assert b"rollq.pipeline" not in stored.read_bytes()


CELL = """
import enum, functools

class Kind(enum.Enum):
    PLAIN = 1

@functools.cache
def triangle(number):
    return number and number + triangle(number - 1)

class Reward:
    def __call__(self, completions):
        return [triangle(len(text)) * WEIGHT * Kind.PLAIN.value for text in completions]
"""


def test_the_same_code_has_the_same_digest_wherever_it_was_typed(tmp_path):
    def stored(folder, source, weight):
        cell = {"__name__": "__main__", "WEIGHT": weight}
        exec(source, cell)
        with reading(tiny_job("a/model", rewards=[cell["Reward"]])) as load:
            name = load([]).rewards[0].function
            copy_code(name, [], "rewards.0.function", tmp_path / folder)
        assert load_object(name, tmp_path / folder)()(["abc"]) == [6 * weight]
        return (tmp_path / folder / "Reward.digest").read_text()

    digest = stored("first", CELL, weight=1)
    assert stored("moved", "# A comment.\n" + CELL, weight=1) == digest
    assert stored("other global", CELL, weight=2) != digest
    assert stored("edited", CELL.replace("* WEIGHT", "* abs(WEIGHT)"), weight=1) != digest


def test_jobs_with_one_reward_class_are_ranked_together(tmp_path, model, monkeypatch):
    class Share:
        def __call__(self, completions):
            return share_of_a(completions)

    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
    jobs = [tiny_job(model, rewards=[Share], seed=seed, train={"steps": 1}) for seed in (0, 1)]
    ids = [trained(tmp_path, job).state.id for job in jobs]
    assert [row["group"] for row in rollq.Client().compare(*ids)] == [1, 1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, rollq.InputError])
def test_what_on_step_raises_stops_the_run_and_a_resume_gives_the_other_steps(
    model, own_home, error
):
    steps = []

    def stop_at_2(row):
        steps.append(row["step"])
        if row["step"] == 2:
            raise error

    with pytest.raises(error):
        rollq.run(tiny_job(model), inline=True, ui=False, on_step=stop_at_2)
    (stopped,) = rollq.Client().jobs()
    status = rollq.resume(stopped.id, 4, inline=True, ui=False, on_step=stop_at_2)
    assert (stopped.step, status.state, steps) == (2, "succeeded", [1, 2, 3, 4])


def test_a_tool_in_memory_trains_as_one_in_a_file_does(tmp_path):
    file = episode_job(tmp_path / "file", make_caller(tmp_path / "model"))
    cell = {"__name__": "__main__"}
    exec(TOOLS, cell)
    job = json.loads(file.read_text())
    job["data"]["train"] = file.with_name("train.jsonl")
    job["environment"]["tools"] = [cell["add"]]
    job["rewards"] = [cell["share_of_a"]]
    finished = trained(tmp_path, job)
    assert finished.metric("episode/tool_calls")[0] > 0
    assert finished.checksum == undisturbed(file).checksum


def test_tools_share_their_globals_and_an_environment_may_be_its_class(tmp_path):
    notes = []

    def remember(text):
        notes.append(text)

    def recall():
        return notes

    class Game:
        pass

    with reading(tiny_job("a/model", environment={"tools": [remember, "python", recall]})) as load:
        names = load([]).environment.code_names
        for key, name in names.items():
            copy_code(name, [], key, tmp_path)
    write, read = (load_object(name, tmp_path) for name in names.values())
    write("kept")
    assert (read(), notes) == (["kept"], [])
    assert loaded(tiny_job("a/model", environment=Game)).environment.class_name.endswith(":Game")


def test_a_reward_that_raises_is_named_with_its_line(tmp_path, model):
    def broken(completions):
        return [1 / 0]

    line = broken.__code__.co_firstlineno + 1
    finished = trained(tmp_path, tiny_job(model, rewards=[broken]), expect="paused")
    assert f"broken, line {line})" in finished.state.error


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"train.learning_rate": np.float64(2e-5)}, ["train.learning_rate=2e-05"]),
        (
            {"train": {"steps": np.int64(2), "schedule": "cosine"}},
            ["train.steps=2", "train.schedule=cosine"],
        ),
        ({"lora": {}, "name": "1e3"}, ["lora={}", 'name="1e3"']),
        ({"generate.stop": ("\n", "a: b")}, ['generate.stop=["\\n", "a: b"]']),
    ],
)
def test_overrides_may_be_a_dict(overrides, expected):
    assert as_overrides(overrides) == expected


@pytest.mark.parametrize(
    "text", ["no", "null", "0o7", "2026-01-01", "é 😀 #x", "\x85\u2028\x7f", " "]
)
def test_text_in_a_dict_of_overrides_stays_that_text(text):
    assert loaded(tiny_job("a/model"), {"data.system_prompt": text}).data.system_prompt == text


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
