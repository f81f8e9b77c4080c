"""`rollq compare`: what differs between jobs, and which did best."""

import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
from typer.testing import CliRunner

from ops.surface import COMPARE_KEYS
from rollq import Client, InputError
from rollq.cli import app
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import submit_inline, train
from tests.tiny import CHAT_TEMPLATE, REWARDS, make_model, write_job

SWEEP = "rates-0123abcd"
EVALUATED = {"data": {"eval": "train.jsonl"}, "eval": {"every": 1, "rollouts_per_prompt": 4}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return SimpleNamespace(folder=tmp_path_factory.mktemp("compared"), runs=[])


@pytest.fixture
def sweep(trained, model, tmp_path, monkeypatch):
    """Two trained jobs of a sweep, of which the second learns, in a store of the test's own."""
    if not trained.runs:  # Here, where a test's children are forked.
        job = write_job(trained.folder, model, **EVALUATED)
        for name, rate in (("slow", 1e-7), ("quick", 1e-2)):
            run = train(job, f"name={name}", f"train.learning_rate={rate}")
            run.job_store.write_state(run.state.model_copy(update={"sweep": SWEEP}))
            trained.runs.append(run)
    shutil.copytree(trained.folder / "store", tmp_path / "store")
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
    return [run.state.id for run in trained.runs]


@pytest.fixture
def add(tmp_path, model, monkeypatch):
    """Submits a job, and puts it in the state that training with such results would."""
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))

    def add_job(*overrides, files=None, **fields):
        job = write_job(tmp_path, model, **EVALUATED | (files or {}))
        *_, job_id = submit_inline(job, *overrides)
        change(tmp_path, job_id, **fields)
        return job_id

    return add_job


def job_store(tmp_path, job_id):
    return JobStore(Store(str(tmp_path / "store")), job_id)


def change(tmp_path, job_id, **fields):
    store = job_store(tmp_path, job_id)
    store.write_state(store.read_state().model_copy(update=fields))


def settings_of(rows):
    keys = list(rows[0])
    return {key: [row[key] for row in rows] for key in keys[4 : keys.index("metric")]}


def shown(*ids):
    return CliRunner().invoke(app, ["compare", *ids], catch_exceptions=False)


def test_the_latest_sweep_is_ranked_by_its_best_evaluations(sweep, trained, add, tmp_path):
    slow, quick = sweep
    add()
    rows = Client().compare()
    assert [(row["id"], row["best"], row["rank"]) for row in rows] == [
        (quick, True, 1),
        (slow, False, 2),
    ]
    assert settings_of(rows) == {"train.learning_rate": [1e-2, 1e-7]}
    assert rows[0].keys() == {*COMPARE_KEYS, "train.learning_rate"}
    run = trained.runs[1]
    start, *later = run.job_store.read_evaluations(run.state)
    best = max(later, key=lambda record: record.metrics["eval/reward_mean"])
    assert [rows[0][key] for key in ("value_step", "value", "low", "start_value")] == [
        best.step,
        best.metrics["eval/reward_mean"],
        best.metrics["eval/reward_mean_low"],
        start.metrics["eval/reward_mean"],
    ]
    assert pd.DataFrame(rows).query("best")["train.learning_rate"].item() == 1e-2
    assert Client().compare("rat") == Client().compare("slow", quick, "quick") == rows
    assert json.loads(shown("--json").stdout) == rows

    result = shown()
    assert result.stdout.splitlines()[2].split()[:2] == ["best", quick]
    command = result.stderr.partition("best model: rollq ")[2].splitlines()[0]
    CliRunner().invoke(app, command.replace("DIR", str(tmp_path / "out")).split())
    assert f"Step {best.step} of the rollq job `{quick}`" in (
        (tmp_path / "out/model/README.md").read_text()
    )


def test_without_evaluations_the_recent_training_reward_decides(sweep, trained, tmp_path):
    for job_id in sweep:
        change(tmp_path, job_id, best=None, sweep=None, name="same")
    rows = Client().compare()
    means = {run.state.id: sum(run.metric("reward/mean")[1:]) / 2 for run in trained.runs}
    assert {row["id"]: row["value"] for row in rows} == pytest.approx(means)
    assert rows[0]["id"] == max(means, key=means.get)
    result = shown()
    assert "ranked by its mean training reward" in result.stdout
    assert f"rollq export {rows[0]['id']} DIR\n" in result.stderr


def test_failed_unfinished_and_unevaluated_jobs_are_told_apart(sweep, add, tmp_path):
    slow, quick = sweep
    change(tmp_path, quick, state="failed", steps=9)
    behind = add(history={"reward/mean": [99.0]})
    rows = Client().compare(behind, SWEEP)
    assert [(row["id"], row["rank"]) for row in rows] == [(quick, 1), (slow, 2), (behind, None)]
    assert f"{quick} failed at step 3 of 9." in rows[0]["caveats"]
    assert "1 of 3 jobs have yet to end" in rows[0]["caveats"]
    change(tmp_path, quick, best=(3, -1.0))
    assert "did no better than before training" in shown(quick).stdout
    change(tmp_path, slow, best=(3, -1.0))
    assert "2 jobs tie for the best" in shown(SWEEP).stdout
    change(tmp_path, slow, best=(3, float("nan")))
    assert [row["rank"] for row in Client().compare(SWEEP)] == [1, None]


