import socket
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ops.reference import DOCS
from rollq import InputError
from rollq.api.exporter import METRICS, serving
from rollq.api.lookup import Lookup
from rollq.workers.ledger.redis_keys import ALL
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import control
from rollq.workers.plan.adverts import Advert
from rollq.workers.settings import Settings
from rollq.workers.store.store import Store
from tests.front_door.background import started_by_fork
from tests.front_door.queues import files_in
from tests.processes.services import fetch, running_redis, wait_until
from tests.workers.plan.states import RUNTIME
from tests.workers.store import buckets


def scrape(port):
    """Returns each value by its name, which is followed by the value of its label."""
    text = fetch(f"http://127.0.0.1:{port}/metrics").decode()
    return {
        " ".join([sample.name.removeprefix("rollq_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def exporter(**settings):
    return serving(Lookup(Settings.from_environment(**settings)), "127.0.0.1", 0, 600)


def test_the_exporter_shows_jobs_units_workers_and_the_store(queue, redis_url, tmp_path):
    running = queue.client.submit(
        queue.job_file, ["train.prompts_per_step=6", "generate.prompts_per_batch=2"]
    )
    queue.ledger.change(running, control.take_optimiser, "w", RUNTIME, 600)
    roster = RedisLedger(redis_url, lease_seconds=600).roster
    roster.advertise(Advert(worker="a", stages=["generate", "logprob"], unit="1.0.logprob"))
    roster.advertise(Advert(worker="b", stages=["generate"], sick={"generate": "ECC"}))
    with started_by_fork(tmp_path, "exporter", "--port", 0) as run:
        port = run.wait_for(r"metrics: http://127.0.0.1:(\d+)/metrics")[1]
        wait_until(lambda: "store_bytes" in scrape(port))
        values = scrape(port)
        run.process.terminate()
        assert run.process.wait(60) == 0
    expected = {
        "redis_up": 1,
        "jobs running": 1,
        "jobs succeeded": 1,
        "jobs failed": 0,
        "ready_units generate": 4,  # The batches of step 1, and one of the first evaluation.
        "ready_units reward": 0,
        "oldest_ready_unit_seconds reward": 0,
        "workers generate": 2,
        "busy_workers generate": 1,
        "sick_workers generate": 1,
        "sick_workers logprob": 0,
        "unlogged_steps": 3,
        "store_bytes": sum(files_in(queue.home / "store/jobs").values()),
    }
    assert {name: values[name] for name in expected} == expected
    assert values["oldest_ready_unit_seconds generate"] > 0
    assert {name.split()[0] for name in values} == set(METRICS)
    page = (DOCS / "operating.md").read_text()
    assert [name for name in METRICS if f"`rollq_{name}`" not in page] == []


def test_a_scrape_waits_for_no_walk_and_reads_no_job_at_rest(queue, monkeypatch):
    walk_may_end = threading.Event()
    monkeypatch.setattr(Store, "size", lambda *_: walk_may_end.wait())
    indexes = []
    jobs = RedisLedger.jobs
    monkeypatch.setattr(RedisLedger, "jobs", lambda self, at: indexes.append(at) or jobs(self, at))
    waiting = queue.add_copy("waiting", state="queued", runtime=None)
    try:
        with exporter() as port:
            before = scrape(port)
            queue.client.cancel(waiting)
            after = scrape(port)
    finally:
        walk_may_end.set()
    assert "store_bytes" not in after
    assert (before["jobs queued"], after["jobs queued"], after["jobs cancelled"]) == (1, 0, 1)
    assert indexes.count(ALL) == 1


def test_a_scrape_says_when_redis_or_the_store_is_away_and_makes_up_no_zeros(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    store = f"{buckets.Away.protocol}://store"
    with exporter(redis_url=f"unix://{folder}/redis.sock", store=store) as port:
        wait_until(lambda: scrape(port) == {"redis_up": 0, "store_up": 0})
        with running_redis(folder):
            wait_until(lambda: scrape(port)["redis_up"])
        assert scrape(port) == {"redis_up": 0, "store_up": 0}


def test_a_port_that_is_taken_is_refused(redis_url):
    lookup = Lookup(Settings.from_environment(redis_url))
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InputError, match="another --host or --port"),
        serving(lookup, *taken.getsockname(), 600),
    ):
        pass
