"""What `make gpu-check` does when things go wrong. CI runs the whole of it on the CPU."""

import getpass
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ops.gpu_check import contracts, running, set_up, speed, trainers, workloads
from ops.gpu_check.benchmark import Benchmark
from ops.gpu_check.report import Report
from ops.gpu_check.running import ROOT, Ended, Run
from tests.processes.made_up_gpus import MadeUpGpu, made_up_gpus, tell_probes

# Its marks are put together, or this file would be taken for one with contracts.
SAMPLE_TESTS = """
import os, pytest
pytestmark = getattr(pytest.mark, "contract")
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3, "wrong sum"
def test_crashes(): os._exit(139)
def test_skips(): pytest.skip("needs two GPUs")
def test_needs_redis(): import redis
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    # Else the check's own pytest would take itself for a worker of this one.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return Run("cpu", tmp_path, time.monotonic() + 120)


@pytest.fixture
def report(tmp_path, run):
    return Report(tmp_path / "report.txt", run)


def written(report, folder):
    report.finish()
    return (folder / "report.txt").read_text()


def check(folder, *arguments, **environment):
    command = [sys.executable, "-m", "ops.gpu_check", "--report", folder / "report.txt", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_without_a_gpu_it_refuses_and_writes_no_report(tmp_path):
    result = check(tmp_path)
    assert (result.returncode, "--cpu" in result.stderr) == (2, True)
    assert not (tmp_path / "report.txt").exists()


def test_a_gpu_that_torch_cannot_use_is_reported_with_the_driver_and_the_fix(tmp_path):
    environment = made_up_gpus(tmp_path, [MadeUpGpu("GPU-aaa")])
    tell_probes(tmp_path, cuda=["problem", "Update the driver."])
    assert check(tmp_path, CUDA_VISIBLE_DEVICES="GPU-aaa", **environment).returncode == 1
    text = (tmp_path / "report.txt").read_text()
    for expected in ("FAILED (failures: 1", "NVIDIA 550.54.15", "torch 2.", "Update the driver."):
        assert expected in text


def test_parts_that_run_out_of_time_are_stopped_and_reported(tmp_path):
    assert check(tmp_path, "--cpu", "--minutes", "0.001").returncode == 1
    failures = (tmp_path / "report.txt").read_text().partition("== Failures")[2]
    assert failures.count("did not end in time") == 3
    assert "No contract ran" in failures


def test_a_missing_package_is_named(tmp_path, run, report, monkeypatch):
    (tmp_path / "needs.txt").write_text("pytest\nno-such-package\n")
    monkeypatch.setattr(set_up, "REQUIREMENTS", tmp_path / "needs.txt")
    with pytest.raises(set_up.CannotRun, match="`pip install no-such-package`"):
        set_up.check(run, report)


def test_a_version_that_rollq_does_not_support_is_named(tmp_path, run, report, monkeypatch):
    installed = set_up._version_of
    monkeypatch.setattr(
        set_up, "_version_of", lambda name: "2.1.0+cu121" if name == "torch" else installed(name)
    )
    monkeypatch.setattr(Run, "python", lambda *arguments, **options: Ended(0, [], ""))
    with pytest.raises(set_up.NoGpu):
        set_up.check(run, report)
    (warning,) = [line for line in written(report, tmp_path).splitlines() if "rollq needs" in line]
    assert ("needs torch" in warning, "has 2.1.0+cu121" in warning) == (True, True)


def test_each_failure_and_crash_of_a_contract_is_reported_and_redis_is_blocked(
    tmp_path, run, report, monkeypatch
):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = contract")
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    (tmp_path / "test_broken.py").write_text("import mlflow")
    monkeypatch.setattr(contracts, "files_to_collect", lambda: sorted(tmp_path.glob("test_*.py")))
    contracts.check(run, report)
    text = written(report, tmp_path)
    assert "1 passed, 4 failed, 1 were skipped and 0 did not end" in text
    for expected in (
        "wrong sum",
        "crashed",
        "needs two GPUs",
        "of redis halted",
        "of mlflow halted",
    ):
        assert expected in text


def test_a_run_in_which_every_contract_was_skipped_fails(report):
    skipped = {"test": "a", "outcome": "skipped", "message": "no GPU", "is_contract": True}
    other = {"test": "b", "outcome": "passed", "message": "", "is_contract": False}
    contracts.summarise(Ended(0, [skipped, other], ""), report)
    assert report.failures == ["No contract ran."]


def test_the_report_names_no_secret_user_machine_or_home(tmp_path, report, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setenv("HOME", "/srv/people/a.lovelace")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-17.example")
    text = f"hf_abcdefgh {Path.home()}/x {ROOT}/y /tmp/pytest-of-ada/z gpu-17.example adapter"
    report.fail(text, text)
    assert written(report, tmp_path).count("*** ~/x ./y /tmp/pytest-of-USER/z HOST adapter") == 3


def benchmark_report(folder, report, monkeypatch):
    """Runs the benchmark at its shortest length in this process, and returns the report."""
    events = folder / "events.jsonl"
    monkeypatch.setenv(running.EVENTS_VARIABLE, str(events))
    size = workloads.Size("small", workloads.TINY.shape, (32, 64))
    Benchmark(size, folder, "float32").run(32)
    ended = Ended(0, list(map(json.loads, events.read_text().splitlines())), "")
    monkeypatch.setattr(Run, "python", lambda *arguments: ended)
    speed.check(Run("cpu", folder), report)
    return written(report, folder)


@pytest.mark.parametrize(
    ("fits", "note"),
    [
        (lambda model, rollouts: rollouts == 1, "micro-batches of 1"),
        (lambda model, rollouts: model.is_gradient_checkpointing, "without activation checkpoint"),
        (lambda model, rollouts: False, "OUT OF MEMORY\n"),
    ],
    ids=["smaller", "with checkpointing", "never"],
)
def test_transformers_running_out_of_memory_is_a_result(tmp_path, report, monkeypatch, fits, note):
    train = trainers.Plain._train

    def cramped(plain, optimiser, rollouts):
        if not fits(plain._model, rollouts):
            raise RuntimeError("CUDA out of memory")
        return train(plain, optimiser, rollouts)

    monkeypatch.setattr(trainers.Plain, "_train", cramped)
    assert note in benchmark_report(tmp_path, report, monkeypatch)
    assert report.failures == []


def test_log_probs_that_differ_from_those_of_transformers_are_a_failure(
    tmp_path, report, monkeypatch
):
    logprobs = trainers.Rollq.logprobs
    monkeypatch.setattr(trainers.Rollq, "logprobs", lambda ours: logprobs(ours).roll(1))
    benchmark_report(tmp_path, report, monkeypatch)
    (failure,) = report.failures
    assert "At 32 tokens the relative gaps to transformers are: log-probs" in failure


def test_the_benchmarks_model_is_as_large_as_qwen3_1_7b():
    step = workloads.make_step(workloads.QWEN3_1_7B, 1024)
    per_token = workloads.flops_of(workloads.QWEN3_1_7B, step) / step.ids.numel()
    attention = 28 * 3 * 2 * 2 * 512 * 16 * 128
    assert (per_token - attention) / 6 == pytest.approx(1.7204e9, rel=1e-3)
