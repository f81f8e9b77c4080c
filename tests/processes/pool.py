"""A queue of real parts: Redis, worker processes and, if asked for, an MLflow server."""

import contextlib
import tempfile
from pathlib import Path

from mlflow import MlflowClient

from rollq import Client
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import Finished
from tests.processes.forking import forked
from tests.processes.ports import free_port
from tests.processes.services import (
    mlflow_server,
    running_redis,
    wait_until,
    worker,
    worker_arguments,
)

EVERY_STAGE = "generate,reward,logprob,update"
SHORT_LEASE_SECONDS = 3


class Pool(contextlib.ExitStack):
    """A pool as users run one, which is what benchmarks measure."""

    def __init__(self, folder, with_mlflow_server=True, redis_url=None):
        super().__init__()
        self.folder = folder
        self.mlflow_port = free_port()
        # Short, as the path of a socket must be.
        self._redis_folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.redis_server = self.enter_context(contextlib.ExitStack())
        self.mlflow_server = self.enter_context(contextlib.ExitStack())
        self.redis_url = redis_url
        if not redis_url:
            self.start_redis()
        self.environment = {
            "ROLLQ_HOME": str(folder / "home"),
            "ROLLQ_REDIS_URL": self.redis_url,
            "ROLLQ_STORE": str(folder / "store"),
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.mlflow_port}"
            if with_mlflow_server
            else "",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        self.ledger = RedisLedger(self.redis_url, keep_waiting=lambda: True)
        self.client = Client(self.redis_url, str(folder / "store"))
        self.log = self.enter_context((folder / "workers.log").open("a"))
        self.processes = {}

    @property
    def mlflow(self):
        local = f"sqlite:///{self.folder}/home/mlflow/mlflow.db"
        return MlflowClient(self.environment["MLFLOW_TRACKING_URI"] or local)

    def start(self, stages=EVERY_STAGE, *arguments):
        process = self.enter_context(self._worker(stages, arguments))
        self.processes[process.pid] = process
        return process

    def start_redis(self):
        self.redis_url = self.redis_server.enter_context(running_redis(self._redis_folder))

    def start_mlflow(self, wait=True):
        self.mlflow_server.enter_context(mlflow_server(self.folder, self.mlflow_port, wait=wait))

    def wait_for_workers(self):
        """Waits until every worker has advertised itself or exited."""

        def all_are_known():
            advertised = {advert.pid for advert in self.ledger.live_workers()}
            unknown = [process for pid, process in self.processes.items() if pid not in advertised]
            return all(process.poll() is not None for process in unknown)

        wait_until(all_are_known)

    def holder(self, job_id):
        """Returns the process that holds the job's optimiser."""
        adverts = wait_until(
            lambda: [w for w in self.ledger.live_workers() if w.held_job == job_id]
        )
        return self.processes[adverts[0].pid]

    def reach(self, job_id, step):
        def is_there():
            state = self.ledger.read(job_id)
            assert state.is_active or state.step >= step, state.error
            return state.step >= step

        wait_until(is_there)

    def wait_for_reason(self, job_id, reason):
        wait_until(lambda: reason in (self.client.status(job_id).waiting or ""))

    def finish(self, job_id, seconds=120):
        """Waits until the job has ended and MLflow has all of it."""

        def is_finished():
            state = self.ledger.read(job_id)
            return state.has_ended and state.is_at_rest

        wait_until(is_finished, seconds)
        job_store = JobStore(Store(self.environment["ROLLQ_STORE"]), job_id)
        return Finished(self.ledger.read(job_id), job_store)

    def logged_steps(self, finished, metric="update/loss"):
        points = self.mlflow.get_metric_history(finished.state.tracking.run_id, metric)
        return sorted(point.step for point in points)

    def _worker(self, stages, arguments):
        return worker(stages, self.environment, *arguments, stdout=self.log, stderr=self.log)


class QuickPool(Pool):
    """A pool for one test: its workers are forked, and their leases are short."""

    def __init__(self, folder, with_mlflow_server=True, redis_url=None):
        super().__init__(folder, with_mlflow_server, redis_url)
        self.environment["ROLLQ_LEASE_SECONDS"] = str(SHORT_LEASE_SECONDS)

    def _worker(self, stages, arguments):
        return forked(worker_arguments(stages, *arguments), self.log.name, self.environment)
