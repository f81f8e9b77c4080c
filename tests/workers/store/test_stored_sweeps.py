"""Sweeps that an earlier release stored, whose jobs share their inputs."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollq
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import Finished

FIXTURES = sorted((Path(__file__).parents[1] / "stored").glob("sweep-*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_each_job_resumes_and_the_inputs_go_with_the_last(fixture, tmp_path, monkeypatch):
    store = shutil.copytree(fixture, tmp_path / "store")
    monkeypatch.setenv("ROLLQ_STORE", str(store))
    (index,) = store.glob("sweeps/*.json")
    client = rollq.Client()
    jobs = client.jobs()
    assert [(job.state, job.step, job.sweep) for job in jobs] == [("paused", 1, index.stem)] * 2
    weights = {}
    for job in jobs:
        status = rollq.resume(job.id, inline=True, ui=False)
        assert (status.state, status.step) == ("succeeded", 2)
        job_store = JobStore(Store(str(store)), job.id)
        resumed = Finished(job_store.read_state(), job_store)
        weights |= {f"{job.id}/{name}": weight for name, weight in resumed.weights().items()}
        client.remove(job.id, force=True)
    # Another CPU rounds differently, while one step moves a weight by about 0.01.
    expected = load_file(fixture / "expected.safetensors")
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
    assert not list(store.glob("sweeps/*"))
