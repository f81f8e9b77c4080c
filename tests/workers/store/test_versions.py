"""Snapshots, deltas and the cache of a machine."""

import contextlib
import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import rollq
from rollq.pipeline.models.weights import saving
from rollq.schemas.errors import RollqError
from rollq.workers.execution.inline import run_inline
from rollq.workers.lifecycle.export import export_job
from rollq.workers.plan import control
from rollq.workers.store import deltas
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.node_cache import NodeCache
from rollq.workers.store.version_store import VersionStore
from tests import oracle
from tests.drivers import Finished, drive, submit_inline, train, undisturbed
from tests.tiny import write_job
from tests.workers.lifecycle.restarts import branch, resumed, stopped_after

SMALL_SHARD_BYTES = 12_000


def write_bfloat16_job(folder, model):
    sizes = {"steps": 8, "learning_rate": 1e-5}
    path = write_job(folder, model, train=sizes, checkpoint={"snapshot_every": 4})
    path.write_text(path.read_text().replace('"path"', '"dtype": "bfloat16", "path"'))
    return path


@pytest.fixture
def job(tmp_path, model):
    return write_bfloat16_job(tmp_path, model)


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory, model):
    """Returns the checksums of each version in small shards. It is trained once, with no deltas."""
    job = write_bfloat16_job(tmp_path_factory.mktemp("snapshots"), model)

    @functools.cache
    def checksums():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(saving, "SHARD_BYTES", SMALL_SHARD_BYTES)
            submitted = submit_inline(job, "checkpoint.snapshot_every=1")
            return [now.checksum for now in after_each_step(*submitted)]

    return checksums


def after_each_step(ledger, store, job_id):
    seen = 0
    for _ in run_inline(ledger, store, job_id):
        state = ledger.read(job_id)
        if state.step > seen:
            seen = state.step
            yield Finished(state, JobStore(store, job_id))


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 999), words=st.integers(1, 400), share=st.floats(0, 0.5))
def test_a_delta_rebuilds_every_bit_or_is_declined(
    tmp_path_factory, monkeypatch, seed, words, share
):
    monkeypatch.setattr(deltas, "WORDS_AT_ONCE", 64)
    chance = np.random.default_rng(seed)
    old, new, delta = map(tmp_path_factory.mktemp, ("old", "new", "delta"))
    # Any 16 bits, so also NaNs and both zeros.
    before = chance.integers(2**16, size=words, dtype=np.uint16)
    after = np.where(chance.random(words) < share, before ^ (1 << seed % 16), before)
    before.tofile(old / "a.safetensors")
    after.tofile(new / "a.safetensors")
    is_small = (before != after).sum() <= words / 4
    assert deltas.write_delta(old, new, delta) == is_small
    if is_small:
        deltas.apply_delta(delta, old)
        assert (old / "a.safetensors").read_bytes() == after.tobytes()


@pytest.mark.parametrize("remote", [False, True])
def test_another_machine_rebuilds_each_version_and_fetches_only_its_delta(
    job, snapshots, tmp_path, monkeypatch, remote
):
    whole = snapshots()
    monkeypatch.setattr(saving, "SHARD_BYTES", SMALL_SHARD_BYTES)
    store_url = f"memory://{tmp_path.name}" if remote else None
    ledger, store, job_id = submit_inline(job, store_url=store_url)
    kinds = ""
    earlier = ledger.read(job_id)
    with VersionStore(JobStore(store, job_id), tmp_path / "elsewhere") as versions:
        for now in after_each_step(ledger, store, job_id):
            record = now.records[-1]
            kinds += "d" if record.delta else "S"
            versions.prefetch(now.state)
            fetched = versions.take_read_bytes()
            with versions.open(now.state, record.step) as folder:
                assert len(list(folder.glob("*.safetensors"))) > 2
                assert oracle.load(folder).dtype == torch.bfloat16
            assert now.checksum == whole[record.step - 1]
            if remote:
                versions.prefetch(earlier)  # As by a thread that has not yet seen this step.
                earlier = now.state
                assert fetched == record.metrics["update/publish_bytes"]
                assert versions.take_read_bytes() == 0
            assert len(list(tmp_path.glob("elsewhere/*/*/*/files"))) <= 1
    assert kinds == "SdddSddS"
    assert len(set(map(str, whole))) == 8
    assert not list(tmp_path.glob("elsewhere/*/*"))
    assert len(store.names_in(f"jobs/{job_id}/versions")) == 1


