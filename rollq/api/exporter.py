"""Describes a pool in Prometheus's metrics."""

import contextlib
import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rollq.api.census import Census
from rollq.api.lookup import Lookup
from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError, RollqError, describe
from rollq.schemas.job import STAGES
from rollq.workers.background import Repeating
from rollq.workers.plan.state import State
from rollq.workers.store import shared_inputs
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

logger = logging.getLogger(__name__)

# The meaning of each metric, by its name after `rollq_`. All are gauges.
METRICS = {
    "redis_up": "1 if Redis answered this scrape. With 0, the metrics from Redis are absent.",
    "jobs": "The jobs of the queue that are in each state.",
    "ready_units": "The units of each stage that are ready, and that no worker has claimed.",
    "oldest_ready_unit_seconds": "How long the oldest ready unit of each stage has waited.",
    "workers": "The live workers that serve each stage, the sick ones included.",
    "busy_workers": "The workers that serve each stage, and are running a unit of any stage.",
    "sick_workers": "The workers that stand aside from each stage, as they fail at it.",
    "unlogged_steps": "The finished steps of all jobs that MLflow does not have yet.",
    "jobs_failing_to_log": "The jobs whose latest attempt to log to MLflow failed.",
    "store_up": "1 if the latest walk of the store succeeded.",
    "store_bytes": "The size of all jobs in the store, at the last walk that succeeded.",
    "store_walked_timestamp_seconds": "When the last walk of the store that succeeded ended.",
    "store_free_bytes": "The free room at that walk, on the disk of a store that is a folder.",
}


class StoreReading(NamedTuple):
    """What a walk of the store found."""

    used_bytes: int
    # None unless the store is a folder.
    free_bytes: int | None
    # Seconds since 1970.
    time: float


class StoreCollector(Collector):
    """Gives a scrape the latest walk of the store, so that none has to wait for one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: StoreReading | None = None
        # None until the first walk has ended.
        self._is_up: bool | None = None

    def walk(self) -> None:
        """Measures the store, job by job."""
        store = self._store
        try:
            job_stores = [JobStore(store, job_id) for job_id in store.names_in("jobs")]
            used = sum(in_parallel(JobStore.own_size, job_stores)) + store.size(
                shared_inputs.FOLDER
            )
            folder = store.local_folder
            free = shutil.disk_usage(folder).free if folder and folder.exists() else None
        except (RollqError, OSError) as error:
            self._is_up = False
            logger.warning("The store cannot be measured: %s", describe(error))
            return
        self._latest = StoreReading(used, free, time.time())
        self._is_up = True

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if self._is_up is not None:
            yield _gauge("store_up", self._is_up)
        reading = self._latest
        if reading:
            yield _gauge("store_bytes", reading.used_bytes)
            yield _gauge("store_walked_timestamp_seconds", reading.time)
            if reading.free_bytes is not None:
                yield _gauge("store_free_bytes", reading.free_bytes)


class QueueCollector(Collector):
    """Reads the jobs, units and workers from Redis at each scrape."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._census: Census | None = None
        self._one_scrape = threading.Lock()
        self._is_up = True

    def collect(self) -> list[GaugeMetricFamily]:
        with self._one_scrape:
            try:
                gauges = [*self._jobs(), *self._units(), *self._workers()]
                self._is_up = True
            except RollqError as error:
                if self._is_up:
                    logger.warning("%s", describe(error))
                # Not zeros, on which an autoscaler would stop every worker.
                gauges = []
                self._is_up = False
            return [_gauge("redis_up", self._is_up), *gauges]

    def _jobs(self) -> Iterator[GaugeMetricFamily]:
        if self._census is None:
            self._census = Census(self._lookup.ledger)
        counts = Counter(job.state for job in self._census.read().values())
        yield _gauges("jobs", "state", {state: counts[state] for state in get_args(State)})
        behind = [job for job in self._census.open_jobs if not job.is_logged]
        steps = sum(max(0, job.published_step - job.tracking.step) for job in behind)
        yield _gauge("unlogged_steps", steps)
        yield _gauge("jobs_failing_to_log", sum(bool(job.tracking.error) for job in behind))

    def _units(self) -> Iterator[GaugeMetricFamily]:
        backlog = self._lookup.ledger.backlog()
        yield _gauges("ready_units", "stage", {stage: backlog[stage].units for stage in STAGES})
        ages: dict[str, float] = {stage: backlog[stage].oldest_seconds for stage in STAGES}
        yield _gauges("oldest_ready_unit_seconds", "stage", ages)

    def _workers(self) -> Iterator[GaugeMetricFamily]:
        adverts = self._lookup.ledger.live_workers()
        counts = {
            "workers": Counter(stage for each in adverts for stage in each.stages),
            "busy_workers": Counter(
                stage for each in adverts if each.unit for stage in each.stages
            ),
            "sick_workers": Counter(stage for each in adverts for stage in each.sick),
        }
        for name, by_stage in counts.items():
            yield _gauges(name, "stage", {stage: by_stage[stage] for stage in STAGES})


@contextlib.contextmanager
def serving(lookup: Lookup, host: str, port: int, walk_seconds: float) -> Iterator[int]:
    """Serves the pool's metrics over HTTP during the block, and yields the port."""
    lookup.settings.require_redis_url()
    store_collector = StoreCollector(lookup.store)
    registry = CollectorRegistry()
    registry.register(QueueCollector(lookup))
    registry.register(store_collector)
    try:
        server, _thread = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    walking = Repeating(store_collector.walk, walk_seconds)
    try:
        yield server.server_port
    finally:
        walking.stop(wait_seconds=0)
        server.shutdown()
        server.server_close()


def _gauge(name: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"rollq_{name}", METRICS[name], value)


def _gauges(name: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    """Makes a gauge with a series for each value of a label."""
    family = GaugeMetricFamily(f"rollq_{name}", METRICS[name], labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
