"""Real workers and commands on made-up GPUs: what they refuse and advertise, and when they exit."""

import json
import os
import subprocess
import sys

import pytest
import torch

from rollq.pipeline.system.processes import PYTHON
from tests.drivers import train
from tests.processes.forking import ROOT
from tests.processes.made_up_gpus import (
    IS_NOT_LOADED,
    MadeUpGpu,
    lose_gpus,
    made_up_gpus,
    tell_probes,
)
from tests.processes.services import rollq, wait_until, worker
from tests.tiny import write_job

# Not an index, which on a machine with a GPU would name the real one.
GPUS = [MadeUpGpu("GPU-aaa")]
VISIBLE = {"CUDA_VISIBLE_DEVICES": "GPU-aaa"}
EXAMINE = """
import json, sys
from rollq.pipeline.preflight import gpu_findings
gpu_findings.PROBE_SECONDS = {seconds}
print(json.dumps(gpu_findings.refuse_unusable_gpus(gpu_findings.PARTS)))
assert "torch" not in sys.modules
"""
FAIL_A_UNIT = """
import os, pathlib
from rollq.workers.daemon import gpu_health
from tests.processes.made_up_gpus import lose_gpus, tell_probes
at_start = gpu_health.examine_at_start()
folder = pathlib.Path(os.environ["MADE_UP_VERDICTS"]).parent
lose_gpus(folder)
tell_probes(folder, cuda=["problem", "No device."])
print(gpu_health.gpu_failure(at_start, after_failed_unit=True))
"""
# An algorithm that, once, leaves its process as an illegal address does.
BREAKS_THE_GPU = """
import pathlib, rollq, torch

def fail(*unused):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

class Breaks(rollq.Grpo):
    calls = 0

    def prepare(self, samples):
        self.calls += 1
        trigger = pathlib.Path({trigger!r})
        if self.calls == 2 and trigger.exists():
            trigger.unlink()
            torch.cuda.is_initialized = lambda: True
            torch.cuda.synchronize = torch.cuda.empty_cache = fail
            fail()
        return super().prepare(samples)
"""


