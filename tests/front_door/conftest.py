import shutil

import pytest

from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.settings import Settings
from tests.drivers import train
from tests.front_door.queues import Queue
from tests.tiny import write_job


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("trained")
    job = write_job(folder, model, data={"eval": "train.jsonl"}, eval={"every": 2})
    return folder, job


@pytest.fixture
def queue(tmp_path, monkeypatch, redis_url, _trained):
    """A Redis and a store with one job that has succeeded, and no worker."""
    folder, job = _trained
    if not (folder / "store").exists():
        train(job, "checkpoint.every=1")  # Here, where a test's children are forked.
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ROLLQ_REDIS_URL", redis_url)
    shutil.copytree(folder / "store", Settings.from_environment().store_url)
    return Queue(job, tmp_path / "home", RedisLedger(redis_url))
