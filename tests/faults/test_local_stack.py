"""`rollq run` and `rollq up`, when they are interrupted or one of their processes is killed."""

import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

from rollq import Client, InputError
from rollq.local import one_job
from tests.drivers import train
from tests.front_door.background import mlflow_status, started, started_by_fork
from tests.gate import close_gate, open_gate
from tests.processes.services import all_gone, command_of, fetch, rollq, wait_until
from tests.tiny import write_job

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("own_home")]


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
def test_a_dead_worker_is_replaced_and_all_die_with_a_killed_run(tmp_path, gated_job):
    """With the default length of a lease, where the tests on pools have a short one."""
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
