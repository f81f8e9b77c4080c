"""A further node of a worker's ranks. It runs what node 0 assigns, and never talks to Redis."""

import contextlib
import logging
import signal
import time
from pathlib import Path

from torch.distributed import DistError, PrefixStore, TCPStore

from rollq.pipeline.models.devices import use_threads
from rollq.pipeline.preflight.gpu_findings import refuse_unusable_gpus
from rollq.pipeline.training.ranks.launch import LocalRanks, check_devices, connect, record_failure
from rollq.pipeline.training.ranks.nodes import CURRENT_GROUP, HEARTBEAT, Assignment, Nodes
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.background import Repeating
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
HEARTBEAT_SECONDS = 1.0


class Follower:
    """The daemon on each node of a worker but node 0, which starts and stops the ranks there."""

    def __init__(self, settings: Settings, nodes: Nodes, threads: int | None) -> None:
        refuse_unusable_gpus()
        check_devices(nodes)
        use_threads(threads)
        self._store = Store(settings.store_url)
        self._nodes = nodes
        self._is_leaving = False

    def serve(self, idle_seconds: float | None = None, health_file: Path | None = None) -> int:
        """Follows node 0 until a signal, or until it is away for `idle_seconds`, and returns 0.

        After a signal it stays for as long as its ranks run: they may be checkpointing.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        if health_file:
            Repeating(health_file.touch, HEARTBEAT_SECONDS)
        logger.info("Node %d serves ranks for %s.", self._nodes.index, self._nodes.leader)
        seen_at = time.monotonic()
        while not self._is_leaving:
            with contextlib.suppress(DistError):
                rendezvous = connect(*self._nodes.address)
                try:
                    self._follow(rendezvous)
                finally:
                    seen_at = time.monotonic()
            if idle_seconds is not None and time.monotonic() - seen_at > idle_seconds:
                break
        return 0

    def _on_signal(self, number: int, frame: object) -> None:
        if self._is_leaving and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._is_leaving = True

    def _follow(self, rendezvous: TCPStore) -> None:
        """Runs each group of ranks that node 0 assigns, and shows it that this node lives."""

        def beat() -> None:
            with contextlib.suppress(DistError):
                rendezvous.add(HEARTBEAT.format(node=self._nodes.index), 1)

        heart = Repeating(beat, HEARTBEAT_SECONDS)
        try:
            while not self._is_leaving:
                assigned = _current_group(rendezvous)
                if assigned:
                    self._run(rendezvous, assigned)
                time.sleep(POLL_SECONDS)
        finally:
            heart.stop()

    def _run(self, rendezvous: TCPStore, assigned: bytes) -> None:
        """Runs this node's ranks of a group, for as long as that group is the current one."""
        group = Assignment.model_validate_json(assigned)
        nodes = self._nodes
        if (group.ranks, group.nodes) != (nodes.ranks, nodes.count):
            raise InputError(f"node 0 has --ranks {group.ranks} --nodes {group.nodes}. Use those.")
        group_store = PrefixStore(group.id, rendezvous)
        job_store = JobStore(self._store, group.job_id)
        with contextlib.ExitStack() as stack:
            ranks = None
            try:
                if group_store.add(f"joined/{nodes.index}", 1) > 1:
                    raise RollqError("it was started again, or another has the same --node.")
                inputs = stack.enter_context(job_store.inputs(job_store.read_state()))
                ranks = LocalRanks(rendezvous, group, nodes.index, inputs.folder)
                stack.callback(ranks.close)
            except (RollqError, OSError) as error:
                record_failure(group_store, "away", f"node {nodes.index}: {error}")
            while _current_group(rendezvous) == assigned:
                if ranks:
                    ranks.record_deaths()
                time.sleep(POLL_SECONDS)


def _current_group(rendezvous: TCPStore) -> bytes:
    """Returns the assignment that node 0 has posted, as JSON, or nothing if there is none."""
    return rendezvous.get(CURRENT_GROUP) if rendezvous.check([CURRENT_GROUP]) else b""
