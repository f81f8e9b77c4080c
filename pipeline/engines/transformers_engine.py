"""Samples with the transformers model that the other stages use."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from rollq.pipeline.engines.interface import NOT_FINITE, Ahead, Request, Response, Sampling
from rollq.pipeline.engines.sampling import draw, keep_likeliest
from rollq.pipeline.models.policy import Policy, tempered_logprobs
from rollq.pipeline.models.tokens import Ids
from rollq.pipeline.system.memory import Budget, in_micro_batches
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError

# A slot, and the token that continues it.
Branch = tuple[int, int]
ToText = Callable[[list[int]], str]


class TransformersEngine:
    """The `Engine` that decodes in this process, with the policy that `policy_of` loads."""

    def __init__(
        self, policy_of: Callable[[Version], Policy], to_text: ToText, budget: Budget
    ) -> None:
        self._policy_of = policy_of
        self._to_text = to_text
        self.budget = budget

    def load(self, version: Version) -> None:
        self._policy_of(version)

    def generate(
        self, version: Version, requests: Sequence[Request], sampling: Sampling, ahead: Ahead = list
    ) -> list[Response]:
        policy = self._policy_of(version)
        parts = in_micro_batches(
            lambda some: _decode(policy, some, sampling, self._to_text), requests, self.budget
        )
        return [response for part in parts for response in part]

    def sleep(self) -> None:
        """Does nothing, as the engine has no memory of its own between calls."""

    def close(self) -> None:
        """Does nothing, as the models belong to the job's stages."""


@torch.no_grad()
def _decode(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, to_text: ToText
) -> list[Response]:
    """Samples the responses to one micro-batch of requests, a token of each at a time.

    Rollouts share a slot for as long as their tokens agree, and leave it when they end.
    """
    prompts, slot_of = _first_slots(requests)
    decoder = policy.decoder(prompts, len(requests), sampling.max_new_tokens)
    streams = [np.random.default_rng(request.seed) for request in requests]
    # Each is [requests, tokens].
    token_ids = np.empty((len(requests), sampling.max_new_tokens), dtype=np.int32)
    token_logprobs = np.empty(token_ids.shape, dtype=np.float32)
    responses: dict[int, Response] = {}
    length = 0
    while True:
        logprobs = tempered_logprobs(decoder.logits, sampling.temperature)
        slots = torch.tensor(list(slot_of.values()), device=policy.device)
        allowed = keep_likeliest(logprobs, sampling.top_k, sampling.top_p)
        tokens = draw(allowed, slots, [streams[index] for index in slot_of])
        running = list(slot_of)
        token_ids[running, length] = tokens.cpu().numpy()
        token_logprobs[running, length] = logprobs[slots, tokens].cpu().numpy()
        if np.isnan(token_logprobs[running, length]).any():
            raise RollqError(NOT_FINITE)
        length += 1
        unfinished: dict[int, Branch] = {}
        for index in running:
            so_far = token_ids[index, :length]
            token = int(so_far[-1])
            stops = token in sampling.eos_ids or _has_stop(so_far, sampling.stop, to_text)
            if stops or length == sampling.max_new_tokens:
                its_logprobs = token_logprobs[index, :length].copy()
                responses[index] = Response(
                    so_far.copy(), its_logprobs, "stop" if stops else "length"
                )
            else:
                unfinished[index] = (slot_of[index], token)
        if not unfinished:
            return [responses[index] for index in range(len(requests))]
        branches = _assign_slots(unfinished.values())
        new_slots = {branch: slot for slot, branch in enumerate(branches)}
        slot_of = {index: new_slots[branch] for index, branch in unfinished.items()}
        note_progress()
        decoder.advance([parent for parent, _ in branches], [token for _, token in branches])


def _first_slots(requests: Sequence[Request]) -> tuple[list[list[int]], dict[int, int]]:
    """Returns the distinct prompts, one for each slot, and the slot of each request's index."""
    slot_of_prompt: dict[bytes, int] = {}
    slot_of = {}
    for index, request in enumerate(requests):
        prompt = request.prompt_ids.tobytes()
        slot_of[index] = slot_of_prompt.setdefault(prompt, len(slot_of_prompt))
    return [np.frombuffer(prompt, np.int32).tolist() for prompt in slot_of_prompt], slot_of


def _has_stop(token_ids: Ids, stop: Sequence[str], to_text: ToText) -> bool:
    """Whether a response's last token has completed one of the stop strings."""
    if not stop:
        return False
    # A token has at least a byte. One more, as a tokenizer may drop a text's first space.
    tail_tokens = max(len(text.encode()) for text in stop) + 1
    tail = to_text(token_ids[-tail_tokens:].tolist())
    return any(text in tail for text in stop)


def _assign_slots(branches: Iterable[Branch]) -> list[Branch]:
    """Returns the distinct branches, in the order of their new slots.

    A branch stays in its parent's slot where it can, as moving it copies its cache.
    """
    distinct = list(dict.fromkeys(branches))
    # By slot. Of a parent's several branches, the last stays.
    staying = {parent: (parent, token) for parent, token in distinct if parent < len(distinct)}
    placed = set(staying.values())
    moving = (branch for branch in distinct if branch not in placed)
    return [staying.get(slot) or next(moving) for slot in range(len(distinct))]
