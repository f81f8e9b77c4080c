"""The table of a step's rollouts: what it takes from their rows, and what it leaves out."""

import json
import random
import shutil
from pathlib import Path

import pyarrow as pa

from rollq.workers.store import rollout_file
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking import rollout_table
from rollq.workers.tracking.rollout_table import count_rollouts, read_shown, write_table
from tests.drivers import Finished, train
from tests.pipeline.episodes.rig import episode_job, make_caller
from tests.tiny import CHAT_TEMPLATE, make_model, write_job

COUNTER = """
class Counter:
    def reset(self, **row):
        self.count = 0

    def step(self, text):
        self.count += 1
        return f"turn {self.count + 1}", 1.0, False
"""


def table_of(finished, file):
    job = finished.job_store.read_job(finished.state)
    write_table(read_shown(finished.job_store, finished.records[0], job), job, file)
    table = json.loads(file.read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_each_rollout_has_the_last_user_turn_and_the_answer_that_its_reward_reads(tmp_path):
    def chat(question):
        turns = [("system", "0"), ("user", "bb"), ("assistant", "cc"), ("user", question)]
        return [{"role": role, "content": content} for role, content in turns]

    rows = [
        {"prompt": chat(question), "kind": kind, "answer": "unread", "x": "e", "y": ["f", "g"]}
        for question, kind in (("d", "x"), ("dd", "y"), ("h", "x"), ("hh", "y"))
    ]
    rewards = [{"type": "exact", "answer_column": kind, "when": {"kind": kind}} for kind in "xy"]
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    finished = train(write_job(tmp_path, model, rows, rewards=rewards), "train.steps=1")
    table = table_of(finished, tmp_path / "table.json")
    expected = [("d", "e"), ("dd", '["f", "g"]'), ("h", "e"), ("hh", '["f", "g"]')]
    for shown, rollout in zip(table, finished.rollouts(), strict=True):
        assert (shown["last_user_turn"], shown["reference_answer"]) == expected[rollout["row"]]
        assert shown["prompt"] == rollout["prompt"] != shown["last_user_turn"]


def test_a_step_stores_only_the_start_of_a_long_reference_answer(tmp_path, model):
    answer = random.Random(0).randbytes(200_000).hex()
    job = write_job(tmp_path, model, [{"prompt": "b", "answer": answer}])
    finished = train(job, "train.steps=1")
    shown = table_of(finished, tmp_path / "table.json")[0]["reference_answer"]
    assert shown == answer[:4000] + "\n[396,000 more characters are left out here.]"
    assert finished.job_store.own_size("rollouts") < 50_000


def test_the_rollouts_of_an_earlier_release_get_those_from_their_rows(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "store")
    (folder,) = (tmp_path / "store/jobs").iterdir()
    job_store = JobStore(Store(str(tmp_path / "store")), folder.name)
    old = Finished(job_store.read_state(), job_store)
    turns = [row["last_user_turn"] for row in table_of(old, tmp_path / "table.json")]
    assert turns == [json.loads(rollout["data"])["prompt"] for rollout in old.rollouts(1)]


def test_an_episode_has_what_the_environment_said_before_its_last_turn(tmp_path):
    environment = {"class": "rewards.py:Counter", "max_turns": 2}
    job = episode_job(tmp_path, make_caller(tmp_path / "model"), COUNTER, None, environment)
    finished = train(job, "generate.rollouts_per_prompt=2")
    table = table_of(finished, tmp_path / "table.json")
    assert [rollout["turns"] for rollout in finished.rollouts()] == [2] * 4
    assert [(row["last_user_turn"], row["reference_answer"]) for row in table] == [
        ("turn 2", "")
    ] * 4


def test_a_large_step_has_its_first_rollouts_in_the_table_and_no_more_are_read(
    tmp_path, model, monkeypatch
):
    monkeypatch.setattr(rollout_file, "PART_TOKENS", 1)  # Each group of 4 is a part of the file.
    job_file = write_job(tmp_path, model, train={"steps": 1})
    finished = train(job_file)
    job = finished.job_store.read_job(finished.state)
    (record,) = finished.records
    with monkeypatch.context() as patch:
        patch.setattr(rollout_table, "MAX_TABLE_BYTES", 1)
        first = read_shown(finished.job_store, record, job)
    assert (len(first), count_rollouts(finished.job_store, record)) == (4, 16)

    # JSON has six bytes for each of these characters, so a row has 0.6 MB and eight rows fit.
    shown = read_shown(finished.job_store, record, job)
    responses = pa.array(["é" * 150_000] * 16)
    shown = shown.set_column(shown.schema.get_field_index("response"), "response", responses)
    file = tmp_path / "table.json"
    write_table(shown, job, file, total=8192)
    table = json.loads(file.read_text())
    *rows, last = (dict(zip(table["columns"], row, strict=True)) for row in table["data"])
    assert file.stat().st_size <= 5_000_000
    assert [row["reward"] for row in rows] == [row["reward"] for row in finished.rollouts()[:8]]
    assert "[50,000 characters are left out here." in rows[0]["response"]
    assert last["prompt"].startswith("[8,184 more rollouts are left out here.")
