"""Samples with vLLM, in a child process that is started again after any failure."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from rollq.pipeline.engines.interface import Ahead, Request, Response, Sampling
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.child import Child, ChildFailure
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError

Result = TypeVar("Result")

# How long it samples before it looks for more requests again.
TURN_SECONDS = 0.5
START_ADVICE = (
    "If memory is short, change generate.gpu_memory_utilization or set data.max_prompt_tokens. "
    "If it does not know the model, set generate.engine=transformers."
)


class VllmEngine:
    server = "rollq.pipeline.engines.vllm_server"

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.budget = Budget(inputs.job.generate.micro_batch_size)
        self._child: Child | None = None
        self._key: str | None = None
        # The calls that it has started on, oldest first, and how many of them the child has.
        self._queue: list[tuple[str, Sequence[Request], Sampling]] = []
        self._added = 0
        # vLLM may read an adapter again, so the loaded version's folder stays.
        self._folder = contextlib.ExitStack()

    def load(self, version: Version) -> None:
        self._retrying(lambda: self._holding(version), self.budget.size)

    def generate(
        self, version: Version, requests: Sequence[Request], sampling: Sampling, ahead: Ahead = list
    ) -> list[Response]:
        if self._queue and self._queue[0] != (version.key, requests, sampling):
            self._queue.clear()  # Those calls were called off.
            self.close()
        self._queue = self._queue or [(version.key, requests, sampling)]
        responses = self._retrying(lambda: self._finish_first(version, ahead), len(requests))
        del self._queue[0]
        self._added -= 1
        return responses

    def _finish_first(self, version: Version, ahead: Ahead) -> list[Response]:
        child, (key, _, sampling) = self._holding(version), self._queue[0]
        settings = dataclasses.asdict(sampling) | {"eos_ids": sorted(sampling.eos_ids)}
        while True:
            for _, requests, _ in self._queue[self._added :]:
                child.call("add", prompts=[(r.prompt_ids, r.seed) for r in requests], **settings)
                self._added += 1
            if child.call("unfinished") < self.budget.size and (later := ahead()):
                self._queue.append((key, later, sampling))
            elif (responses := child.call("run", seconds=TURN_SECONDS)) is not None:
                return [Response(*response) for response in responses]
            note_progress()

    def _retrying(self, work: Callable[[], Result], sequences: int) -> Result:
        while True:
            try:
                return work()
            except BaseException as error:
                # It may hold half a version, or requests that never finished.
                self.close()
                if not isinstance(error, MemoryError):
                    self._queue.clear()
                    raise
                if self.budget.size == 1:
                    raise RollqError(f"vLLM ran out of memory. {START_ADVICE}") from None
                self.budget.halve(
                    min(self.budget.size, max(2, sequences * (len(self._queue) or 1)))
                )

    def sleep(self) -> None:
        if self._added:
            self.close()
        if self._child:
            try:
                self._child.call("sleep")
            except (ChildFailure, MemoryError):
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child, self._key, self._added = None, None, 0
        self._folder.close()

    def _holding(self, version: Version) -> Child:
        # Version 0's files are not ours, and may not be in a form that can be reloaded.
        back_to_start = version.open is None and self._key != version.key
        is_mid_call = self._added and self._key != version.key
        if self._child and (
            not self._child.is_alive or is_mid_call or (back_to_start and not self._inputs.job.lora)
        ):
            self.close()
        if self._child and self._key == version.key:
            return self._child
        self._folder.close()
        folder = str(self._folder.enter_context(version.open())) if version.open else None
        if self._child:
            self._child.call("load", folder=folder)
        else:
            self._start(folder)
        assert self._child
        self._key = version.key
        return self._child

    def _start(self, folder: str | None) -> None:
        inputs = self._inputs
        environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
        self._child = Child(self.server, inputs.folder, environment)
        try:
            self._child.call(
                "start",
                job=inputs.job.model_dump(),
                inputs_folder=str(inputs.folder),
                folder=folder,
                sequences=self.budget.size,
            )
        except ChildFailure as failure:
            raise RuntimeError(f"vLLM did not start: {failure} {START_ADVICE}") from None
