"""The main program of vLLM's process."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollq.pipeline.engines.vllm_model import load_weights, start_policy
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.weights.loading import empty_model
from rollq.pipeline.system.child import serve
from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job

# A request's id, its response's ids as int32, their log-probs as float32, and why it ended.
Finished = tuple[str, bytes, bytes, str]
# On a GPU, vLLM refuses a hybrid model unless its cache has a state for every sequence. That is a
# lack of memory, which fewer sequences cure.
TOO_FEW_RECURRENT_STATES = "exceeds available Mamba cache blocks"


class Server:
    """One vLLM instance, whose public methods `VllmEngine` calls by name.

    A `folder` is that of a version, and None stands for version 0.
    """

    def start(
        self, job: dict[str, Any], inputs_folder: str, folder: str | None, sequences: int
    ) -> None:
        """Starts vLLM on a version, with room for so many sequences at once."""
        self._inputs = inputs = Inputs(Job.model_validate(job), Path(inputs_folder))
        # Made first. vLLM runs some models through transformers, and changes their classes so that
        # only it can make one.
        self._empty_model = empty_model(inputs.model_folder)
        try:
            self._llm = start_policy(inputs, self._empty_model, folder, sequences)
        except Exception as error:
            if TOO_FEW_RECURRENT_STATES in str(error):
                raise MemoryError(str(error)) from error
            raise
        self._asleep = False
        self._adapters_loaded = 0
        self._adapter: Any = None
        self._unfinished = 0
        if inputs.job.lora:
            self.load(folder)

    def load(self, folder: str | None) -> None:
        """Replaces the weights, or the adapter, with those of another version."""
        self._wake()
        if self._inputs.job.lora:
            start = str(self._inputs.adapter_folder) if self._inputs.has_adapter else None
            self._load_adapter(folder or start)
        else:
            load_weights(self._llm, self._empty_model, str(folder))

    def add(
        self,
        requests: list[dict[str, Any]],
        afresh: bool,
        temperature: float,
        top_k: int,
        top_p: float,
    ) -> None:
        """Queues requests. A new version or temperature must come with `afresh`."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._wake()
        # vLLM takes lists. The rollouts of a group share one.
        distinct = {request["prompt_ids"] for request in requests}
        as_lists = {ids: np.frombuffer(ids, np.int32).tolist() for ids in distinct}
        longest = max(len(as_lists[r["prompt_ids"]]) + r["max_new_tokens"] for r in requests)
        room = self._llm.model_config.max_model_len
        if longest > room:
            raise RollqError(
                f"a rollout may reach {longest} tokens, but vLLM has memory for {room}. Raise "
                "generate.gpu_memory_utilization, or lower data.max_prompt_tokens."
            )
        if afresh:
            # The cache may be an older version's, and would make rounding depend on earlier units.
            if not self._llm.reset_prefix_cache():
                raise RuntimeError("vLLM could not clear its prefix cache")
            self._llm.collective_rpc("set_temperature", args=(temperature,))
            self._is_tempering_unchecked = temperature != 1
        for request in requests:
            settings = SamplingParams(
                seed=request["seed"],
                max_tokens=request["max_new_tokens"],
                # `set_temperature` has the logits tempered before vLLM samples from them.
                temperature=1.0,
                top_k=top_k,
                top_p=top_p,
                # The request's own, and none that vLLM finds in the model's files.
                ignore_eos=True,
                stop_token_ids=request["eos_ids"],
                stop=request["stop"],
                detokenize=bool(request["stop"]),
                skip_special_tokens=False,
                spaces_between_special_tokens=False,
                # The sampled token's alone, in one list and not in a dictionary for each token.
                logprobs=0,
                flat_logprobs=True,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": as_lists[request["prompt_ids"]]}
            self._llm.llm_engine.add_request(
                request["id"], prompt, settings, lora_request=self._adapter
            )
            self._unfinished += 1

    def run(self, seconds: float) -> list[Finished]:
        """Samples for up to so many seconds, and returns the requests that have finished."""
        deadline = time.monotonic() + seconds
        finished: list[Finished] = []
        while len(finished) < self._unfinished and time.monotonic() < deadline:
            outputs = self._llm.llm_engine.step()
            finished += [_as_finished(output) for output in outputs if output.finished]
        self._unfinished -= len(finished)
        if finished and self._is_tempering_unchecked:
            if not any(self._llm.collective_rpc("has_tempered")):
                raise RollqError(
                    "the temperature cannot be applied to this model on vLLM. Set "
                    "generate.temperature=1.0, or generate.engine=transformers."
                )
            self._is_tempering_unchecked = False
        return finished

    def sleep(self) -> None:
        """Pauses vLLM and frees its GPU memory, until the next `load` or `add`."""
        if not self._asleep:
            # Level 1 keeps the weights in host memory. On a CPU there is only the pause.
            self._llm.sleep(level=1 if torch.cuda.is_available() else 0)
            self._asleep = True

    def _wake(self) -> None:
        if self._asleep:
            self._llm.wake_up()
            self._asleep = False

    def _load_adapter(self, folder: str | None) -> None:
        from vllm.lora.request import LoRARequest

        if self._adapter:
            self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
        # A new id every time, as vLLM would serve the old adapter under the old one.
        self._adapters_loaded += 1
        number = self._adapters_loaded
        self._adapter = LoRARequest(f"version-{number}", number, folder) if folder else None


def _as_finished(request_output: Any) -> Finished:
    """Packs vLLM's output for one request, whose lists take many times the memory."""
    (output,) = request_output.outputs
    if output.logprobs.token_ids != list(output.token_ids):
        raise RuntimeError("vLLM gave the log-probs of other tokens than those it sampled")
    ids = np.array(output.token_ids, dtype=np.int32)
    logprobs = np.array(output.logprobs.logprobs, dtype=np.float32)
    return request_output.request_id, ids.tobytes(), logprobs.tobytes(), output.finish_reason


if __name__ == "__main__":
    serve(Server())
