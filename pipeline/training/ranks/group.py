"""Supervises the ranks of one job. After any failure all are stopped, and start afresh."""

import json
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch.distributed import TCPStore

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.training.ranks.launch import LocalRanks, record_failure
from rollq.pipeline.training.ranks.nodes import (
    CURRENT_GROUP,
    ERROR,
    HEARTBEAT,
    IDLE_SECONDS,
    Assignment,
    Nodes,
)
from rollq.pipeline.training.trainer import NodeAway, StartOver
from rollq.pipeline.versions import Save
from rollq.schemas.errors import RollqError
from rollq.schemas.report import Report
from rollq.schemas.rollouts import from_ipc, to_ipc

POLL_SECONDS = 0.01
SILENT_NODE_SECONDS = 10.0


class RankGroup:
    def __init__(self, rendezvous: TCPStore, nodes: Nodes, job_id: str, inputs: Inputs) -> None:
        self._rendezvous, self._nodes = rendezvous, nodes
        self._job_id, self._inputs = job_id, inputs
        self._budget = Budget(inputs.job.train.micro_batch_tokens)
        self._ranks: LocalRanks | None = None
        self._is_lost, self._calls = False, 0
        # For each other node, its latest heartbeat and when that was first seen.
        self._heard: dict[int, tuple[int, float]] = {}

    @property
    def is_alive(self) -> bool:
        return not self._is_lost and not (self._ranks and self._failure(self._ranks))

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table:
        with tempfile.TemporaryDirectory(prefix="rollq-") as scratch:
            (file := Path(scratch, "rollouts.arrow")).write_bytes(to_ipc(rollouts))
            theirs = Report(**self._call("update", file=str(file), steps=steps))
            rollouts = from_ipc(file.read_bytes())
        report.metrics, report.peak_memory_mb = theirs.metrics, theirs.peak_memory_mb
        report.warnings |= theirs.warnings
        report.oom_splits = self._budget.splits
        return rollouts

    def mark_trained(self, key: str) -> None:
        """No other stage shares the ranks' weights."""

    def copy_weights(self) -> Save:
        # Only now, so that a step still counts a halving after the replay that it caused.
        self._budget.take_splits()
        return lambda folder: self._call("save_version", folder=str(folder))

    def save_checkpoint(self, folder: Path) -> None:
        self._call("save_checkpoint", folder=str(folder))

    def load_checkpoint(self, folder: Path) -> None:
        self._call("load_checkpoint", folder=str(folder))

    def stop(self) -> None:
        if self._ranks:
            self._ranks.close()
            self._rendezvous.set(CURRENT_GROUP, "")
        self._ranks, self._is_lost = None, False

    def _start(self) -> LocalRanks:
        nodes, job = self._nodes, self._inputs.job
        self._heard = {}
        group = Assignment(
            id=secrets.token_hex(8),
            job_id=self._job_id,
            job=job.replace(train={"micro_batch_tokens": self._budget.size}),
            ranks=nodes.ranks,
            nodes=nodes.count,
        )
        self._rendezvous.set(CURRENT_GROUP, group.model_dump_json())
        return LocalRanks(self._rendezvous, group, 0, self._inputs.folder)

    def _call(self, method: str, **arguments: Any) -> Any:
        """Every rank runs the method, and the first one answers."""
        if self._ranks is None:
            self._ranks, self._calls = self._start(), 0
        ranks, store = self._ranks, self._ranks.store
        self._calls += 1
        command, result = f"command/{self._calls}", f"result/{self._calls}"
        try:
            store.set(command, json.dumps([method, arguments]))
            while not store.check([result]):
                if failure := self._failure(ranks):
                    raise self._as_error(**failure)
                if store.check([IDLE_SECONDS]) and float(store.get(IDLE_SECONDS)) < 2:
                    store.delete_key(IDLE_SECONDS)
                    note_progress()
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.stop()
            self._is_lost = True
            raise
        answer = json.loads(store.get(result))
        for key in (command, result):
            store.delete_key(key)
        return answer

    def _failure(self, ranks: LocalRanks) -> dict[str, Any] | None:
        ranks.record_deaths()
        for node in range(1, self._nodes.count):
            beats, now = self._rendezvous.add(HEARTBEAT.format(node=node), 0), time.monotonic()
            if node not in self._heard or self._heard[node][0] != beats:
                self._heard[node] = beats, now
            elif now - self._heard[node][1] > SILENT_NODE_SECONDS:
                fix = f"Start it with `rollq worker start --node {node}` and this worker's options."
                record_failure(ranks.store, "away", f"node {node} does not answer. {fix}")
        return json.loads(ranks.store.get(ERROR)) if ranks.store.check([ERROR]) else None

    def _as_error(self, kind: str, message: str, tokens: int) -> Exception:
        if kind == "memory" and tokens:
            self._budget.halve(tokens)
            return StartOver()
        kinds = {"memory": MemoryError, "misuse": RollqError, "away": NodeAway}
        return kinds.get(kind, RuntimeError)(message)
