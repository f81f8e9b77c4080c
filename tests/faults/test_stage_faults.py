"""What becomes of a job on real workers when a stage meets bad numbers, a crash or no hub."""

import os
import sys

import pytest

from rollq.cli import main
from rollq.pipeline.stages.logprob import LogprobStage
from rollq.pipeline.system.processes import kill_tree
from tests.drivers import train
from tests.pipeline.stages.test_not_finite import spoil_step_2
from tests.processes.forking import Forked
from tests.processes.pool import EVERY_STAGE
from tests.processes.services import worker_arguments
from tests.tiny import write_job

pytestmark = pytest.mark.faults


def spoiling_worker():
    LogprobStage.__call__ = spoil_step_2
    sys.argv = ["rollq", *map(str, worker_arguments(EVERY_STAGE))]
    main()


def test_a_worker_skips_the_nan_that_an_inline_run_skips(empty_pool, tmp_path, model, monkeypatch):
    job = write_job(
        tmp_path / "job", model, algorithm={"beta": 0.1}, train={"recompute": "separate"}
    )
    worker = Forked(os.environ | empty_pool.environment, spoiling_worker)
    empty_pool.callback(kill_tree, worker)
    finished = empty_pool.finish(empty_pool.client.submit(job))
    assert (finished.state.state, finished.metric("update/skipped")) == ("succeeded", [0, 1, 0])
    assert "had NaN or infinity in logprobs" in finished.state.warnings["skipped_spoilt"]
    assert empty_pool.logged_steps(finished, "logprob/kl") == [1, 2, 3]
    assert worker.poll() is None
    monkeypatch.setattr(LogprobStage, "__call__", spoil_step_2)
    assert finished.checksum == train(job).checksum
