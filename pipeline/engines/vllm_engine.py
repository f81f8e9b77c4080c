"""Samples with vLLM, in a child process that is started again after any failure."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch

from rollq.pipeline.engines.interface import NOT_FINITE, Ahead, Request, Response, Sampling
from rollq.pipeline.inputs import Inputs, read_model_config
from rollq.pipeline.system.child import Child, ChildFailure
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError

Result = TypeVar("Result")

# How long the child samples before the engine looks for more requests again.
TURN_SECONDS = 0.5
# vLLM keeps the old experts of these when it reloads weights, so it starts anew on each version.
NOT_RELOADED = ("gpt_oss",)
START_ADVICE = (
    "If memory is short, change generate.gpu_memory_utilization or set data.max_prompt_tokens. "
    "If it does not know the model, set generate.engine=transformers."
)


class _Call(NamedTuple):
    """The arguments of one call of `generate`."""

    version_key: str
    requests: Sequence[Request]
    sampling: Sampling


class VllmEngine:
    """The `Engine` that drives a vLLM server in a child process.

    While the child has room, it is also given the requests of the calls that will come next.
    """

    # The module that the child runs.
    server = "rollq.pipeline.engines.vllm_server"

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.budget = Budget(inputs.job.generate.micro_batch_size)
        self._child: Child | None = None
        # The version that the child has loaded.
        self._loaded_key: str | None = None
        # The calls that have been started on, oldest first, and how many of them the child has.
        self._calls: list[_Call] = []
        self._calls_sent = 0
        # Keeps the loaded version's folder open, as vLLM may read an adapter again.
        self._folder_stack = contextlib.ExitStack()

    def load(self, version: Version) -> None:
        self._retrying(lambda: self._child_with(version), self.budget.size)

    def generate(
        self, version: Version, requests: Sequence[Request], sampling: Sampling, ahead: Ahead = list
    ) -> list[Response]:
        call = _Call(version.key, requests, sampling)
        if self._calls and self._calls[0] != call:
            # The calls that were started on ahead have been called off.
            self._calls.clear()
            self.close()
        if not self._calls:
            self._calls.append(call)
        responses = self._retrying(lambda: self._finish_oldest_call(version, ahead), len(requests))
        del self._calls[0]
        self._calls_sent -= 1
        return responses

    def sleep(self) -> None:
        if self._calls_sent:
            self.close()
        if self._child:
            try:
                self._child.call("sleep")
            except (ChildFailure, MemoryError):
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None
        self._loaded_key = None
        self._calls_sent = 0
        self._folder_stack.close()

    def _finish_oldest_call(self, version: Version, ahead: Ahead) -> list[Response]:
        """Runs the child until the oldest call has its responses, adding later calls that fit."""
        child = self._child_with(version)
        oldest = self._calls[0]
        sampling = oldest.sampling
        settings = dataclasses.asdict(sampling) | {"eos_ids": sorted(sampling.eos_ids)}
        while True:
            for call in self._calls[self._calls_sent :]:
                prompts = [
                    (request.prompt_ids.tobytes(), request.seed) for request in call.requests
                ]
                child.call("add", prompts=prompts, **settings)
                self._calls_sent += 1
            has_room = child.call("unfinished") < self.budget.size
            later_requests = ahead() if has_room else []
            if later_requests:
                self._calls.append(_Call(oldest.version_key, later_requests, sampling))
            else:
                responses = child.call("run", seconds=TURN_SECONDS)
                if responses is not None:
                    return [_response(*fields) for fields in responses]
            note_progress()

    def _retrying(self, work: Callable[[], Result], sequences_per_call: int) -> Result:
        """Does the work, again with half as many sequences at once whenever memory runs out."""
        while True:
            try:
                return work()
            except BaseException as error:
                # The child may be left with half a version, or with requests that never finished.
                self.close()
                if not isinstance(error, MemoryError):
                    self._calls.clear()
                    raise
                if self.budget.size == 1:
                    raise RollqError(f"vLLM ran out of memory. {START_ADVICE}") from None
                sequences = sequences_per_call * max(1, len(self._calls))
                failed_size = min(self.budget.size, max(2, sequences))
                self.budget.halve(failed_size)

    def _child_with(self, version: Version) -> Child:
        """Returns a child that has loaded the version, after starting one if need be."""
        if self._child and not (self._child.is_alive and self._can_switch_to(version)):
            self.close()
        if self._child and self._loaded_key == version.key:
            return self._child
        self._folder_stack.close()
        folder = str(self._folder_stack.enter_context(version.open())) if version.open else None
        if self._child:
            self._child.call("load", folder=folder)
        else:
            self._start(folder)
        assert self._child
        self._loaded_key = version.key
        return self._child

    def _can_switch_to(self, version: Version) -> bool:
        """Whether the running child has the version, or can load it without a restart."""
        if self._loaded_key == version.key:
            return True
        if self._calls_sent:
            return False
        if self._inputs.job.lora is not None:
            return True
        # Version 0's files are not ours, and may not be in a form that can be reloaded.
        is_start = version.open is None
        model_type = read_model_config(self._inputs.model_folder).get("model_type")
        return not is_start and model_type not in NOT_RELOADED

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


def _response(ids: bytes, logprobs: bytes, finish_reason: Literal["stop", "length"]) -> Response:
    """Makes a response of what the child sent for one request, and raises if it is unsound."""
    if finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a response with the reason '{finish_reason}'")
    response = Response(
        np.frombuffer(ids, np.int32), np.frombuffer(logprobs, np.float32), finish_reason
    )
    if not np.isfinite(response.logprobs).all():
        raise RollqError(NOT_FINITE)
    return response
