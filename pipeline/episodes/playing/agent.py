"""Plays one episode with an agent, which calls the policy through an API on loopback."""

import os
import threading
from collections.abc import Callable
from typing import Any

from rollq.pipeline.episodes.playing.channel import Channel
from rollq.pipeline.episodes.playing.chat_format import BadRequest, asking_of, ignored_in, turn_of
from rollq.pipeline.episodes.playing.chat_server import LOOPBACK, serve_chat
from rollq.pipeline.episodes.playing.user_environment import accepted_by
from rollq.pipeline.episodes.protocol import (
    EMPTY_TURNS,
    LIMIT_KEYS,
    Called,
    Limit,
    Opening,
    Reply,
    Warned,
    gave_no_reward,
)
from rollq.pipeline.rewards.interface import Outcome
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.schemas.errors import RollqError
from rollq.schemas.sections.environment import EnvironmentConfig


def play_agent(
    solve: Callable[..., Any], settings: EnvironmentConfig, channel: Channel, opening: Opening
) -> Outcome:
    """Runs the agent on a row, and returns its reward, which may have no score."""
    policy = _Policy(channel)
    base_url, api_key = serve_chat(policy.complete)
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.getenv(name), LOOPBACK]))
    keywords = accepted_by(solve, {}, opening.seed) | settings.kwargs
    try:
        try:
            returned = channel.settled(solve(opening.row, base_url, api_key, **keywords))
        finally:
            # For good, as a thread of the agent's may still be asking.
            policy.lock.acquire()
    except Exception:
        if policy.limit is None:
            raise
        # It did not expect an empty turn or the error after those, which is no crash.
        channel.send(gave_no_reward(policy.limit))
        return Outcome()
    return _outcome_of(returned, channel)


def _outcome_of(returned: object, channel: Channel) -> Outcome:
    """Takes what an agent returned for its reward, unless it is something else, as its answer."""
    try:
        return outcomes_of([returned], 1)[0]
    except RollqError:
        text = (
            f"The agent returns a {type(returned).__name__}, which is not taken for a reward. To "
            "give one, return a number or a dictionary with a 'score'."
        )
        channel.send(Warned("agent_returned", text))
        return Outcome()


class _Policy:
    """The policy as the agent's requests reach it, which is one at a time."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.lock = threading.Lock()
        # The limit for which a request has got no turn, if one has.
        self.limit: Limit | None = None
        self._empty_turns = 0
        self._turns = 0
        self._last: tuple[object, dict[str, Any]] | None = None

    def complete(self, request: dict[str, Any], is_retry: bool) -> dict[str, Any]:
        """Answers a request. A client that gave up waiting and asks again gets the same turn."""
        with self.lock:
            if not (is_retry and self._last and self._last[0] == request):
                self._last = request, self._new_turn(request)
            return self._last[1]

    def _new_turn(self, request: dict[str, Any]) -> dict[str, Any]:
        asking = asking_of(request)
        for name in ignored_in(request):
            text = (
                f"The agent asks for `{name}`, which has no effect, as the policy is sampled "
                "freely. Have the agent do without."
            )
            self._channel.send(Warned(f"agent_{name}", text))
        reply = self._channel.ask(asking)
        if reply.error:
            raise BadRequest(reply.error)
        if reply.message is None:
            reply = self._past_the_limit(reply)
        self._turns += 1
        for call in (reply.message or {}).get("tool_calls", []):
            self._channel.send(Called(call["function"]["name"]))
        return turn_of(reply, self._turns)

    def _past_the_limit(self, reply: Reply) -> Reply:
        """Gives empty turns, so that an agent's loop runs out and it gives its reward."""
        self.limit = reply.limit or "length"
        if self._empty_turns == EMPTY_TURNS:
            key = LIMIT_KEYS[self.limit]
            raise BadRequest(f"the episode has reached {key}.", code="context_length_exceeded")
        self._empty_turns += 1
        return reply._replace(message={"role": "assistant", "content": ""}, is_cut_off=True)
