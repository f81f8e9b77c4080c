"""Samples with vLLM, in a child process that is started again after any failure."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

import torch

from rollq.pipeline.child import Child, ChildFailure
from rollq.pipeline.engines.interface import Request, Response, Sampling
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.memory import Budget
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError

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
        self._checksum: str | None = None
        # vLLM may read an adapter again, so the loaded version's folder stays.
        self._folder = contextlib.ExitStack()

    def generate(
        self, version: Version, requests: Sequence[Request], sampling: Sampling
    ) -> list[Response]:
        settings = dataclasses.asdict(sampling) | {"eos_ids": sorted(sampling.eos_ids)}
        prompts = [(request.prompt_ids, request.seed) for request in requests]
        while True:
            try:
                responses = self._holding(version).call("generate", prompts=prompts, **settings)
                return [Response(*response) for response in responses]
            except BaseException as error:
                # It may hold half a version, or requests that never finished.
                self.close()
                if not isinstance(error, MemoryError):
                    raise
                if self.budget.size == 1:
                    raise RollqError(f"vLLM ran out of memory. {START_ADVICE}") from None
                self.budget.halve(min(self.budget.size, max(2, len(requests))))

    def sleep(self) -> None:
        if self._child:
            try:
                self._child.call("sleep")
            except (ChildFailure, MemoryError):
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = self._checksum = None
        self._folder.close()

    def _holding(self, version: Version) -> Child:
        # Version 0's files are not ours, and may not be in a form that can be reloaded.
        back_to_start = version.open is None and self._checksum != version.checksum
        if self._child and (
            not self._child.is_alive or (back_to_start and not self._inputs.job.lora)
        ):
            self.close()
        if self._child and self._checksum == version.checksum:
            return self._child
        self._folder.close()
        folder = str(self._folder.enter_context(version.open())) if version.open else None
        if self._child:
            self._child.call("load", folder=folder)
        else:
            self._start(folder)
        assert self._child
        self._checksum = version.checksum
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