def examine(environment, seconds=60):
    command = [*PYTHON, "-c", EXAMINE.format(seconds=seconds)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def test_a_probe_that_crashes_or_finds_the_gpu_full_does_not_stop_the_others(tmp_path):
    environment = made_up_gpus(tmp_path, GPUS) | VISIBLE
    tell_probes(tmp_path, cuda="full", kernels="crash")
    driver, cuda, kernels, vllm = examine(environment)
    assert driver == [
        "ok",
        "driver",
        "NVIDIA 550.54.15, for CUDA up to 12.4. It shows GPU GPU-aaa.",
    ]
    assert (cuda[0], "memory is full" in cuda[2]) == ("warning", True)
    assert (kernels[0], "status 139" in kernels[2]) == ("problem", True)
    assert vllm == ["ok", "vllm", "It works."]


def test_a_gpu_that_hangs_is_refused(tmp_path, capfd):
    environment = made_up_gpus(tmp_path, GPUS) | VISIBLE
    tell_probes(tmp_path, cuda="hang")
    with pytest.raises(subprocess.CalledProcessError):
        examine(environment, seconds=0.5)
    assert "torch cannot use. Its check did not end" in capfd.readouterr().err


def test_a_driver_that_fails_is_named_and_hidden_gpus_are_not_examined(tmp_path):
    environment = made_up_gpus(tmp_path, GPUS, IS_NOT_LOADED)
    ((level, part, text),) = examine(environment | VISIBLE)
    assert (level, part, "Driver Not Loaded" in text) == ("warning", "driver", True)
    assert examine(environment | {"CUDA_VISIBLE_DEVICES": ""}) == []


def test_a_gpu_that_the_driver_has_lost_is_named(tmp_path):
    environment = made_up_gpus(tmp_path, GPUS) | VISIBLE
    lose_gpus(tmp_path)
    ((level, part, text),) = examine(environment)
    assert (level, part, "GPU is lost" in text) == ("warning", "driver", True)


@pytest.mark.parametrize(("visible", "failure"), [("GPU-aaa", "No device."), ("", "None")])
def test_a_worker_probes_the_gpu_that_it_started_with_though_the_driver_has_lost_it(
    tmp_path, visible, failure
):
    environment = os.environ | made_up_gpus(tmp_path, GPUS) | {"CUDA_VISIBLE_DEVICES": visible}
    command = [sys.executable, "-c", FAIL_A_UNIT]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert printed.strip() == failure


def test_a_worker_refuses_a_gpu_that_torch_cannot_use(tmp_path, redis_url):
    environment = made_up_gpus(tmp_path, GPUS, real_probes=True) | VISIBLE
    result = rollq("worker", "start", env=os.environ | environment | {"ROLLQ_REDIS_URL": redis_url})
    message = " ".join(result.stderr.split())
    assert result.returncode == 2
    assert "the driver shows a GPU that torch cannot use" in message
    assert 'set CUDA_VISIBLE_DEVICES=""' in message
    assert ("is a build for CPUs" in message) != torch.backends.cuda.is_built()


@pytest.mark.parametrize("options", [(), ("--inline",)])
def test_run_refuses_it_before_it_stores_a_job(tmp_path, model, options):
    environment = os.environ | made_up_gpus(tmp_path, GPUS) | VISIBLE
    tell_probes(tmp_path, cuda=["problem", "Update the driver."])
    environment["ROLLQ_STORE"] = str(tmp_path / "store")
    result = rollq("run", write_job(tmp_path, model), "--no-ui", *options, env=environment)
    assert (result.returncode, "Update the driver." in result.stderr) == (2, True)
    assert not list(tmp_path.glob("store/jobs/*"))


def test_a_worker_advertises_its_findings_and_leaves_a_unit_to_another_if_its_gpu_fails(
    empty_pool, tmp_path, model
):
    pool = empty_pool
    environment = pool.environment | made_up_gpus(tmp_path, GPUS) | VISIBLE
    tell_probes(tmp_path, vllm=["problem", "Install it again."])
    code = """
    import os
    if "MADE_UP_VERDICTS" in os.environ:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    def share_of_a(prompts): return [0] * len(prompts)
    """
    with worker("reward", environment, stdout=pool.log, stderr=pool.log) as process:
        (advert,) = wait_until(pool.ledger.live_workers)
        assert [finding[:2] for finding in advert.gpu_findings] == [
            ("ok", "driver"),
            ("ok", "cuda"),
            ("ok", "kernels"),
            ("problem", "vllm"),
        ]
        tell_probes(tmp_path, cuda=["problem", "An ECC error."])
        pool.start("generate,logprob,update")
        job_id = pool.client.submit(write_job(tmp_path, model, code=code, train={"steps": 1}))
        assert process.wait(120) == 1
    assert advert.worker not in [other.worker for other in pool.ledger.live_workers()]
    assert "cannot use its GPU any more: An ECC error." in (tmp_path / "workers.log").read_text()
    # On a healthy worker, a reward that does not load would have failed the job.
    assert pool.ledger.read(job_id).is_active
    pool.start("reward")
    assert pool.client.wait(job_id, timeout=120).state == "succeeded"


def test_after_an_illegal_address_the_worker_exits_and_another_finishes_the_job(
    empty_pool, tmp_path, model
):
    pool = empty_pool
    trigger = tmp_path / "trigger"
    (tmp_path / "own.py").write_text(BREAKS_THE_GPU.format(trigger=str(trigger)))
    job = write_job(tmp_path, model, algorithm={"type": "own.py:Breaks"})
    expected = train(job, store_url=str(tmp_path / "inline")).checksum
    trigger.touch()
    broken = pool.start()
    job_id = pool.client.submit(job)
    assert broken.wait(120) == 1
    state = pool.ledger.read(job_id)
    assert (state.step, state.is_active, state.holder) == (1, True, None)
    assert pool.ledger.live_workers() == []
    pool.start()
    assert pool.client.wait(job_id, timeout=120).state == "succeeded"
    assert pool.finish(job_id).checksum == expected
