"""A user's reward function: what it takes, and how it is called whether or not it is async."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rollq.pipeline.rewards.interface import Outcome
from rollq.pipeline.system.child import no_result_within
from rollq.schemas.errors import RollqError
from rollq.schemas.sections.rewards import PythonReward

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The classes from which ms-swift's rewards derive.
SWIFT_BASES = {"ORM", "AsyncORM"}


class Function:
    """The function, the callable object or an instance of the class that a reward names."""

    def __init__(self, named: Any, reward: PythonReward) -> None:
        self._reward = reward
        self._kwargs = dict(reward.kwargs)
        is_class = inspect.isclass(named)
        # A class's settings go to its constructor, but for those that __call__ names.
        self._callable: Callable[..., Any] = self._instance_of(named) if is_class else named
        if not callable(self._callable):
            raise RollqError(
                f"{reward.function} is not a function. Name one, or a class with __call__."
            )
        bases = {base.__name__ for base in type(self._callable).__mro__}
        self.looks_like_swifts = is_class or bool(bases & SWIFT_BASES)
        self.is_async = any(
            map(inspect.iscoroutinefunction, (self._callable, type(self._callable).__call__))
        )
        # Its parameters by name, without *args and **kwargs.
        self.parameters, self.takes_any_keyword = _parameters_of(self._callable)
        unknown = sorted(name for name in self._kwargs if not self._takes(name))
        if unknown:
            raise RollqError(f"it does not take '{unknown[0]}'. Remove that from `kwargs`.")

    def names_any(self, names: Collection[str]) -> bool:
        """Tells whether it has a parameter with one of these names."""
        return any(name in self.parameters for name in names)

    def reads(self, name: str) -> bool:
        """Tells whether it has this parameter, or spells the name out, as in `kwargs["name"]`."""
        called = self._callable if inspect.isroutine(self._callable) else self._callable.__call__  # type: ignore[operator]
        code = getattr(inspect.unwrap(called), "__code__", None)
        return name in self.parameters or (code is not None and name in code.co_consts)

    def required_beyond(self, offered: Collection[str], positional: int = 0) -> list[str]:
        """Lists its parameters without a default that are neither offered nor in `kwargs`."""
        return [
            name
            for name, parameter in list(self.parameters.items())[positional:]
            if parameter.default is parameter.empty and name not in {*offered, *self._kwargs}
        ]

    def call(self, keywords: Mapping[str, Any], *positional: Any) -> Any:
        """Calls it once, with those of the keywords that it takes."""
        result = self._start(keywords, positional)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def call_for_each(self, calls: Sequence[tuple[Mapping[str, Any], Sequence[Any]]]) -> list[Any]:
        """Calls it with each pair of keywords and arguments. An async one's calls run at once."""
        results = [self._start(keywords, positional) for keywords, positional in calls]
        if any(map(inspect.isawaitable, results)):
            awaiting = _await_all(results, self._reward.timeout_seconds)
            results = self._loop.run_until_complete(awaiting)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def _start(self, keywords: Mapping[str, Any], positional: Sequence[Any]) -> Any:
        filled = list(self.parameters)[: len(positional)]
        taken = {
            name: value
            for name, value in keywords.items()
            if self._takes(name) and name not in filled
        }
        return self._callable(*positional, **(taken | self._kwargs))

    def _takes(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.parameters

    def _instance_of(self, kind: type) -> Any:
        """Makes an instance. ms-swift gives its settings as the attributes of `args`."""
        parameters, takes_any_keyword = _parameters_of(kind)
        of_calls, _ = _parameters_of(kind.__call__)
        settings: dict[str, Any] = {
            name: self._kwargs.pop(name)
            for name in list(self._kwargs)
            if name in parameters
            or (name not in of_calls and (takes_any_keyword or "args" in parameters))
        }
        if "args" in parameters and "args" not in settings:
            named = {
                name: value
                for name, value in settings.items()
                if name in parameters or takes_any_keyword
            }
            settings = named | {"args": SimpleNamespace(**settings)}
        try:
            return kind(**settings)
        except (AttributeError, TypeError) as error:
            raise RollqError(
                f"{kind.__name__} cannot be made: {error}. Give its settings in `kwargs`."
            ) from None

    @functools.cached_property
    def _loop(self) -> "AbstractEventLoop":
        """One loop for all calls, as an async client stays bound to the loop that first used it."""
        import asyncio  # Most rewards never need it, and it slows the start of their process.

        return asyncio.new_event_loop()


def _parameters_of(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns a function's named parameters, and whether it takes any other keyword."""
    parameters = inspect.signature(function).parameters.values()
    named = {
        one.name: one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    return named, any(one.kind == one.VAR_KEYWORD for one in parameters)


async def _await_all(results: list[Any], seconds: float) -> list[Any]:
    """Awaits each result that is awaitable, within a limit. One that raises gives its exception."""
    import asyncio

    async def settle(result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                return await result
        except TimeoutError:
            if limit.expired():
                return Outcome(error=no_result_within(seconds))
            raise

    return await asyncio.gather(*map(settle, results), return_exceptions=True)
