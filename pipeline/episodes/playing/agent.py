"""Plays one episode with an agent, which calls the policy through an API on loopback."""

import os
import threading
from collections.abc import Callable
from typing import Any

from rollq.pipeline.episodes.playing.channel import Channel
from rollq.pipeline.episodes.playing.chat_format import BadRequest, asking_of, ignored_in, turn_of
from rollq.pipeline.episodes.playing.chat_server import LOOPBACK, serve_chat
from rollq.pipeline.episodes.playing.user_environment import accepted_by
from rollq.pipeline.episodes.protocol import Called, Opening, Reply, Warned
from rollq.schemas.sections.environment import EnvironmentConfig

LIMITS = {"max_turns": "environment.max_turns", "length": "generate.max_new_tokens"}


def play_agent(
    solve: Callable[..., Any], settings: EnvironmentConfig, channel: Channel, opening: Opening
) -> Any:
    """Runs the agent on a row, and returns its reward, which may be None."""
    policy = _Policy(channel)
    base_url, api_key = serve_chat(policy.complete)
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.getenv(name), LOOPBACK]))
    keywords = accepted_by(solve, {}, opening.seed) | settings.kwargs
    try:
        return channel.settled(solve(opening.row, base_url, api_key, **keywords))
    except Exception:
        if policy.refusals < 2:
            raise
        return None  # It did not expect the error that ended its episode, which is no crash.
    finally:
        # For good, as a thread of the agent's may still be asking.
        policy.lock.acquire()


class _Policy:
    """The policy as the agent's requests reach it, which is one at a time."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.lock = threading.Lock()
        # How many requests came after the episode had reached a limit.
        self.refusals = 0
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
        return turn_of(reply, asking, self._turns)

    def _past_the_limit(self, reply: Reply) -> Reply:
        """Gives an empty turn, on which most agents finish and give a reward, and then errors."""
        self.refusals += 1
        if self.refusals > 1:
            limit = LIMITS[reply.limit or "length"]
            raise BadRequest(f"the episode has reached {limit}.", code="context_length_exceeded")
        return reply._replace(message={"role": "assistant", "content": ""}, is_cut_off=True)
