"""Plays one episode with tools or an environment class: a turn, what it sets off, and again."""

import copy
import functools
import math
import reprlib
import time
from collections.abc import Callable
from typing import Any

from rollq.pipeline.data.turns import Message
from rollq.pipeline.episodes.playing.channel import Channel, TimedOut
from rollq.pipeline.episodes.playing.user_environment import (
    UserEnvironment,
    accepted_by,
    takes_steps,
    text_of,
)
from rollq.pipeline.episodes.protocol import Asking, Called, Opening, Reply
from rollq.pipeline.rewards.interface import Chat, Rollout
from rollq.schemas.episodes import Ending
from rollq.schemas.errors import RollqError


class SandboxDown(Exception):
    """The built-in tool could not run a program, which is no fault of the model or the episode."""


class TurnLoop:
    """One episode. Making it makes the environment's instance, and `play` does the rest."""

    def __init__(self, environment: UserEnvironment, channel: Channel, opening: Opening) -> None:
        self._environment = environment
        self._settings = environment.settings
        self._channel = channel
        self._opening = opening
        self.instance = self._call(environment.new_instance)
        self._tools = environment.tools(self.instance)
        self._takes_steps = takes_steps(self.instance)
        # What the policy has read or written.
        self._messages: list[Message] = []
        self._replies: list[Reply] = []
        self._step_rewards: list[float] = []

    def play(self) -> Ending:
        messages = self._first_messages()
        while True:
            reply = self._channel.ask(Asking(messages))
            if reply.error:
                raise RollqError(reply.error)
            if reply.message is None:
                return reply.limit or "length"
            self._messages = [*messages, reply.message]
            self._replies.append(reply)
            calls = [call["function"] for call in reply.message.get("tool_calls", [])]
            if calls:
                # At a limit no result is read, but a call may still change an instance's reward.
                is_in_vain = reply.limit and self.instance is None
                said = [] if is_in_vain else [self._run(**call) for call in calls]
            elif self._takes_steps:
                observation = self._step(reply.message["content"])
                if observation is None:
                    return "done"
                said = [{"role": "user", "content": observation}]
            else:
                return "invalid_call" if reply.has_invalid_call else "answered"
            if reply.limit:
                return reply.limit
            messages = self._messages + said

    def reward(self) -> Any:
        """Returns the environment's own reward for the finished episode."""
        if not hasattr(self.instance, "get_reward"):
            return math.fsum(self._step_rewards)
        final = self._call(self.instance.get_reward)
        if not self._takes_steps:
            return final
        return math.fsum([*self._step_rewards, final or 0.0])

    def as_rollout(self, ending: Ending) -> Rollout:
        """Returns the finished episode as a reward takes it."""
        return Rollout(
            finished_steps=self._opening.finished_steps,
            group=self._opening.group,
            finish_reason="length"
            if ending == "length" or self._replies[-1].is_cut_off
            else "stop",
            data=self._opening.row,
            response=self._replies[-1].text,
            response_ids=[id_ for reply in self._replies for id_ in reply.ids],
            chat=Chat(messages=self._messages, first_turn=len(self._opening.messages)),
        )

    def close(self) -> None:
        if self._takes_steps and hasattr(self.instance, "close"):
            self._call(self.instance.close)

    def _first_messages(self) -> list[Message]:
        """Resets the environment, and returns the prompt with any text that this gives."""
        *earlier, last = self._opening.messages
        if self.instance is not None:
            reset = self.instance.reset
            columns = accepted_by(reset, self._opening.row, self._opening.seed)
            said = self._call(functools.partial(reset, **columns))
            if not isinstance(said, str | list | None):
                raise RollqError(f"`reset` returned {reprlib.repr(said)}. Return text, or None")
            last = {**last, "content": last.get("content", "") + text_of(said or "")}
        return [*earlier, last]

    def _run(self, name: str, arguments: dict[str, Any]) -> Message:
        """Calls a tool, and returns the message with its result or its error."""
        started = time.monotonic()
        failed = False
        try:
            result = self._result_of(name, arguments)
        except SandboxDown:
            raise
        except (Exception, TimedOut) as error:
            result = {"error": str(error)}
            failed = True
        self._channel.send(Called(name, time.monotonic() - started, failed))
        return {"role": "tool", "name": name, "content": self._shortened(text_of(result))}

    def _result_of(self, name: str, arguments: dict[str, Any]) -> object:
        if name not in self._tools:
            raise LookupError(f"Tool {name} not found.")
        tool = self._tools[name]
        # A tool that changes an argument must not change what the policy wrote.
        call = functools.partial(tool, **copy.deepcopy(arguments))
        if tool is not self._environment.python_tool:
            return self._call(call)
        try:
            # The sandbox has its own limit, which does not count the wait for a free core.
            return self._channel.call(call, None)
        except RollqError as error:
            raise SandboxDown from error

    def _step(self, text: str) -> str | None:
        """Gives the environment a turn, and returns what it says, or None if it is done."""
        result = self._call(functools.partial(self.instance.step, text))
        if not (isinstance(result, tuple | list) and len(result) == 3):
            raise RollqError(
                f"`step` returned {reprlib.repr(result)}. Return (observation, reward, done), or "
                "annotate it with `-> str` if it is a tool"
            )
        observation, reward, is_done = result
        self._step_rewards.append(float(reward or 0))
        return None if is_done else self._shortened(text_of(observation))

    def _call(self, function: Callable[[], Any]) -> Any:
        return self._channel.call(function, self._settings.timeout_seconds)

    def _shortened(self, text: str) -> str:
        limit = self._settings.max_result_characters
        if len(text) <= limit:
            return text
        half = limit // 2
        return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
