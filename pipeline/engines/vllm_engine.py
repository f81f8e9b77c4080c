"""Samples with vLLM, in a child process that is started again after any failure."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import Literal, TypeVar

import numpy as np
import torch

from rollq.pipeline.engines.interface import NOT_FINITE, Request, Response, Sampling
from rollq.pipeline.inputs import Inputs, read_model_config
from rollq.pipeline.system.child import Child, ChildFailure
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError

Result = TypeVar("Result")

# The longest that the child samples before it gives the responses that it has.
TURN_SECONDS = 0.1
# vLLM keeps the old experts of these when it reloads weights, so it starts anew on each version.
NOT_RELOADED = ("gpt_oss",)
START_ADVICE = (
    "If memory is short, change generate.gpu_memory_utilization or set data.max_prompt_tokens. "
    "If it does not know the model, set generate.engine=transformers."
)


class VllmEngine:
    """The `Engine` that drives a vLLM server in a child process.

    It keeps each request until its response is here, so that a new child can be given it again.
    """

    # The module that the child runs.
    server = "rollq.pipeline.engines.vllm_server"

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.budget = Budget(inputs.job.generate.micro_batch_size)
        self._child: Child | None = None
        # The version that the child has loaded.
        self._loaded_key: str | None = None
        # The unfinished requests: those that the child has yet to get, and its own by their ids.
        self._unsent: list[Request] = []
        self._sent: dict[str, Request] = {}
        # The most that it has had at once since `start`. A lack of memory halves that.
        self._most_requests = 0
        # Whether the child's prefix cache is from since `start`. An episode's next turn is in it.
        self._is_cache_fresh = False
        self._ids = map(str, itertools.count())
        # Keeps the loaded version's folder open, as vLLM may read an adapter again.
        self._folder_stack = contextlib.ExitStack()

    @property
    def wants_more(self) -> bool:
        return len(self._unsent) + len(self._sent) < self.budget.size

    def start(self, version: Version, sampling: Sampling) -> None:
        if self._sent:
            self.close()
        self._unsent = []
        self._most_requests = 0
        self._is_cache_fresh = False
        self._version = version
        self._sampling = sampling
        self._retrying(lambda: self._child_with(version))

    def add(self, request: Request) -> None:
        self._unsent.append(request)
        self._most_requests = max(self._most_requests, len(self._unsent) + len(self._sent))

    def take(self) -> dict[Request, Response]:
        return self._retrying(self._run_a_turn)

    def sleep(self) -> None:
        if self._sent:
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
        self._is_cache_fresh = False
        self._unsent = [*self._sent.values(), *self._unsent]
        self._sent = {}
        self._folder_stack.close()

    def _run_a_turn(self) -> dict[Request, Response]:
        """Gives the child the requests that it lacks, and lets it sample for a while."""
        child = self._child_with(self._version)
        if self._unsent:
            new = {next(self._ids): request for request in self._unsent}
            self._sent |= new
            self._unsent = []
            requests = [_as_sent(request_id, request) for request_id, request in new.items()]
            sampling = dataclasses.asdict(self._sampling)
            child.call("add", requests=requests, afresh=not self._is_cache_fresh, **sampling)
            self._is_cache_fresh = True
        finished = child.call("run", seconds=TURN_SECONDS)
        note_progress()
        return {self._sent.pop(request_id): _response(*fields) for request_id, *fields in finished}

    def _retrying(self, work: Callable[[], Result]) -> Result:
        """Does the work, again with half as many sequences at once whenever memory runs out."""
        while True:
            try:
                return work()
            except BaseException as error:
                # The child may be left with half a version, or with requests that never finish.
                self.close()
                if isinstance(error, MemoryError) and self.budget.size > 1:
                    sequences = self._most_requests or self.budget.size
                    self.budget.halve(min(self.budget.size, max(2, sequences)))
                    continue
                self._unsent = []
                if isinstance(error, MemoryError):
                    raise RollqError(f"vLLM ran out of memory. {START_ADVICE}") from None
                raise

    def _child_with(self, version: Version) -> Child:
        """Returns a child that has loaded the version, after starting one if need be."""
        # One that has died at its work is kept, so that the next call tells why.
        is_usable = self._child and (self._child.is_alive or self._sent)
        if not (is_usable and self._can_switch_to(version)):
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


def _as_sent(request_id: str, request: Request) -> dict[str, object]:
    """Returns a request in the form that the child takes."""
    return {
        "id": request_id,
        "prompt_ids": request.prompt_ids.tobytes(),
        "seed": request.seed,
        "max_new_tokens": request.max_new_tokens,
        "eos_ids": sorted(request.eos_ids),
        "stop": list(request.stop),
    }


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
