"""What a child starts ends with it, and what a reward prints reaches the log as bounded text."""

import os
import signal
import sys

import psutil
import pytest

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight import check_model
from rollq.pipeline.system import output
from rollq.pipeline.system.output import Output
from rollq.schemas.job_file import load_job
from tests.drivers import Stages
from tests.pipeline.rewards.scoring import score
from tests.pipeline.training.trainers import REWARDS, ranks_for
from tests.processes.forking import Forked
from tests.processes.services import all_gone, wait_until
from tests.tiny import python_reward, write_job

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the signal")

# The shell leaves its `sleep` an orphan, which no walk of the tree of processes finds.
START_AN_ORPHAN = """
import os, subprocess, time
def start():
    subprocess.run("sleep 600 & echo $! >> {folder}/pids", shell=True)
"""


def orphans(folder):
    """Returns those of the processes in the file that still exist. It must name some."""
    pids = (folder / "pids").read_text().split()
    assert pids
    return [process for process in psutil.process_iter() if str(process.pid) in pids]


def has_orphans(folder):
    return (folder / "pids").exists() and (folder / "pids").read_text()


def test_a_rewards_subprocess_ends_when_the_reward_crashes(tmp_path, model):
    code = START_AN_ORPHAN.format(folder=tmp_path) + "def f(completions): start(); os._exit(1)"
    _, report = score(tmp_path, model, code, [python_reward("f")], ["a"])
    assert report.reward_failures["f"].count == 1
    wait_until(lambda: all_gone(orphans(tmp_path)), seconds=30)


def score_in_a_worker(job_file):
    stages = Stages(job_file)
    stages.reward(stages.generate())


def hanging_job(folder, model):
    code = START_AN_ORPHAN.format(folder=folder) + "def f(completions): start(); time.sleep(600)"
    return write_job(folder, model, code=code, rewards=[python_reward("f", timeout_seconds=600)])


@pytest.mark.parametrize("ending", [pytest.param("SIGKILL", marks=linux_only), "SIGINT"])
def test_a_rewards_subprocess_ends_with_its_worker(tmp_path, model, ending):
    worker = Forked(dict(os.environ), score_in_a_worker, hanging_job(tmp_path, model))
    try:
        wait_until(lambda: has_orphans(tmp_path))
        assert not all_gone(orphans(tmp_path))
        family = psutil.Process(worker.pid).children(recursive=True)
        worker.send_signal(signal.Signals[ending])
        wait_until(lambda: all_gone([*family, *orphans(tmp_path)]), seconds=30)
    finally:
        worker.kill()


@pytest.mark.fresh_children
def test_what_the_check_of_a_job_starts_ends_with_the_check(tmp_path, model, monkeypatch):
    # A shell in place of Python, which would take ten seconds to import torch.
    script = f"sleep 600 & echo $! >> {tmp_path}/pids; echo null"
    monkeypatch.setattr(check_model, "PYTHON", ("sh", "-c", script, "sh"))
    job = load_job(write_job(tmp_path, model, algorithm={"type": "own.py:Own"}))
    check_model.check_model(Inputs(job, tmp_path), is_branch=False)
    wait_until(lambda: all_gone(orphans(tmp_path)), seconds=30)


def test_what_a_rank_starts_ends_when_the_rank_is_killed(tmp_path, model):
    stages = Stages(write_job(tmp_path, model, rewards=REWARDS))
    # It is put in after the job's check, which would start one too.
    code = START_AN_ORPHAN.format(folder=tmp_path) + "start()\nfrom rollq import Grpo as Own"
    stages.inputs.algorithm_folder.mkdir()
    (stages.inputs.algorithm_folder / "own.py").write_text(code)
    fields = stages.job.model_dump() | {"algorithm": {"type": "own.py:Own"}}
    stages.inputs = Inputs(stages.job.model_validate(fields), stages.inputs.folder)
    with ranks_for(stages) as trainer:
        trainer.save_checkpoint(tmp_path)
        started = orphans(tmp_path)
        assert len(started) == 2
        os.kill(os.getpgid(started[0].pid), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank"):
            trainer.save_checkpoint(tmp_path)
        wait_until(lambda: all_gone(started), seconds=30)


def test_a_reward_that_prints_without_end_gives_a_bounded_log_of_text(tmp_path, model, capfd):
    code = r"""
        import os
        def loud(completions):
            os.write(2, b"\x1b[2J\x1b]0;title\x07 \xff caf\xc3\xa9\r\n")
            for _ in range(64):
                os.write(1, b"x" * 2**20)
            os._exit(1) if "bad" in completions else None
            return [1] * len(completions)
    """
    columns, _ = score(tmp_path, model, code, [python_reward("loud")], ["a", "bad"])
    assert columns["reward"] == [1, None]
    printed, log = capfd.readouterr()
    assert printed == ""
    assert r"\x1b[2J\x1b]0;title\x07 \xff café" + "\n" in log
    assert "\x1b" not in log
    # Once, although the reward has had a second process.
    assert log.count("Reward 'loud' has printed 1 MiB") == 1
    assert output.MAX_BYTES < len(log) < 1.1 * output.MAX_BYTES


def test_output_is_passed_on_again_after_a_while(monkeypatch, capfd):
    monkeypatch.setattr(output, "MAX_BYTES", 4)
    monkeypatch.setattr(output, "DRAIN_SECONDS", 60)
    source = Output("It")

    def log_of(text):
        with source.pipe() as pipe:
            os.write(pipe, text)
        source.drain()
        return capfd.readouterr().err

    assert log_of(b"first").startswith("first\n[It has printed")
    assert log_of(b"no") == ""
    monkeypatch.setattr(output, "WINDOW_SECONDS", 0)
    assert log_of(b"yes") == "yes"
