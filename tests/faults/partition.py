"""The program of the partition test. It changes its namespace, so it has a process to itself."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import s3fs
import torch
from mlflow import MlflowClient

from rollq import Client
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import Finished, train
from tests.faults.network import HUB, Network
from tests.gate import GATE
from tests.processes.pool import SHORT_LEASE_SECONDS
from tests.processes.services import (
    command_of,
    mlflow_server,
    redis_server,
    running,
    tool,
    wait_until,
    worker,
)
from tests.tiny import REWARDS, make_model, python_reward, write_job

PASSWORD, S3_SECRET = "redis-pass-9f3a", "s3-secret-7c1e"
# Not the defaults, which the topology test has. SeaweedFS also listens on sockets in /tmp that
# are named by port, so two servers on the same ports take each other's calls across namespaces.
SEAWEED_PORTS = {"master": 9433, "volume": 8280, "filer": 8988, "s3": 8433}
SETTINGS = {
    "ROLLQ_REDIS_URL": f"redis://:{PASSWORD}@{HUB}:6379/0",
    "ROLLQ_STORE": "s3://rollq/store",
    "ROLLQ_LEASE_SECONDS": str(SHORT_LEASE_SECONDS),
    "MLFLOW_TRACKING_URI": f"http://{HUB}:5000",
    "AWS_ENDPOINT_URL": f"http://{HUB}:{SEAWEED_PORTS['s3']}",
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": S3_SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
}


def start_s3(folder, network):
    credentials = [{"accessKey": "tester", "secretKey": S3_SECRET}]
    identity = {"name": "tester", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [tool("weed"), "server", f"-dir={folder}", f"-ip={HUB}"]
    command += ["-s3", f"-s3.config={folder}/s3.json"]
    command += [f"-{service}.port={port}" for service, port in SEAWEED_PORTS.items()]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.telemetry=false"]
    log = network.enter_context((folder / "s3.log").open("w"))
    network.enter_context(running(command, cwd=folder, stdout=log, stderr=log))


def make_bucket():
    try:
        s3fs.S3FileSystem().makedirs("rollq", exist_ok=True)
        Store("s3://rollq/store").identity()
    except Exception:
        return False
    return True


def main(folder, network):
    hosts = {name: network.add_host(name) for name in ("sampler", "scorer", "first", "second")}
    network.enter_hub()
    os.environ.update(SETTINGS)
    start_s3(folder, network)
    network.enter_context(redis_server("--port", 6379, "--bind", HUB, "--requirepass", PASSWORD))
    log = network.enter_context((folder / "workers.log").open("w"))
    wait_until(make_bucket)
    for name, stages in zip(hosts, ("generate,logprob", "reward", "update", "update"), strict=True):
        own = {"ROLLQ_HOME": str(folder / name)}
        hosts[name] = network.enter_context(
            worker(stages, own, prefix=hosts[name], stdout=log, stderr=log)
        )
    network.enter_context(mlflow_server(folder, 5000, HUB))

    mine, gate = folder / "mine", folder / "gate"
    job = write_job(
        mine,
        make_model(mine / "model"),
        code="import helper\n" + REWARDS + GATE.format(gate),
        rewards=[python_reward("share_of_a"), python_reward("gate")],
        train={"steps": 6},
        checkpoint={"every": 1},
    )
    (mine / "helper.py").touch()
    expected, client, ledger = (
        train(job).checksum,
        Client(),
        RedisLedger(SETTINGS["ROLLQ_REDIS_URL"]),
    )
    gate.touch()
    job_id = client.submit(job)
    shutil.rmtree(mine)

    wait_until(lambda: 2 in ledger.read(job_id).checkpoints)
    holder = next(worker for worker in client.workers() if worker.job == job_id)
    cut_off = next(name for name, process in hosts.items() if process.pid == holder.pid)
    network.connect(cut_off, False)
    gate.unlink()
    assert client.wait(job_id, timeout=120).state == "succeeded"
    assert any(f"{holder.id} stopped answering" in line.text for line in client.logs(job_id))
    job_store = JobStore(Store(SETTINGS["ROLLQ_STORE"]), job_id)
    assert Finished(ledger.read(job_id), job_store).checksum == expected

    # Once it is back it is the only updater, and must not go on from the weights that it had.
    network.connect(cut_off, True)
    hosts["first" if cut_off == "second" else "second"].terminate()
    wait_until(lambda: [w.id for w in client.workers() if "update" in w.stages] == [holder.id])
    client.resume(job_id, steps=7)
    wait_until(lambda: (state := ledger.read(job_id)).has_ended and state.is_at_rest)
    finished = Finished(ledger.read(job_id), job_store)
    assert finished.state.step == 7, finished.state.error
    assert finished.metric("update/first_ratio_gap")[-1] < 1e-4
    points = MlflowClient().get_metric_history(finished.state.tracking.run_id, "update/loss")
    assert sorted(point.step for point in points) == [1, 2, 3, 4, 5, 6, 7]
    # By their files, as SeaweedFS lists an emptied folder for a while.
    s3, weights = (
        s3fs.S3FileSystem(use_listings_cache=False),
        f"rollq/store/jobs/{job_id}/versions/*/*.safetensors",
    )
    wait_until(lambda: len(s3.glob(weights)) == 2, seconds=30)

    client.export(job_id, folder / "out")
    written = [folder / "workers.log", folder / "mlflow.db", *(folder / "out").rglob("*.*")]
    family = [
        child
        for host in hosts.values()
        if host.poll() is None
        for child in [psutil.Process(host.pid), *psutil.Process(host.pid).children()]
    ]
    texts = [file.read_bytes() for file in written] + [str(command_of(p)).encode() for p in family]
    assert not any(secret.encode() in text for secret in (PASSWORD, S3_SECRET) for text in texts)
    client.remove(job_id)
    assert client.jobs() == []
    print("survived")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with Network() as hosts_and_servers:
        main(Path(sys.argv[1]), hosts_and_servers)
