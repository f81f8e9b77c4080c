"""Starts the Compose file's services as plain processes. It needs namespaces of its own."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import httpx
import mlflow
import psutil
import psycopg2
import torch

from rollq import Client
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.deploy.files import PASSWORDS, compose, output
from tests.drivers import Finished, train
from tests.processes.services import rollq, running, tool, wait_until
from tests.tiny import make_model, write_job

NOBODY = 65534


class Services(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._file = folder, compose()
        self.services = self._file["services"]
        (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(self.services)}\n")
        output("mount", "--bind", folder / "hosts", "/etc/hosts")
        output("ip", "link", "set", "lo", "up")

    def start(self, name):
        """With its own command, variables and files. Only its paths move, into a folder."""
        service, root = self.services[name], self._folder / name

        def moved(text):
            return re.sub(r"(?<![\w/.])/(data|etc|tmp)\b", rf"{root}/\1", text)

        for part in ("data", "tmp"):
            (root / part).mkdir(parents=True, exist_ok=True)
        for mounted in service.get("configs", ()):
            config, target = (
                self._file["configs"][mounted["source"]],
                Path(moved(mounted["target"])),
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(moved(config.get("content") or Path(config["file"]).read_text()))
        entrypoint = service["entrypoint"] or ["rollq"] * (service["image"] == "rollq")
        program, *arguments = map(moved, [*entrypoint, *service["command"]])
        environment = service.get("environment", {}) | {"ROLLQ_HOME": str(root / "data")}
        log = self.enter_context((root / "log").open("a"))
        options = {"cwd": root / "data", "stdout": log, "stderr": log}
        return self.enter_context(running([tool(program), *arguments], environment, **options))

    def start_postgres(self):
        """What its image does with these variables."""
        variables = self.services["postgres"]["environment"]
        self.login = {
            "user": variables["POSTGRES_USER"],
            "password": variables["POSTGRES_PASSWORD"],
        }
        root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (root / "password").write_text(self.login["password"])
        shutil.chown(root, NOBODY)
        # It refuses to run as root, and may lie in a folder that only root can enter.
        as_nobody = ["setpriv", f"--reuid={NOBODY}", "--inh-caps=+dac_read_search"]
        as_nobody += ["--ambient-caps=+dac_read_search", "--pdeathsig=KILL"]
        # initdb looks for its programs with access(2), which otherwise ignores capabilities.
        as_nobody += ["--securebits=+no_setuid_fixup"]
        options = ["--auth=scram-sha-256", "--pwfile=password", f"--username={self.login['user']}"]
        output(*as_nobody, tool("initdb"), "data", *options, cwd=root)
        create = f"CREATE DATABASE {self.login['user']}"
        output(
            *as_nobody,
            tool("postgres"),
            "--single",
            "-D",
            "data",
            "postgres",
            cwd=root,
            input=create,
        )
        self.enter_context(
            running([*as_nobody, tool("postgres"), "-D", "data", "-k", root], cwd=root)
        )
        wait_until(lambda: subprocess.run([tool("pg_isready"), "-qh", "postgres"]).returncode == 0)


def main(folder, pool):
    pool.start_postgres()
    for name in ("redis", "s3", "mlflow"):
        pool.start(name)
    wait_until(lambda: pool.start("bucket").wait() == 0)
    for name in ("generate", "reward", "logprob", "update"):
        pool.start(name)
    os.environ.update(pool.services["client"]["environment"], ROLLQ_HOME=str(folder / "client"))
    job = write_job(folder / "job", make_model(folder / "model"), mlflow={"register_as": "tiny"})
    overrides = ["model.dtype=bfloat16", "train.learning_rate=1e-4", "train.steps=4"]
    client = Client()
    job_id = client.submit(job, overrides)
    assert client.wait(job_id, timeout=300).state == "succeeded"
    job_store = JobStore(Store(os.environ["ROLLQ_STORE"]), job_id)
    wait_until(lambda: (state := job_store.read_state()).has_ended and state.is_logged, 300)
    finished = Finished(job_store.read_state(), job_store)
    assert finished.checksum == train(job, *overrides).checksum
    assert [bool(record.delta) for record in finished.records] == [False, True, True, False]

    with psycopg2.connect(host="postgres", **pool.login) as database, database.cursor() as rows:
        rows.execute("SELECT step FROM metrics WHERE key = 'update/loss' ORDER BY step")
        assert rows.fetchall() == [(1,), (2,), (3,), (4,)]
    # As a user's own MLflow has it. The server may close an idle connection just as it is used.
    with mock.patch.dict(os.environ, MLFLOW_HTTP_REQUEST_MAX_RETRIES="3"):
        weights = mlflow.transformers.load_model("models:/tiny/1").model.state_dict()
    assert all(torch.equal(weights[name].to(w.dtype), w) for name, w in finished.weights().items())
    doctor = rollq(*pool.services["client"]["command"])
    assert doctor.returncode == 0, doctor.stdout
    assert httpx.get("http://mlflow:5000/api/2.0/mlflow/experiments/get").status_code == 401
    assert httpx.get("http://s3:8333/rollq/").status_code == 403
    listening = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
    # MLflow, Redis, and S3 with its gRPC side.
    assert {a.port for a in listening if a.ip not in ("127.0.0.1", "::1")} == {
        5000,
        6379,
        8333,
        18333,
    }
    logs = "".join(log.read_text() for log in folder.glob("*/log"))
    assert not [name for name, password in PASSWORDS.items() if password in logs]
    print("finished")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with Services(Path(sys.argv[1])) as services:
        main(Path(sys.argv[1]), services)
