"""Rewards, tools and algorithms that exist only in memory, on their way to a worker."""

import functools
import importlib
import json
from pathlib import Path

import pytest

import rollq
from rollq.api.job_source import reading
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.system.code_copy import copy_code
from rollq.pipeline.system.user_code import load_object
from rollq.schemas import given, job_objects
from tests.drivers import undisturbed
from tests.front_door.api.dict_jobs import loaded, share_of_a, tiny_job, trained
from tests.pipeline.episodes.rig import TOOLS, episode_job, make_caller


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
