"""`rollq run`, as a user starts it."""

import json
import os
import re
import signal
import sys

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollq import Client, InputError
from rollq.local import one_job
from rollq.local.stack import Stack
from rollq.schemas.job_file import load_job
from rollq.schemas.metrics import catalogue
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect
from tests.drivers import train
from tests.forking import forked_rollq
from tests.front_door.background import started, started_by_fork
from tests.gate import close_gate, open_gate
from tests.pool import SHORT_LEASE_SECONDS
from tests.services import all_gone, command_of, fetch, rollq, wait_until
from tests.tiny import CHAT_TEMPLATE, make_model, write_job

pytestmark = pytest.mark.usefixtures("own_home")


def mlflow_status(job_id):
    run_id = Client().status(job_id).mlflow_run_id
    return connect(Settings.from_environment()).get_run(run_id).info.status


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


def test_ctrl_c_leaves_no_process_and_a_job_that_can_be_exported_and_resumed(tmp_path, gated_job):
    close_gate(gated_job)  # Until the UI is up, or there would be hundreds of steps to log.
    with started(tmp_path, "run", gated_job, "train.steps=100000") as run:
        job_id = run.wait_for(r"job (\S+)\n")[1]
        link = run.wait_for(
            r"charts: (\S+)/#/experiments/\d+/runs/(\w+)/model-metrics\?workflowType"
        )
        assert job_id.encode() in fetch(f"{link[1]}/api/2.0/mlflow/runs/get?run_id={link[2]}")
        open_gate(gated_job)
        run.wait_for(r"step +3/")
        family = run.family()
        commands = " ".join(" ".join(command_of(process)) for process in family)
        assert all(
            part in commands for part in ("-server", "mlflow", "worker start", "rewards.server")
        )
        assert Client().status(job_id).state == "running"
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(120) == 130
        assert all_gone(family)
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert (Client().status(job_id).state, mlflow_status(job_id)) == ("cancelled", "KILLED")
    Client().export(job_id, tmp_path / "out")
    assert (tmp_path / "out/model/model.safetensors").exists()

    before = Client().status(job_id)
    with started(tmp_path, "resume", job_id, "--no-ui") as run:
        run.wait_for(rf"step +{before.step + 1}/")
        with pytest.raises(InputError, match="belongs to process"):
            one_job.resume(job_id)
        paused = Client().pause(job_id)
        assert run.process.wait(120) == 1
    assert (paused.state, paused.checkpoints) == ("paused", [paused.step])
    assert (Client().status(job_id).mlflow_run_id, mlflow_status(job_id)) == (
        before.mlflow_run_id,
        "SCHEDULED",
    )
    Client().export(job_id, tmp_path / "later")
    unbroken = train(gated_job, f"train.steps={paused.step}").weights()
    torch.testing.assert_close(
        load_file(tmp_path / "later/model/model.safetensors"), unbroken, atol=0, rtol=0
    )


def test_up_serves_a_queue_that_is_there_again_at_the_next_start(tmp_path, model):
    with started(tmp_path, "up", "--no-ui") as up:
        up.wait_for("The queue is up")
        job_id = Client().submit(write_job(tmp_path, model), ["train.steps=100000"])
        assert "already running" in rollq("up").stderr
        wait_until(lambda: Client().status(job_id).step > 1)
        family = up.family()
        up.process.terminate()
        assert (up.process.wait(120), all_gone(family)) == (0, True)
    stopped = Client().status(job_id)
    assert (stopped.state, stopped.checkpoints) == ("queued", [stopped.step])
    with pytest.raises(InputError, match="--force"):
        one_job.resume(job_id)
    with started(tmp_path, "up", "--no-ui") as up:
        up.wait_for("The queue is up")
        wait_until(lambda: Client().status(job_id).step > stopped.step)
        assert Client().cancel(job_id).state == "cancelled"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent-death signal")
def test_a_dead_worker_is_replaced_and_all_die_with_a_killed_run(tmp_path, gated_job, monkeypatch):
    monkeypatch.setenv("ROLLQ_LEASE_SECONDS", str(SHORT_LEASE_SECONDS))
    close_gate(gated_job)
    with started_by_fork(tmp_path, "run", gated_job, "train.steps=100000") as run:
        job_id = run.wait_for(r"job (\S+)\n")[1]
        run.wait_for("charts: ")
        next(process for process in run.family() if "reward" in command_of(process)).kill()
        open_gate(gated_job)
        run.wait_for(rf"step +{Client().status(job_id).step + 20}/")
        family = run.family()
        run.process.kill()
        wait_until(lambda: all_gone(family), seconds=30)
    status = Client().status(job_id)
    assert status.state == "failed"
    assert "was killed" in status.error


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


def test_without_a_redis_server_it_says_so_and_runs_inline(tmp_path, model, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda *unused, **also_unused: None)
    assert one_job.run(write_job(tmp_path, model), ["train.steps=1"], ui=False).state == "succeeded"
    assert "so the job runs inline" in capsys.readouterr().err


def test_two_runs_that_start_together_get_a_port_each():
    with Stack(Settings.from_environment()) as first, Stack(Settings.from_environment()) as second:
        assert first.start_ui() != second.start_ui()
