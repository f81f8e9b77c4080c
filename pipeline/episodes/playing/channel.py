"""An episode's line to its worker, and the time limit on each call of the user's code."""

import asyncio
import functools
import inspect
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from rollq.pipeline.episodes.protocol import Asking, Event, Reply, Working, as_sent
from rollq.pipeline.system.child import no_result_within
from rollq.pipeline.system.messages import pack, unpack


class TimedOut(BaseException):
    """A call has had its time. It is no Exception, so that the code's own handlers let it by."""


class Channel:
    """The episode's end of its connection. One thread may use it at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, event: Event) -> None:
        self._connection.send_bytes(pack(as_sent(event)))

    def ask(self, asking: Asking) -> Reply:
        self.send(asking)
        return Reply(*unpack(self._connection.recv_bytes()))

    def call(self, function: Callable[[], Any], seconds: float | None) -> Any:
        """Returns what a sync or async function does, or raises TimedOut after so many seconds."""

        def time_out(*unused: object) -> None:
            raise TimedOut(no_result_within(seconds or 0))

        self.send(Working(seconds))
        signal.signal(signal.SIGALRM, time_out)
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        try:
            return self.settled(function())
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def settled(self, result: Any) -> Any:
        """Returns a result, after awaiting it if it is awaitable."""
        if not inspect.isawaitable(result):
            return result
        task = asyncio.ensure_future(result, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, as an async client stays bound to the loop that first used it."""
        return asyncio.new_event_loop()