def test_a_delta_can_be_exported_resumed_and_branched_from(job, tmp_path):
    stopped = stopped_after(3, [control.pause], job)
    paused = Finished(stopped.state, stopped.job_store)
    assert len(paused.records[-1].delta.bases) == 2
    export_job(paused.job_store, paused.state, tmp_path / "out")
    exported = oracle.load(tmp_path / "out/model").state_dict()
    for name, weight in train(job, "train.steps=3").weights().items():
        assert torch.equal(exported[name], weight)
    branched = branch(paused, tmp_path, 3)
    assert resumed(*stopped, steps=8).checksum == undisturbed(job).checksum
    paused.job_store.delete()
    assert drive(*branched).checksum == undisturbed(job).checksum


def test_a_corrupt_delta_is_refused_by_name_and_a_corrupt_cache_is_filled_again(job, tmp_path):
    ledger, store, job_id = stopped_after(3, [control.pause], job)
    state = ledger.read(job_id)
    with VersionStore(JobStore(store, job_id), tmp_path / "cache") as versions:
        with versions.open(state, 3) as folder:
            content = (folder / "model.safetensors").read_bytes()
            (folder / "model.safetensors").write_bytes(content[::-1])
        with versions.open(state, 3) as folder:
            assert (folder / "model.safetensors").read_bytes() == content
    next(tmp_path.glob("store/jobs/*/versions/000002-*/*.parquet")).write_bytes(b"cut")
    with pytest.raises(RollqError, match=r"000002-\w+/model.safetensors.delta.parquet .* corrupt"):
        Finished(state, JobStore(store, job_id)).weights()


def test_a_version_that_was_never_published_is_made_again_by_replay(job, monkeypatch):
    publish = VersionStore.publish
    faults = [KeyboardInterrupt]

    def dies_once(self, state, *rest):
        if state.step == 3 and faults:
            raise faults.pop()
        return publish(self, state, *rest)

    monkeypatch.setattr(VersionStore, "publish", dies_once)
    ledger, store, job_id = submit_inline(job)
    with pytest.raises(KeyboardInterrupt):
        drive(ledger, store, job_id)
    ledger.change(job_id, control.end, "cancelled")
    state = ledger.read(job_id)
    assert (state.step, state.published_step) == (3, 2)
    assert resumed(ledger, store, job_id, steps=8).checksum == undisturbed(job).checksum


def test_the_cache_is_filled_once_keeps_what_is_in_use_and_clears_up_after_the_dead(tmp_path):
    (tmp_path / "users-own").mkdir()
    program = "import os, sys, pathlib, rollq.workers.store.node_cache as c\n"
    program += "cache = c.NodeCache(pathlib.Path(sys.argv[1]), 'dead'); os._exit(0)"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert list(tmp_path.glob("*/dead"))
    fills = []

    def is_whole(folder):
        return (folder / "x").exists()

    def fill(folder):
        (folder / "x").touch()
        fills.append(folder)

    entry = ["1", is_whole, fill]
    with NodeCache(tmp_path, "job") as first, contextlib.ExitStack() as reading:
        assert not list(tmp_path.glob("*/dead"))
        folder = reading.enter_context(first.entry(*entry))
        with NodeCache(tmp_path, "job") as second:
            with second.entry(*entry):
                second.evict(lambda name: True)
            second.evict(lambda name: True)
        assert ((folder / "x").exists(), len(fills)) == (True, 1)
        reading.close()
        first.evict(lambda name: True)
        assert not first.has("1")
    assert (tmp_path / "users-own").exists()


def test_deltas_that_an_earlier_release_stored_are_rebuilt(tmp_path):
    fixture = Path(__file__).parents[1] / "stored/deltas-1"
    client = rollq.Client(store=str(shutil.copytree(fixture, tmp_path / "store")))
    assert len(list(fixture.glob("jobs/*/versions/*/*.parquet"))) == 2
    assert client.export(client.jobs()[0].id, tmp_path / "out") == 3
    files = (tmp_path / "out/model/model.safetensors", fixture / "expected.safetensors")
    torch.testing.assert_close(*map(load_file, files), atol=0, rtol=0)
