"""A teacher behind vLLM's OpenAI-compatible server."""

import reprlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from rollq.pipeline.data.tokenizer import load_tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.rewards.endpoint import Endpoint, RequestFailed
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.teachers.teacher import Logprobs, Teacher
from rollq.pipeline.teachers.vocabulary import check_decoded_tokens
from rollq.schemas.errors import RollqError, ServiceAway
from rollq.schemas.sections.algorithms.teacher import TeacherServer

# With these statuses a server says that the request is wrong, which waiting does not change.
OUR_MISTAKES = (400, 401, 403, 404, 405, 422)


class ServerTeacher(Teacher):
    """A server that scores each rollout as a prompt. Making one checks its vocabulary."""

    def __init__(self, inputs: Inputs, config: TeacherServer) -> None:
        self._config = config
        base_url = config.base_url.rstrip("/")
        root = base_url.removesuffix("/v1")
        self._completions = Endpoint(f"{base_url}/completions", config)
        detokenize = Endpoint(f"{root}/detokenize", config)
        tokenize = Endpoint(f"{root}/tokenize", config)

        # It must have room for the one token that it has to sample.
        self.context = self._ask(tokenize, "max_model_len", prompt="") - 1
        tokenizer = load_tokenizer(inputs.model_folder)
        self.known_ids = len(tokenizer)
        check_decoded_tokens(tokenizer, lambda ids: self._ask(detokenize, "prompt", tokens=ids))

    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        """Does nothing, as the weights are the server's."""

    def _score(self, rollouts: Sequence[Tokens], temperature: float) -> list[Logprobs]:
        assert temperature == 1
        rows = []
        with ThreadPoolExecutor(self._config.concurrency) as threads:
            for row in threads.map(self._score_one, rollouts):
                rows.append(row)
                note_progress()
        return rows

    def _score_one(self, rollout: Tokens) -> Logprobs:
        response = rollout.response
        request = {"prompt": rollout.prompt + response, "max_tokens": 1, "prompt_logprobs": 0}
        choices = self._ask(self._completions, "choices", **request)
        try:
            entries = choices[0]["prompt_logprobs"][len(rollout.prompt_ids) :]
            pairs = zip(entries, response, strict=True)
            return np.array([entry[str(id_)]["logprob"] for entry, id_ in pairs], dtype=np.float32)
        except (LookupError, TypeError, ValueError):
            raise _not_vllm("a log-prob for each token", choices) from None

    def _ask(self, endpoint: Endpoint, key: str, **request: Any) -> Any:
        """Posts a request about the teacher's model, and returns one key of the reply."""
        try:
            reply = endpoint.post({"model": self._config.model, **request})
        except ServiceAway as error:
            raise ServiceAway(f"algorithm.teacher: {error}") from None
        except RequestFailed as error:
            kind = RollqError if error.status in OUR_MISTAKES else ServiceAway
            raise kind(
                f"algorithm.teacher: its server fails with {str(error).rstrip('.')}. Check "
                "base_url, model and api_key_env, and that it is a vLLM server."
            ) from None
        if not isinstance(reply, dict) or reply.get(key) is None:
            raise _not_vllm(f"'{key}'", reply)
        return reply[key]


def _not_vllm(lacking: str, reply: object) -> RollqError:
    return RollqError(
        f"algorithm.teacher: its server's reply lacks {lacking}: {reprlib.repr(reply)}. Name a "
        "vLLM server."
    )
