"""Decodes the transformers engine's running requests together, a token of each at a time."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.engines.close_calls import close_calls
from rollq.pipeline.engines.interface import NOT_FINITE, Request, Response, Sampling
from rollq.pipeline.engines.sampling import keep_likeliest, noise_for, pick
from rollq.pipeline.models.policy import Policy, tempered_logprobs
from rollq.schemas.errors import RollqError

# A slot, and the token that continues it.
Branch = tuple[int, int]
ToText = Callable[[list[int]], str]


class _Row:
    """A request that is being sampled, with its response so far."""

    def __init__(self, request: Request, slot: int) -> None:
        self.request = request
        self.slot = slot
        self.stream = np.random.default_rng(request.seed)
        self._token_ids = np.empty(request.max_new_tokens, dtype=np.int32)
        self._logprobs = np.empty(request.max_new_tokens, dtype=np.float32)
        self._length = 0

    @property
    def branch(self) -> Branch:
        return self.slot, int(self._token_ids[self._length - 1])

    @property
    def sequence(self) -> list[int]:
        """The prompt and the response so far."""
        return [*self.request.prompt_ids.tolist(), *self._token_ids[: self._length].tolist()]

    def append(self, token: int, logprob: float, to_text: ToText) -> Response | None:
        """Adds a token, and returns the response if that ends it."""
        self._token_ids[self._length] = token
        self._logprobs[self._length] = logprob
        self._length += 1
        stops = token in self.request.eos_ids or self._has_stop(to_text)
        if not stops and self._length < self.request.max_new_tokens:
            return None
        token_ids = self._token_ids[: self._length].copy()
        logprobs = self._logprobs[: self._length].copy()
        return Response(token_ids, logprobs, "stop" if stops else "length")

    def _has_stop(self, to_text: ToText) -> bool:
        """Whether the last token has completed one of the stop strings."""
        stop = self.request.stop
        if not stop:
            return False
        # A token has at least a byte. One more, as a tokenizer may drop a text's first space.
        tail_tokens = max(len(text.encode()) for text in stop) + 1
        tail = to_text(self._token_ids[: self._length][-tail_tokens:].tolist())
        return any(text in tail for text in stop)


class Decoding:
    """Up to `rows` requests of up to `new_tokens` in one decoder. `draw` and `advance` alternate.

    Requests share a slot of the decoder for as long as their tokens agree. With
    `settles_close_calls`, a request's tokens do not depend on which others are decoded with it.
    """

    @torch.no_grad()
    def __init__(
        self,
        policy: Policy,
        sampling: Sampling,
        to_text: ToText,
        first: Sequence[Request],
        rows: int,
        new_tokens: int,
        settles_close_calls: bool = False,
    ) -> None:
        self._policy = policy
        # In bfloat16 rows round each other so coarsely that most draws would be close.
        self._settles_close_calls = settles_close_calls and policy.dtype == torch.float32
        self._sampling = sampling
        self._to_text = to_text
        self._most_rows = rows
        self.new_tokens = new_tokens
        self._rows: list[_Row] = []
        self._decoder = policy.decoder(self._add_rows(first, first_slot=0), rows, new_tokens)

    @property
    def room(self) -> int:
        """How many more requests may join."""
        return self._most_rows - len(self._rows) if self._decoder.can_add else 0

    @torch.no_grad()
    def draw(self) -> dict[Request, Response]:
        """Draws each row's next token, and returns the requests that end with it."""
        sampling = self._sampling
        logprobs = tempered_logprobs(self._decoder.logits, sampling.temperature)
        slots = torch.tensor([row.slot for row in self._rows], device=logprobs.device)
        allowed = keep_likeliest(logprobs, sampling.top_k, sampling.top_p)
        noise = noise_for(allowed, [row.stream for row in self._rows])
        tokens = pick(allowed, slots, noise)
        if self._settles_close_calls:
            for index in close_calls(logprobs, sampling, slots, noise, tokens).nonzero()[:, 0]:
                tokens[index] = self._draw_alone(self._rows[index], noise[index])
        token_logprobs = logprobs[slots, tokens].cpu().numpy()
        if np.isnan(token_logprobs).any():
            raise RollqError(NOT_FINITE)
        finished = {}
        for row, token, logprob in zip(self._rows, tokens.tolist(), token_logprobs, strict=True):
            response = row.append(token, logprob, self._to_text)
            if response:
                finished[row.request] = response
        self._rows = [row for row in self._rows if row.request not in finished]
        return finished

    @torch.no_grad()
    def advance(self, joining: Sequence[Request]) -> None:
        """Runs the model on the tokens that were drawn, and on the prompts of any that join."""
        branches = _assign_slots(row.branch for row in self._rows)
        slot_of = {branch: slot for slot, branch in enumerate(branches)}
        for row in self._rows:
            row.slot = slot_of[row.branch]
        self._decoder.advance([parent for parent, _ in branches], [token for _, token in branches])
        if joining:
            self._decoder.add(self._add_rows(joining, first_slot=len(branches)))

    def _draw_alone(self, row: _Row, noise: Tensor) -> Tensor:
        """Draws a row's token from a forward pass of that row alone, which no other can round."""
        sampling = self._sampling
        logits = self._policy.decoder([row.sequence], rollouts=1, new_tokens=1).logits
        logprobs = tempered_logprobs(logits, sampling.temperature)
        allowed = keep_likeliest(logprobs, sampling.top_k, sampling.top_p)
        only_row = torch.zeros(1, dtype=torch.long, device=allowed.device)
        return pick(allowed, only_row, noise[None])[0]

    def _add_rows(self, requests: Sequence[Request], first_slot: int) -> list[list[int]]:
        """Gives each request a row, and returns the distinct prompts, one for each new slot."""
        places: dict[bytes, int] = {}
        for request in requests:
            place = places.setdefault(request.prompt_ids.tobytes(), len(places))
            self._rows.append(_Row(request, first_slot + place))
        return [np.frombuffer(prompt, np.int32).tolist() for prompt in places]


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
