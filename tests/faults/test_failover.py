"""Real workers, and a Redis whose primary changes under them."""

import json

import pytest
import redis

from rollq.workers.daemon.celery_app import create_app
from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.ledger.redis_keys import JobKeys
from tests.drivers import undisturbed
from tests.gate import close_gate, open_gate
from tests.processes.moving_primary import moving_primary
from tests.processes.pool import QuickPool
from tests.processes.sentinels import PASSWORD, SENTINEL_PASSWORD, ReplicatedRedis
from tests.processes.services import tool, wait_until

pytestmark = pytest.mark.faults


def test_a_job_goes_on_through_a_failover_of_valkey_that_loses_steps(tmp_path, own_home, gated_job):
    with (
        ReplicatedRedis(tool("valkey-server")) as servers,
        QuickPool(tmp_path, with_mlflow_server=False, redis_url=servers.url) as pool,
    ):
        workers = [pool.start("generate,logprob,update")]
        pool.wait_for_workers()
        close_gate(gated_job)
        job_id = pool.client.submit(gated_job)
        # No step can end before there is a reward worker.
        servers.stop_replicating()
        workers.append(pool.start("reward"))
        pool.reach(job_id, 2)
        assert json.loads(servers.replica.get(JobKeys(job_id).document))["step"] == 0
        servers.fail_over()
        open_gate(gated_job)
        finished = pool.finish(job_id)
        assert finished.state.state == "succeeded"
        assert finished.checksum == undisturbed(gated_job).checksum
        assert pool.logged_steps(finished) == [1, 2, 3, 4]
        assert [worker.poll() for worker in workers] == [None, None]
    log = (tmp_path / "workers.log").read_text()
    assert "Redis does not answer" in log
    assert PASSWORD not in log
    assert SENTINEL_PASSWORD not in log


def test_a_failover_undoes_no_command_in_silence(tmp_path, own_home, gated_job):
    with (
        ReplicatedRedis() as servers,
        QuickPool(tmp_path, with_mlflow_server=False, redis_url=servers.url) as pool,
    ):
        client = pool.client
        pool.start("generate,logprob,update")
        pool.start("reward")
        close_gate(gated_job)
        paused, cancelled, removed, raised, resumed = (client.submit(gated_job) for _ in range(5))
        client.pause(resumed)
        pool.reach(paused, 2)
        servers.stop_replicating()
        client.resume(resumed)
        client.cancel(cancelled)
        client.cancel(removed)
        client.remove(removed, force=True)
        client.set_priority(raised, 7)
        client.pause(paused)
        wait_until(lambda: client.status(paused).state == "paused")
        submitted = client.submit(gated_job, ["train.steps=1"])
        servers.fail_over()
        open_gate(gated_job)
        assert pool.finish(raised).state.priority == 7
        pool.reach(resumed, 1)
        wait_until(lambda: pool.ledger.read(cancelled).state == "cancelled")
        assert (pool.ledger.read(paused).state, pool.ledger.read(paused).step) == ("paused", 2)
        assert "Redis lost it" in client.status(submitted).error
        # Nothing in the store tells a removed job from one whose store a worker cannot see.
        pool.wait_for_reason(removed, "state.json in the store")
        assert not (tmp_path / "store/jobs" / removed).exists()
        client.cancel(removed)
        client.remove(removed)
        assert removed not in [job.id for job in client.jobs()]


def test_a_command_after_a_failover_acts_on_what_the_store_knows(tmp_path, own_home, gated_job):
    with QuickPool(tmp_path, with_mlflow_server=False) as pool:
        job_id = pool.client.submit(gated_job)
        earlier = pool.ledger.read(job_id)
        pool.client.set_priority(job_id, 5)
        pool.client.set_priority(job_id, 9)
        pool.ledger.create(earlier)
        cancelled = pool.client.cancel(job_id)
        assert (cancelled.state, cancelled.priority) == ("cancelled", 9)


def test_a_worker_that_waits_for_a_message_leaves_a_former_primary(tmp_path, own_home):
    with (
        moving_primary() as address,
        QuickPool(tmp_path, with_mlflow_server=False, redis_url=address.url) as pool,
    ):
        pool.start("reward")
        wait_until(lambda: address.old.info("clients")["blocked_clients"])
        address.fail_over()
        create_app(address.url, None).send_task("rollq.reward", ["j"], queue="rollq.reward")
        wait_until(lambda: not address.new.llen("rollq.reward"))
        wait_until(lambda: address.new.exists("rollq:workers"))


def test_only_what_was_written_after_the_replica_was_cut_off_is_lost():
    with ReplicatedRedis() as servers:
        connection = RedisConnection(servers.url, keep_waiting=lambda: True)
        client = connection.client
        connection.call(client.set, "early", 1)
        servers.stop_replicating()
        connection.call(client.set, "late", 2)
        servers.fail_over()
        connection.call(client.set, "after", 3)
        assert servers.primary.mget("early", "late", "after") == [b"1", None, b"3"]
        with pytest.raises(redis.ReadOnlyError):
            servers.replica.set("early", 4)
