"""Jobs given as dicts, with rows in memory, and followed through `on_step`."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rollq
from rollq.api.job_source import as_overrides, reading
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.readers.sources import read_rows
from tests.drivers import undisturbed
from tests.front_door.api.dict_jobs import ROWS, gathered, loaded, share_of_a, tiny_job
from tests.tiny import write_job

CHATS = [
    {"prompt": [{"role": "user", "content": "b"}], "answer": "007", "level": 3, "tags": ["x"]},
    {"prompt": [{"role": "user", "content": "c"}], "answer": "1.50", "level": 4, "tags": []},
]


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
