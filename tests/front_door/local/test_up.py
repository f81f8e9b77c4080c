"""What `rollq up` says and logs, and what it does when its terminal is closed."""

import os
import pty
import select
import signal

import psutil
import pytest
import redis

from rollq import Client
from rollq.local import log_files
from rollq.local.stack import Stack, find_redis_server
from rollq.local.up import JobNews
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.outbox import points
from rollq.workers.settings import Settings
from tests.processes.services import ROLLQ, command_of, running, wait_until
from tests.tiny import write_job


def test_a_log_that_grows_too_large_is_rotated_under_its_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 10)
    log = tmp_path / "worker.log"
    with log.open("ab", buffering=0) as writer:
        writer.write(b"first\n")
        log_files.rotate(log)
        assert log.read_text() == "first\n"
        writer.write(b"x" * 1000 + b"\nsecond\n")
        log_files.rotate(log)
        assert log_files.last_line(log) == "second"
        writer.write(b"third\n")
    assert (log.read_text(), log.with_suffix(".log.1").read_text()) == ("third\n", "xx\nsecond\n")


def test_the_stack_rotates_its_logs_and_keeps_its_redis_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 10)
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path))
    with Stack(Settings.from_environment()) as stack:
        RedisLedger(stack.start_redis(find_redis_server(), logs="job"))
        wait_until((tmp_path / "logs/job/redis.log.1").exists)
        assert list((tmp_path / "cache").rglob("*.aof"))
    assert not list((tmp_path / "cache").glob("*/*"))


def test_the_stack_waits_while_its_redis_loads_a_large_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path))
    with Stack(Settings.from_environment()) as stack:
        url = stack.start_redis(find_redis_server(), logs="up", data=tmp_path)
        redis.from_url(url).eval("for _ = 1, 300000 do redis.call('INCR', KEYS[1]) end", 1, "count")
    with Stack(Settings.from_environment()) as stack:
        url = stack.start_redis(find_redis_server(), logs="up", data=tmp_path)
        RedisLedger(url)
        assert redis.from_url(url).get("count") == b"300000"


def test_up_links_to_each_jobs_charts_once_it_has_a_run(queue, capsys):
    news = JobNews(queue.ledger, "http://127.0.0.1:9")
    job_id = queue.add_copy("started", state="running")
    news.tell()
    assert not capsys.readouterr().err
    queue.ledger.change(job_id, points.mark_run, "server", "7", "r1")
    news.tell()
    news.tell()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("charts of started: http://127.0.0.1:9/#/experiments/7/runs/r1/model-")


@pytest.mark.faults
@pytest.mark.usefixtures("own_home")
def test_up_tells_of_deaths_and_endings_and_checkpoints_when_its_terminal_closes(tmp_path, model):
    window, terminal = pty.openpty()
    shown = bytearray()

    def read_window():
        if select.select([window], [], [], 0)[0]:
            shown.extend(os.read(window, 4096))
        return shown

    def wait_for(text):
        wait_until(lambda: text.encode() in read_window())

    with running([*ROLLQ, "up", "--no-ui"], stdout=terminal, stderr=terminal) as up:
        os.close(terminal)
        wait_for("The queue is up")
        family = psutil.Process(up.pid).children()
        next(process for process in family if "reward" in command_of(process)).kill()
        wait_for("worker-reward was killed by signal 9, and is started again")
        client = Client()
        short = client.submit(write_job(tmp_path, model), ["train.steps=1"])
        endless = client.submit(write_job(tmp_path, model), ["train.steps=100000"])
        wait_for(f"{short} succeeded at step 1 of 1.")
        wait_until(lambda: client.status(endless).step > 0)
        os.close(window)
        # More than one, as both the shell and the kernel send it.
        wait_until(lambda: up.send_signal(signal.SIGHUP) or up.poll() is not None)
    stopped = Client().status(endless)
    assert (stopped.state, stopped.checkpoints) == ("queued", [stopped.step])
