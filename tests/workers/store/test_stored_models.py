"""Jobs that an earlier release stored, on models that a new job loads or adapts in another way."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollq
from rollq.workers.lifecycle.export import export_job
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests import oracle
from tests.drivers import Finished, drive
from tests.pipeline.models.families import assert_logprobs
from tests.workers.lifecycle.restarts import branch

FIXTURES = sorted((Path(__file__).parents[1] / "stored").glob("models-*/*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_it_is_exported_and_resumed_and_branched_from(fixture, tmp_path, monkeypatch):
    store = str(shutil.copytree(fixture, tmp_path / "store"))
    monkeypatch.setenv("ROLLQ_STORE", store)
    (stored,) = rollq.Client().jobs()
    job_store = JobStore(Store(store), stored.id)
    paused = Finished(job_store.read_state(), job_store)
    export_job(job_store, paused.state, tmp_path / "out")
    branched = drive(*branch(paused, tmp_path, 1))
    assert rollq.resume(stored.id, inline=True, ui=False).state == "succeeded"
    resumed = Finished(job_store.read_state(), job_store)
    assert_logprobs(resumed.rollouts(2), oracle.load(tmp_path / "out/model"))
    assert branched.checksum == resumed.checksum
    if fixture.name == "fp8":
        # Its release wrote versions with scales that nothing applied, so they are no yardstick.
        assert not any("scale" in name for name in resumed.weights())
        return
    # Another CPU rounds differently, while one step moves a weight by about 0.01.
    expected = load_file(fixture / "expected.safetensors")
    torch.testing.assert_close(resumed.weights(), expected, atol=1e-4, rtol=0)
