"""Whole jobs on a worker with ranks: on two nodes that are killed, and under `rollq run`."""

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.drivers import train, undisturbed
from tests.gate import close_gate, open_gate
from tests.processes.made_up_gpus import MadeUpGpu, made_up_gpus
from tests.processes.ports import free_port
from tests.processes.services import all_gone, command_of, rollq, wait_until
from tests.tiny import write_job

pytestmark = pytest.mark.faults

# AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
SIZES = ["train={steps: 6, adam_epsilon: 1.0e-3, prompts_per_step: 3, learning_rate: 0.01}"]


def ranks_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "rollq.pipeline.training.ranks" in command_of(child)]


def test_a_job_outlasts_a_killed_rank_and_a_killed_node_and_ends_on_one_rank(empty_pool, gated_job):
    pool = empty_pool
    pool.environment["GLOO_SOCKET_IFNAME"] = "lo"
    shared = ["--ranks", 1, "--nodes", 2, "--leader", f"127.0.0.1:{free_port()}"]
    pool.start("generate,reward,logprob")
    leader, follower = pool.start("update", *shared), pool.start("update", *shared, "--node", 1)
    close_gate(gated_job)
    job_id = pool.client.submit(gated_job, [*SIZES, "checkpoint.every=2"])
    wait_until(lambda: 2 in pool.ledger.read(job_id).checkpoints)
    (first,), (second,) = ranks_of(leader), ranks_of(follower)
    second.kill()
    open_gate(gated_job)
    # The new ranks are killed while they start, which is within a unit.
    (second,) = wait_until(lambda: [rank for rank in ranks_of(follower) if rank != second])
    assert all_gone([first])
    follower.kill()
    wait_until(lambda: all_gone([second]))
    pool.wait_for_reason(job_id, "node 1 does not answer")
    pool.start("update", *shared, "--node", 1)
    pool.reach(job_id, 3)
    assert pool.finish(job_id).state.state == "succeeded"

    leader.terminate()
    assert leader.wait(60) == 0
    pool.start("update")
    pool.client.resume(job_id, 7)
    finished = pool.finish(job_id)
    alone = undisturbed(gated_job, *SIZES, "train.steps=7")
    assert [row["response"] for row in finished.rollouts()] == [
        row["response"] for row in alone.rollouts()
    ]
    torch.testing.assert_close(finished.weights(), alone.weights(), atol=2e-5, rtol=1e-4)


def test_run_spreads_a_job_over_the_gpus_that_the_driver_lists(tmp_path, model, monkeypatch):
    if torch.backends.cuda.is_built():
        pytest.skip("the listed GPUs are made up, which only a CPU build of torch overlooks")
    gpus = [MadeUpGpu(f"GPU-{number}") for number in range(4)]
    for name, value in made_up_gpus(tmp_path, gpus).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    job, sizes = write_job(tmp_path, model), [*SIZES, "train.steps=2"]
    result = rollq("run", job, *sizes, "--no-ui", "--threads", 1, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert "update on GPU 0,1; generate,logprob on GPU 2; reward on GPU 3" in result.stderr
    weights = load_file(tmp_path / "out/model/model.safetensors")
    torch.testing.assert_close(weights, train(job, *sizes).weights(), atol=2e-5, rtol=1e-4)
