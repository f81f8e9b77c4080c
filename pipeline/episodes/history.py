"""An episode's token ids, in which what the policy has sampled is never tokenised again.

A request that extends an earlier one and its reply gets those very ids, and then the ids of what
was said since. Where the chat template or an agent rewrites that history, a new segment starts.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.data.turns import REASONING_KEYS, Message, calls_in
from rollq.pipeline.engines.interface import Response
from rollq.pipeline.episodes.verbatim import Verbatim
from rollq.pipeline.models.tokens import Ids

Variables = dict[str, Any]


class Run(NamedTuple):
    """Tokens in a row that the policy sampled, or that its environment and the template wrote."""

    ids: Ids
    # The sampler's, or None if the tokens were not sampled.
    logprobs: NDArray[np.float32] | None = None

    @property
    def is_sampled(self) -> bool:
        return self.logprobs is not None


@dataclass
class Segment:
    """One sequence for the model: a prompt, and turns that each continue all before them."""

    prompt_ids: Ids
    runs: list[Run] = field(default_factory=list)

    def ids(self, runs: int) -> Ids:
        """Returns the prompt and so many of the runs."""
        return np.concatenate([self.prompt_ids, *(run.ids for run in self.runs[:runs])])


@dataclass(frozen=True)
class Prompt:
    """What the policy reads for one turn."""

    messages: list[Message]
    variables: Variables
    text: str
    ids: Ids
    # The tokens that it adds to the episode, which count against `generate.max_new_tokens`.
    new_tokens: int
    # The segment whose end it continues with its last `new_tokens`, or None if it starts one.
    segment: Segment | None = None
    is_truncated: bool = False


class _Gist(NamedTuple):
    """What a message says, without the ids and empty keys that an agent's client may add."""

    said: tuple[str, str, list[Any]]
    reasoning: str


class _Exchange(NamedTuple):
    """A request with its reply, and the segment in which that is the last of so many runs."""

    gist: list[_Gist]
    variables: Variables
    segment: Segment
    runs: int
    # Whether the reply lacks the end of what was sampled, as an agent's stop string.
    is_shortened: bool


class Renderer:
    """What turns messages into text and ids, for all the episodes of a job."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.verbatim = Verbatim(tokenizer)
        self._closing = re.compile(rf"(?:(?:{tokenizer.eos_pattern})\s*)+\Z")

    def text(self, messages: list[Message], variables: Variables, *, opens_turn: bool) -> str:
        marked = self.verbatim.marked(messages)
        return self.tokenizer.render_chat(marked, variables, opens_turn=opens_turn)

    def continuation(self, earlier: str, later: str, last_id: int) -> list[int] | None:
        """Returns the ids that `later` adds to `earlier`, or None if it rewrites that.

        `earlier` is the template's text up to a turn whose last sampled token is `last_id`. Both
        texts are the template's own, so how the model spaced its turn makes no difference.
        """
        # The token that ends a turn is followed by a line break in Qwen's template. In GLM's it
        # opens the next message, and is only in `later`.
        kept = self._closing.sub("", earlier)
        if not later.startswith(kept):
            return None
        added = later.removeprefix(kept)
        if last_id not in self.tokenizer.eos_ids:
            return self.verbatim.ids(kept, added)
        ending = self.tokenizer.text_of([last_id])
        before_ending, found, rest = added.partition(ending)
        if not found or before_ending.strip():
            return None
        return self.verbatim.ids(ending, rest)


class History:
    """The segments and the transcript of one episode. `prompt` and `add` alternate."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._exchanges: list[_Exchange] = []
        self.segments: list[Segment] = []
        # Every message once, in the order in which the policy first read or wrote it.
        self.messages: list[Message] = []
        # The tokens since the first prompt: the policy's, and those of its environment.
        self.new_tokens = 0
        self.is_prompt_truncated = False

    def prompt(self, messages: list[Message], variables: Variables) -> Prompt:
        """Returns the prompt for a turn after these messages. It changes nothing."""
        renderer = self._renderer
        text = renderer.text(messages, variables, opens_turn=True)
        if not self._exchanges:
            ids = renderer.verbatim.ids("", text)
            kept = renderer.tokenizer.cut(ids, renderer.tokenizer.limit or len(ids))
            is_truncated = len(kept) < len(ids)
            return Prompt(messages, variables, text, _array(kept), 0, None, is_truncated)

        extended = self._extended_by(messages, variables)
        if extended and not extended.is_shortened:
            segment = extended.segment
            so_far = segment.ids(extended.runs)
            earlier = renderer.text(messages[: len(extended.gist)], variables, opens_turn=False)
            added = renderer.continuation(earlier, text, int(so_far[-1]))
            if added is not None:
                # Only the latest exchange goes on in its segment, so that turns stay in order.
                continued = segment if extended is self._exchanges[-1] else None
                all_ids = np.concatenate([so_far, _array(added)])
                return Prompt(messages, variables, text, all_ids, len(added), continued)

        all_ids = _array(renderer.verbatim.ids("", text))
        # What an earlier segment was as long as is not new.
        free = max(len(segment.ids(len(segment.runs))) for segment in self.segments)
        if not extended:
            # Another conversation of an agent's may have as long a prompt as its first.
            free = max(free, renderer.tokenizer.limit or len(all_ids))
        return Prompt(messages, variables, text, all_ids, max(0, len(all_ids) - free))

    def add(
        self, prompt: Prompt, response: Response, reply: Message, *, is_shortened: bool = False
    ) -> None:
        """Adds the turn that was sampled for a prompt. `reply` is that turn as a message."""
        segment = prompt.segment
        if segment is None:
            segment = Segment(prompt.ids)
            self.segments.append(segment)
        else:
            segment.runs.append(Run(prompt.ids[len(prompt.ids) - prompt.new_tokens :].copy()))
        segment.runs.append(Run(response.token_ids, response.logprobs))
        self.new_tokens += prompt.new_tokens + len(response.token_ids)
        self.is_prompt_truncated |= prompt.is_truncated

        messages = [*prompt.messages, reply]
        gist = list(map(_gist, messages))
        known = max((_known_messages(one.gist, gist[:-1]) for one in self._exchanges), default=0)
        self.messages += messages[known:]
        runs = len(segment.runs)
        self._exchanges.append(_Exchange(gist, prompt.variables, segment, runs, is_shortened))

    def _extended_by(self, messages: list[Message], variables: Variables) -> _Exchange | None:
        """Returns the longest exchange that the messages start with. Of equal ones, the latest."""
        gist = list(map(_gist, messages))
        extended = [
            exchange
            for exchange in reversed(self._exchanges)
            if exchange.variables == variables and gist[: len(exchange.gist)] == exchange.gist
        ]
        return max(extended, key=lambda exchange: len(exchange.gist), default=None)


def _gist(message: Message) -> _Gist:
    calls = calls_in(message)
    content = message.get("content") or ""
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    return _Gist((message["role"], content.strip(), calls), str(reasoning).strip())


def _known_messages(earlier: list[_Gist], later: list[_Gist]) -> int:
    """Counts the messages that two conversations start with, with or without their reasoning."""
    for count, (one, other) in enumerate(zip(earlier, later, strict=False)):
        if one.said != other.said:
            return count
    return min(len(earlier), len(later))


def _array(ids: list[int]) -> Ids:
    return np.array(ids, dtype=np.int32)
