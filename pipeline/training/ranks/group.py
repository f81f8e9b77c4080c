"""Supervises the ranks of one job. After any failure all are stopped, and start afresh."""

import json
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
from torch.distributed import TCPStore

from rollq.pipeline.algorithms.samples import in_order
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import resolve_micro_batch_tokens
from rollq.pipeline.system.memory import CHECKPOINTING_AFTER_FAILURE, Budget
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.training.ranks.launch import LocalRanks, record_failure
from rollq.pipeline.training.ranks.nodes import (
    COMMAND,
    CURRENT_GROUP,
    ERROR,
    HEARTBEAT,
    IDLE_SECONDS,
    RESULT,
    Assignment,
    Nodes,
)
from rollq.pipeline.training.ranks.step_files import with_outcome, write_step
from rollq.pipeline.training.trainer import NodeAway, StartOver
from rollq.pipeline.versions import Save
from rollq.schemas.errors import RollqError, ServiceAway
from rollq.schemas.job import Stage
from rollq.schemas.report import Report

POLL_SECONDS = 0.01
SILENT_NODE_SECONDS = 10.0
# The ranks count as making progress while the first has been idle for less than this.
BUSY_WITHIN_SECONDS = 2


class RankGroup:
    """The `Trainer` on several ranks, which sends them commands through the rendezvous."""

    def __init__(
        self,
        rendezvous: TCPStore,
        nodes: Nodes,
        job_id: str,
        inputs: Inputs,
        scratch_folder: Callable[[], AbstractContextManager[str | Path]] = TemporaryDirectory,
    ) -> None:
        self._rendezvous = rendezvous
        self._nodes = nodes
        self._job_id = job_id
        self._inputs = inputs
        # Makes the folder through which a step's rollouts reach the ranks.
        self._scratch_folder = scratch_folder
        self._budget = Budget(resolve_micro_batch_tokens(inputs.job.train.micro_batch_tokens))
        # Whether a lack of memory has turned activation checkpointing on.
        self._must_checkpoint_activations = False
        self._ranks: LocalRanks | None = None
        # Whether a failure has stopped the ranks, and their state is gone.
        self._is_lost = False
        self._calls = 0
        # For each other node, its latest heartbeat and when that was first seen.
        self._heard: dict[int, tuple[int, float]] = {}

    @property
    def is_alive(self) -> bool:
        if self._is_lost:
            return False
        return self._ranks is None or not self._failure(self._ranks)

    def add_batch(self, batch: pa.Table, report: Report) -> pa.Table:
        batch = self._run_stage("logprob", batch, report)
        report.oom_splits = self._budget.take_splits()
        return batch

    def update(self, rollouts: pa.Table, report: Report, steps: int) -> pa.Table:
        # In the order in which the update returns them.
        rollouts = self._run_stage("update", in_order(rollouts), report, steps=steps)
        report.oom_splits = self._budget.splits
        return rollouts

    def mark_trained(self, key: str) -> None:
        """Does nothing, as no other stage shares the ranks' weights."""

    def copy_weights(self) -> Save:
        # The count is only reset here, so that a step counts a halving after the replay it caused.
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
        self._ranks = None
        self._is_lost = False

    def _run_stage(
        self, stage: Stage, rollouts: pa.Table, report: Report, **arguments: Any
    ) -> pa.Table:
        """Has the ranks run a stage, and returns the rollouts as they leave it."""
        with self._scratch_folder() as scratch:
            write_step(rollouts, Path(scratch))
            ranks_report = Report(**self._call(stage, folder=str(scratch), **arguments))
            rollouts = with_outcome(rollouts, stage, self._inputs.job, Path(scratch))
        report.metrics = ranks_report.metrics
        report.peak_memory_mb = ranks_report.peak_memory_mb
        report.load_seconds += ranks_report.load_seconds
        report.warnings |= ranks_report.warnings
        if self._must_checkpoint_activations:
            report.warnings["activation_checkpointing"] = CHECKPOINTING_AFTER_FAILURE
        return rollouts

    def _start(self) -> LocalRanks:
        """Announces a new group to the other nodes, and starts this node's ranks of it."""
        self._heard = {}
        train: dict[str, object] = {"micro_batch_tokens": self._budget.size}
        if self._must_checkpoint_activations:
            train["activation_checkpointing"] = True
        group = Assignment(
            id=secrets.token_hex(8),
            job_id=self._job_id,
            job=self._inputs.job.replace(train=train),
            ranks=self._nodes.ranks,
            nodes=self._nodes.count,
        )
        self._rendezvous.set(CURRENT_GROUP, group.model_dump_json())
        return LocalRanks(self._rendezvous, group, 0, self._inputs.folder)

    def _call(self, method: str, **arguments: Any) -> Any:
        """Has every rank run a method of `Rank`, and returns the first one's result."""
        if self._ranks is None:
            self._ranks = self._start()
            self._calls = 0
        ranks = self._ranks
        self._calls += 1
        command_key = COMMAND.format(call=self._calls)
        result_key = RESULT.format(call=self._calls)
        try:
            ranks.store.set(command_key, json.dumps([method, arguments]))
            self._wait_for(result_key, ranks)
        except BaseException:
            self.stop()
            self._is_lost = True
            raise
        result = json.loads(ranks.store.get(result_key))
        for key in (command_key, result_key):
            ranks.store.delete_key(key)
        return result

    def _wait_for(self, key: str, ranks: LocalRanks) -> None:
        """Waits until the ranks set a key, passing their progress on. Raises if one fails."""
        store = ranks.store
        while not store.check([key]):
            failure = self._failure(ranks)
            if failure:
                raise self._as_error(**failure)
            if store.check([IDLE_SECONDS]) and float(store.get(IDLE_SECONDS)) < BUSY_WITHIN_SECONDS:
                store.delete_key(IDLE_SECONDS)
                note_progress()
            time.sleep(POLL_SECONDS)

    def _failure(self, ranks: LocalRanks) -> dict[str, Any] | None:
        """Looks for dead ranks and silent nodes, and returns the group's first failure, if any."""
        ranks.record_deaths()
        for node in range(1, self._nodes.count):
            if self._seconds_silent(node) > SILENT_NODE_SECONDS:
                fix = f"Start it with `rollq worker start --node {node}` and this worker's options."
                record_failure(ranks.store, "away", f"node {node} does not answer. {fix}")
        return json.loads(ranks.store.get(ERROR)) if ranks.store.check([ERROR]) else None

    def _seconds_silent(self, node: int) -> float:
        """Reads a node's heartbeat, and returns for how long it has been seen unchanged."""
        # Adding 0 reads a counter, without waiting for it to exist.
        beats = self._rendezvous.add(HEARTBEAT.format(node=node), 0)
        now = time.monotonic()
        known_beats, since = self._heard.get(node, (None, now))
        if beats != known_beats:
            self._heard[node] = (beats, now)
            return 0.0
        return now - since

    def _as_error(self, kind: str, message: str, tokens: int) -> Exception:
        """Turns a recorded failure into an error, and saves memory for the next start if it can."""
        if kind == "activations":
            self._must_checkpoint_activations = True
            return StartOver()
        if kind == "memory" and tokens:
            self._budget.halve(tokens)
            return StartOver()
        kinds = {
            "memory": MemoryError,
            "misuse": RollqError,
            "away": NodeAway,
            "service": ServiceAway,
        }
        return kinds.get(kind, RuntimeError)(message)
