"""`rollq run`, as a user starts it."""

import itertools
import json
import re

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollq import Client, InputError
from rollq.api.lookup import Lookup
from rollq.local import one_job
from rollq.local.stack import Stack
from rollq.schemas.job_file import load_job
from rollq.schemas.metrics import catalogue
from rollq.schemas.sections.recovery import UnitConfig
from rollq.workers.plan import control
from rollq.workers.settings import Settings
from tests.drivers import train
from tests.front_door.background import mlflow_status, started
from tests.processes.forking import forked_rollq
from tests.processes.services import fetch, rollq
from tests.tiny import CHAT_TEMPLATE, make_model, write_job

pytestmark = pytest.mark.usefixtures("own_home")


def test_run_trains_on_workers_and_exports_what_inline_gives(tmp_path):
    generation = {"top_k": 1, "eos_token_id": 1}
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE, generation=generation)
    job, out = write_job(tmp_path, model), tmp_path / "out"
    for name in ("pipeline.py", "schemas.py", "json.py"):
        (tmp_path / name).write_text("raise SystemExit('a file of the user was imported')")
    result = rollq("run", job.name, "--out", "out", "--no-ui", "--threads", 1, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"step \d/3  reward \d\.\d+ .* s/step .* left", result.stderr)) == 3
    job_id = re.search(r"job (\S+)", result.stderr)[1]
    assert mlflow_status(job_id) == "FINISHED"
    assert (
        "3.0.reward"
        in (Settings.from_environment().home / f"logs/{job_id}/worker-reward.log").read_text()
    )

    exported, inline = AutoModelForCausalLM.from_pretrained(out / "model"), train(out / "job.yaml")
    torch.testing.assert_close(dict(exported.named_parameters()), inline.weights(), atol=0, rtol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.generation_config.top_k == 1
    assert AutoTokenizer.from_pretrained(out / "model").chat_template == CHAT_TEMPLATE
    assert pq.read_table(out / "rollouts").to_pylist() == inline.rollouts()
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [line.pop("step") for line in lines] == [1, 2, 3]
    assert set(lines[0]) == set(catalogue(load_job(job)))

    with pytest.raises(InputError, match="already exists"):
        one_job.run(job, out=out)
    with started(tmp_path, "ui", job_id) as ui:
        base, run_id = ui.wait_for(r"(http\S+)/#/experiments/\d+/runs/(\w+)/model-metrics").groups()
        assert b"response" in fetch(
            f"{base}/get-artifact?run_uuid={run_id}&path=samples/step-000003.json"
        )


RAISES = r"""
import rollq
def share_of_a(**unused): raise ValueError('[red]a\x1b[2Jb')
class Raises(rollq.Grpo):
    def loss(self, batch): share_of_a()
"""


@pytest.mark.parametrize(("where", "expected"), [("reward", "SCHEDULED"), ("update", "FAILED")])
def test_a_job_that_stops_exits_1_and_its_error_is_shown_as_text(tmp_path, model, where, expected):
    (tmp_path / "raises.py").write_text(RAISES)
    key = {
        "reward": "rewards.0.function=raises.py:share_of_a",
        "update": "algorithm=raises.py:Raises",
    }
    result = forked_rollq("run", write_job(tmp_path, model), key[where], "--inline", "--no-ui")
    job_id = re.search(r"job (\S+)", result.stderr)[1]
    assert (result.returncode, mlflow_status(job_id)) == (1, expected)
    for output in (result.stderr, forked_rollq("status", job_id).stdout):
        assert r"ValueError: [red]a\x1b[2Jb" in output
        assert "\x1b" not in output
        # An error that is not rollq's own, nor a reward's, is logged with its trace.
        assert "Traceback" not in output or (where, output) == ("update", result.stderr)
    if where == "update":
        logs = forked_rollq("logs", job_id).stdout
        assert logs.count("in share_of_a") == 1
        assert logs.count("the same traceback as above") == UnitConfig().attempts - 1


def test_without_a_redis_server_it_says_so_and_runs_inline(tmp_path, model, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda *unused, **also_unused: None)
    assert one_job.run(write_job(tmp_path, model), ["train.steps=1"], ui=False).state == "succeeded"
    assert "so the job runs inline" in capsys.readouterr().err


@pytest.mark.parametrize("is_store_ahead", [False, True])
def test_a_run_whose_redis_is_dead_still_ends_its_job(tmp_path, model, monkeypatch, is_store_ahead):
    turns = itertools.count()

    def lose_redis_and_interrupt(stack):
        if next(turns) == 0:
            return  # The run reads its job from Redis once.
        if is_store_ahead:
            found = Lookup(Settings.from_environment()).find(Client().jobs()[0].id)
            control.set_priority(found.state, 0, 7)
            found.job_store.write_state(found.state)
        (redis,) = stack._services
        redis.stop()
        raise KeyboardInterrupt

    monkeypatch.setattr(Stack, "start_workers", lambda *unused, **also_unused: None)
    monkeypatch.setattr(Stack, "restart_dead", lose_redis_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        one_job.run(write_job(tmp_path, model), ui=False)
    (job,) = Client().jobs()
    assert (job.state, job.priority) == ("cancelled", 7 if is_store_ahead else 0)


def test_two_runs_that_start_together_get_a_port_each():
    with Stack(Settings.from_environment()) as first, Stack(Settings.from_environment()) as second:
        assert first.start_ui() != second.start_ui()
