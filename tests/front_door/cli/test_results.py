"""Reading rollouts, exporting a chosen step, completion, and the schema for editors."""

import json
import os
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from ops.reference import DOCS
from rollq import Client, InputError
from rollq.cli import app
from rollq.schemas.json_schema import job_schema
from tests.drivers import train
from tests.processes.services import rollq
from tests.tiny import CHAT_TEMPLATE, make_model, python_reward, write_job

# The evaluation of step 3 is the best.
REWARDS = """
def share_of_a(completions, trainer_state, held_out=None, **unused):
    if held_out[0]:
        return [[9, 1, 2, 5, 2, 1, 0, 0][trainer_state.global_step]] * len(completions)
    return [{"score": c.count("a") / 8, "why": "[red]\\x1b[2J\\nstep 9"} for c in completions]
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    (folder / "eval.jsonl").write_text('{"prompt": "c", "held_out": true}')
    job = write_job(
        folder,
        make_model(folder / "model", chat_template=CHAT_TEMPLATE),
        code=REWARDS,
        rewards=[python_reward("share_of_a")],
        data={"eval": "eval.jsonl"},
        eval={"every": 1},
        algorithm={"type": "ppo"},
        checkpoint={"keep_every": 4},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLQ_HOME", str(folder))
        patch.setattr(torch.cuda, "is_available", lambda: False)
        return SimpleNamespace(
            store=folder / "store",
            to_the_end=train(job, "train.steps=7"),
            to_the_best_step=train(job, "train.steps=3"),
        )


@pytest.fixture
def finished(trained, monkeypatch):
    monkeypatch.setenv("ROLLQ_STORE", str(trained.store))
    return trained.to_the_end


def test_the_best_step_is_kept_and_exported_with_its_tokenizer_and_no_value_head(
    trained, finished, tmp_path
):
    client = Client()
    job_id = finished.state.id
    assert client.status(job_id).best_step == 3
    assert client.export(job_id, tmp_path, step="best") == 3
    weights = load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(weights, trained.to_the_best_step.weights(), atol=0, rtol=0)
    assert not any("value" in name for name in weights)
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == CHAT_TEMPLATE
    assert "Step 3 of" in (tmp_path / "model/README.md").read_text()
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 3
    assert "of step 4 is in" in rollq("export", job_id, tmp_path / "4", "--step", 4).stderr
    with pytest.raises(InputError, match=r"has not kept version 5\. It has: 3, 4, 7"):
        client.export(job_id, tmp_path / "5", step=5)


@pytest.mark.parametrize(("order", "pick"), [("--best", max), ("--worst", min)])
def test_groups_are_ordered_by_their_mean_reward(finished, order, pick):
    command = ["rollouts", finished.state.id, "--step", "2", order, "--groups", "1", "--json"]
    (group,) = json.loads(CliRunner().invoke(app, command).stdout)
    rows = finished.rollouts(2)
    sums = [sum(row["reward"] for row in rows if row["group"] == n) for n in range(4)]
    rewards = [row["reward"] for row in group]
    assert len(set(sums)) > 1
    assert sum(rewards) == pick(sums)
    assert rewards[0] == pick(rewards)


def test_rollouts_are_shown_as_text_behind_a_margin(finished):
    shown = rollq("rollouts", finished.state.id, "--groups", 4).stdout
    assert "\x1b" not in shown
    assert "  │ share_of_a: why: [red]\\x1b[2J\n  │ step 9\n" in shown
    assert sum(line.startswith("step ") for line in shown.splitlines()) == 4
    for row in finished.rollouts(7):
        assert f"│ {row['response']}".rstrip() in shown
    assert Client().rollouts(finished.state.id, 0, evaluation=True)["reward"].to_pylist() == [9]
    with pytest.raises(InputError, match=r"no finished step 8\. It has: 1 to 7"):
        Client().rollouts(finished.state.id, 8)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rollq sub", "submit"),
        ("rollq status tin", None),
        ("rollq run a train.lea", "train.learning_rate="),
    ],
)
def test_the_shell_completes_commands_ids_and_keys(finished, line, expected):
    asking = {
        "_ROLLQ_COMPLETE": "complete_bash",
        "COMP_WORDS": line,
        "COMP_CWORD": str(line.count(" ")),
    }
    assert (expected or finished.state.id) in rollq(env=os.environ | asking).stdout.split()


def test_the_schema_takes_the_shipped_job_files_and_no_wrong_one():
    validator = jsonschema.Draft202012Validator(json.loads(job_schema()))
    validator.check_schema(validator.schema)
    files = [*DOCS.glob("*.yaml"), *DOCS.parent.glob("rollq/examples/*/job.yaml")]
    jobs = [YAML(typ="safe").load(file) for file in files]
    for job in jobs:
        validator.validate(job)
    for algorithm in ("ppo", "a.py:B", {"beta": 1}, {"type": "a.py:B"}):
        validator.validate(jobs[0] | {"algorithm": algorithm})
    wrong = [
        {"trian": {}},
        {"train": {"steps": -1}},
        {"algorithm": "pop"},
        {"rewards": [{"type": "x"}]},
    ]
    assert [validator.is_valid(jobs[0] | change) for change in wrong] == [False] * 4
