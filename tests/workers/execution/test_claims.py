"""Whom a unit's failure is laid to."""

import pytest

from rollq.schemas.errors import RewardFailing
from rollq.workers.execution.runner import Runner
from rollq.workers.plan.planner import ready_units
from rollq.workers.plan.units import Unit
from tests.drivers import submit_inline
from tests.tiny import write_job


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_reward_that_hangs_pauses_the_job_unless_its_worker_is_broken(
    tmp_path, model, monkeypatch, is_broken
):
    ledger, store, job_id = submit_inline(write_job(tmp_path, model))
    runner = Runner(ledger, store, "worker", is_broken=lambda: is_broken)
    runner.take(job_id, "transformers")
    runner.run(job_id, Unit("generate", 1, 0))

    def hang(*arguments):
        raise RewardFailing("it has stopped answering.")

    monkeypatch.setattr(Runner, "_run_stage", hang)
    runner.run(job_id, Unit("reward", 1, 0))
    state = ledger.read(job_id)
    assert state.state == ("running" if is_broken else "paused")
    assert (Unit("reward", 1, 0) in ready_units(state)) == is_broken