def test_a_job_that_only_evaluates_is_listed_and_ranked_by_its_evaluation(sweep, model, tmp_path):
    _slow, quick = sweep
    run = train(
        write_job(tmp_path, model, **EVALUATED),
        "train.steps=0",
    )
    value = run.state.evaluations[0].metrics["eval/reward_mean"]
    assert Client().status(run.state.id).best_value == value
    best, other = Client().compare(run.state.id, quick)
    assert (best["id"], best["best"]) == (quick, True)
    assert (other["value"], other["value_step"], other["rank"]) == (value, 0, 2)
    assert "train.steps" not in other
    assert "rollq export" not in shown(run.state.id).stderr


def test_the_lowest_loss_is_the_best(add):
    rows = [{"prompt": "a", "answer": "b"}]
    files = {"rows": rows, "rewards": None, "eval": {}, "generate": {"rollouts_per_prompt": 1}}
    files["algorithm"] = {"type": "sft", "response_column": "answer"}
    high, low = (add(f"seed={seed}", files=files, best=(1, 2.0 - seed)) for seed in (0, 1))
    assert [(row["id"], row["best"]) for row in Client().compare()] == [(low, True), (high, False)]
    assert "loss, lowest first" in shown().stdout


@pytest.mark.parametrize(
    ("override", "files", "cause", "setting"),
    [
        ("rewards.0.weight=9", None, "rewards", "rewards.0.weight"),
        ("name=x", {"code": REWARDS.replace("/ 8", "* 8")}, "rewards", "rewards.0.checksum"),
        ("name=x", {"rows": [{"prompt": "a"}]}, "held-out prompts", "data.eval"),
        ("eval.prompts=2", None, "held-out prompts", "eval.prompts"),
        ("name=x", {"data": {}, "eval": None}, "metrics", "eval"),
    ],
)
def test_no_job_is_crowned_among_those_that_are_measured_differently(
    sweep, add, override, files, cause, setting
):
    best = None if cause == "metrics" else (1, 9.0)
    odd = add(override, files=files, best=best, history={"reward/mean": [9.0]})
    rows = Client().compare(odd, SWEEP)
    assert [(row["group"], row["rank"]) for row in rows] == [(1, 1), (1, 2), (2, 1)]
    assert not any(row["best"] for row in rows)
    assert setting in settings_of(rows)
    result = shown(odd, SWEEP)
    assert f"measured with different {cause}." in result.stdout
    assert "rollq export" not in result.stderr


TWO_WAYS = [{"prompt": "a", "other": "b", "short": "c", "long": "cd"}]
SFT = {"rewards": None, "eval": {}, "generate": {"rollouts_per_prompt": 1}, "algorithm": "sft"}
MIX = {"data": {"train": [{"name": name, "path": "train.jsonl"} for name in "ab"]}, "eval": None}
GAME = """
class Game:
    def __init__(self, level): pass
    def reset(self, **row): pass
    def step(self, text): return "a", 1.0, True
"""


@pytest.mark.parametrize(
    ("key", "values", "files", "cause"),
    [
        ("data.prompt_column", ["prompt", "other"], {}, "held-out prompts"),
        ("algorithm.response_column", ["short", "long"], SFT, "responses"),
        ("data.train.0.weight", [1, 9], MIX, "training prompts"),
        (
            "environment.kwargs",
            [{"level": 1}, {"level": 5}],
            {"code": REWARDS + GAME, "environment": {"class": "rewards.py:Game"}},
            "environments",
        ),
    ],
)
def test_a_setting_that_changes_the_task_is_shown_and_crowns_no_job(
    add, tmp_path, key, values, files, cause
):
    chat_model = make_model(tmp_path / "chat", chat_template=CHAT_TEMPLATE)
    files = files | {"rows": TWO_WAYS}
    best = None if cause == "training prompts" else (1, 1.0)
    results = {"history": {"reward/mean": [1.0]}, "best": best}
    ids = [
        add(f"model={chat_model}", f"{key}={json.dumps(value)}", files=files, **results)
        for value in values
    ]
    rows = Client().compare(*ids)
    assert settings_of(rows)[key] == values
    assert f"measured with different {cause}." in rows[0]["caveats"]
    assert not any(row["best"] for row in rows)


def test_only_settings_that_were_chosen_to_differ_are_shown(sweep, add):
    # The files are in another folder, and `auto` is not resolved yet.
    other = add(
        *("train.learning_rate=1e-2", "algorithm.type=dr_grpo", "train.prompts_per_step=2"),
        *("mlflow.run_name=a", "lora={}", "generate.temperature=0.5"),
        best=(1, 0.0),
    )
    rows = Client().compare(sweep[1], other)
    assert settings_of(rows) == {
        "algorithm.type": ["grpo", "dr_grpo"],
        "generate.temperature": [1.0, 0.5],
        "train.prompts_per_step": [4, 2],
        "lora": [False, True],
    }
    assert "To make them alike, set eval.temperature." in rows[0]["caveats"]


def test_what_names_no_job_is_an_input_error(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path))
    for ids, message in [
        ((), "no jobs to compare"),
        (("a",), "no job 'a'"),
        ((["a"],), "must be a valid string"),
    ]:
        with pytest.raises(InputError, match=message):
            Client().compare(*ids)
