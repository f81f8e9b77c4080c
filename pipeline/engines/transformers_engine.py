"""Samples with the transformers model that the other stages use."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from rollq.pipeline.engines.interface import NOT_FINITE, Ahead, Request, Response, Sampling
from rollq.pipeline.engines.sampling import draw, keep_likeliest
from rollq.pipeline.models.policy import Policy, tempered_logprobs
from rollq.pipeline.system.memory import Budget, in_micro_batches
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.versions import Version
from rollq.schemas.errors import RollqError

# A slot, and the token that continues it.
Branch = tuple[int, int]
ToText = Callable[[list[int]], str]


class TransformersEngine:
    def __init__(
        self, policy_of: Callable[[Version], Policy], to_text: ToText, budget: Budget
    ) -> None:
        self._policy_of, self._to_text, self.budget = policy_of, to_text, budget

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
        """It holds nothing between calls."""

    def close(self) -> None:
        """Likewise."""


@torch.no_grad()
def _decode(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, to_text: ToText
) -> list[Response]:
    """Rollouts share a slot for as long as their tokens agree, and leave it when they end."""
    prompts: dict[tuple[int, ...], int] = {}
    slot_of = {
        index: prompts.setdefault(tuple(request.prompt_ids), len(prompts))
        for index, request in enumerate(requests)
    }
    decoder = policy.decoder([list(ids) for ids in prompts], len(requests), sampling.max_new_tokens)
    streams = [np.random.default_rng(request.seed) for request in requests]
    responses = [Response() for _ in requests]
    while True:
        logprobs = tempered_logprobs(decoder.logits, sampling.temperature)
        slots = torch.tensor(list(slot_of.values()), device=policy.device)
        allowed = keep_likeliest(logprobs, sampling.top_k, sampling.top_p)
        tokens = draw(allowed, slots, [streams[index] for index in slot_of])
        drawn = zip(slot_of, tokens.tolist(), logprobs[slots, tokens].tolist(), strict=True)
        unfinished: dict[int, Branch] = {}
        for index, token, logprob in drawn:
            if math.isnan(logprob):
                raise RollqError(NOT_FINITE)
            response = responses[index]
            response.token_ids.append(token)
            response.logprobs.append(logprob)
            if token in sampling.eos_ids or _has_stop(response.token_ids, sampling.stop, to_text):
                response.finish_reason = "stop"
            elif len(response.token_ids) < sampling.max_new_tokens:
                unfinished[index] = (slot_of[index], token)
        if not unfinished:
            return responses
        branches = _assign_slots(unfinished.values())
        new_slots = {branch: slot for slot, branch in enumerate(branches)}
        slot_of = {index: new_slots[branch] for index, branch in unfinished.items()}
        note_progress()
        decoder.advance([parent for parent, _ in branches], [token for _, token in branches])


def _has_stop(token_ids: list[int], stop: Sequence[str], to_text: ToText) -> bool:
    if not stop:
        return False
    # A token has at least a byte. One more, as a tokenizer may drop a text's first space.
    tail = to_text(token_ids[-max(len(text.encode()) for text in stop) - 1 :])
    return any(text in tail for text in stop)


def _assign_slots(branches: Iterable[Branch]) -> list[Branch]:
    """The distinct branches, each in its parent's slot where it can be, as a move is a copy."""
    distinct = list(dict.fromkeys(branches))
    staying = {branch[0]: branch for branch in distinct if branch[0] < len(distinct)}
    moving = (branch for branch in distinct if staying.get(branch[0]) != branch)
    return [staying.get(slot) or next(moving) for slot in range(len(distinct))]
