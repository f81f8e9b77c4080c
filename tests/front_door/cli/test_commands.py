import json
import runpy
import subprocess
import sys

import pytest

from rollq import Client, InputError, run
from rollq.schemas.job_file import load_job
from tests.processes.forking import forked_rollq
from tests.processes.services import rollq
from tests.tiny import write_job


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rollq", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "mlflow", "celery", "pyarrow", "redis"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run tiny.json train.step=1", "train.step: unknown key. Did you mean 'steps'?"),
        ("run tiny.json train.steps=ten", "train.steps: expected a whole number"),
        ("run tiny.json data.train=none.jsonl", "data.train: cannot read"),
        ("run tiny.json data.prompt_column=question", "has no column 'question'"),
        ("run tiny.json model=nobody/nothing", "model: 'nobody/nothing' is not a folder"),
        ("run tiny.json generate.max_new_tokens=999", "context of 128 tokens"),
        ("run tiny.json --out tiny.json/out", "cannot write to"),
        (
            "run tiny.json algorithm=online_dpo generate.rollouts_per_prompt=1",
            "Set it to 2 or more",
        ),
        ("resume none", "there is no job 'none'"),
        ("run none.yaml", "cannot read the job file"),
        ("run example:arithmatic", "Did you mean 'arithmetic'?"),
        ("submit tiny.json", "ROLLQ_REDIS_URL is not set"),
        ("status ../none", "there is no job '../none'"),
        ("worker start --stages rewards", "Did you mean 'reward'?"),
    ],
)
def test_bad_input_exits_2_before_any_worker_starts(
    tmp_path, model, monkeypatch, arguments, message
):
    write_job(tmp_path, model)
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    result = forked_rollq(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("home/logs/*/*"))


def test_a_model_is_refused_as_clearly_by_a_command_that_has_not_imported_torch(tmp_path, model):
    result = rollq("run", write_job(tmp_path, model), "generate.max_new_tokens=999", "--no-ui")
    assert (result.returncode, result.stdout) == (2, "")
    assert "context of 128 tokens" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_job_for_vllm_is_refused_where_there_is_none(tmp_path, model, redis_url, monkeypatch):
    monkeypatch.setattr("rollq.pipeline.engines.choice.has_vllm", lambda: False)
    for start in (run, Client(redis_url).submit):
        with pytest.raises(
            InputError, match=r"generate.engine: vLLM is not installed.*`pip install"
        ):
            start(write_job(tmp_path, model), ["generate.engine=vllm"])


def test_init_copies_a_working_example_and_overwrites_nothing(tmp_path):
    assert rollq("init", "arithmetic", tmp_path).returncode == 0
    job = load_job(tmp_path / "job.yaml")
    assert (job.train.steps, job.data.train) == (20, str(tmp_path / "train.jsonl"))
    row = json.loads((tmp_path / "train.jsonl").read_text().splitlines()[-2])
    correct = runpy.run_path(str(tmp_path / "rewards.py"))["correct"]
    assert row["prompt"] == "What is 20 + 19?"
    assert correct(["20 + 19 = 39.", "39 or 40", ""], [row["answer"]] * 3) == [1, 0, 0]
    (tmp_path / "job.yaml").write_text("mine")
    assert rollq("init", "example:arithmetic", tmp_path).returncode == 2
    assert (tmp_path / "job.yaml").read_text() == "mine"
