"""A job's tools and environment class, as TRL has them or with `reset` and `step`."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.user_code import load_object, share_with_children
from rollq.schemas.errors import RollqError
from rollq.schemas.sections.environment import PYTHON_TOOL

Tool = Callable[..., Any]

NOT_TOOLS = ("reset", "get_reward")


def load_code(inputs: Inputs, code_name: str) -> Any:
    """Imports a function or class from the job's copy of its environment's code."""
    share_with_children(code_name, inputs.environment_folder)
    named = load_object(code_name, inputs.environment_folder)
    if not callable(named):
        raise RollqError(f"environment: {code_name} is no function or class. Name one.")
    return named


class UserEnvironment:
    """The loaded code of a job's tools and class. Each episode makes an instance of its own."""

    def __init__(self, inputs: Inputs) -> None:
        assert inputs.job.environment
        self.settings = settings = inputs.job.environment
        self.python_tool: Tool | None = None
        if PYTHON_TOOL in settings.tools:
            from rollq.pipeline.system.sandbox.python_tool import python_tool

            self.python_tool = python_tool(inputs.job.sandbox)
        self._make = load_code(inputs, settings.class_name) if settings.class_name else None
        self._functions: list[Any] = [
            self.python_tool if name == PYTHON_TOOL else load_code(inputs, name)
            for name in settings.tools
        ]

    def new_instance(self) -> Any:
        """Returns an instance of the class, or None if the job has only tools."""
        if self._make is None:
            return None
        instance = self._make(**self.settings.kwargs)
        if not callable(getattr(instance, "reset", None)):
            raise RollqError(
                f"environment.class: {type(instance).__name__} has no `reset`. Add it."
            )
        return instance

    def tools(self, instance: Any) -> dict[str, Tool]:
        """Returns the tools by name: the job's functions, and the methods of one of TRL's kind."""
        functions = list(self._functions)
        if instance is not None and not takes_steps(instance):
            # From the class, as listing an instance's members would run its properties.
            members = inspect.getmembers(type(instance), inspect.isfunction)
            public = [name for name, _ in members if name[0] != "_" and name not in NOT_TOOLS]
            functions += [getattr(instance, name) for name in public]
        tools: dict[str, Tool] = {}
        for function in functions:
            if not inspect.isroutine(function):
                raise RollqError(
                    f"environment.tools: {function!r} is no function. A class goes in "
                    "environment.class."
                )
            if tools.setdefault(function.__name__, function) is not function:
                raise RollqError(
                    f"environment: two tools are called '{function.__name__}'. Rename one."
                )
        return tools


def takes_steps(instance: Any) -> bool:
    """Tells whether an instance's `step` answers each turn. In one of TRL's it may be a tool."""
    if not callable(getattr(instance, "step", None)):
        return False
    returns = inspect.signature(instance.step).return_annotation
    if returns is inspect.Signature.empty:
        return not hasattr(instance, "get_reward")
    is_tuple = isinstance(returns, type) and issubclass(returns, tuple)
    return is_tuple or "tuple" in str(returns).lower()


def schema_of(tool: Tool) -> dict[str, Any]:
    """Returns a tool's JSON schema, from its type hints and its docstring."""
    from transformers.utils.chat_template_utils import get_json_schema  # It takes seconds.

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise RollqError(
            f"environment: the tool '{tool.__name__}' cannot be described to the model: "
            f"{str(error).rstrip('.')}. Give it type hints, and a docstring with an `Args:` line "
            "for each. A method that is no tool needs a name that starts with _."
        ) from None


def accepted_by(function: Tool, keywords: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Returns the keywords that a function takes, and `seed` if it names that and they lack it."""
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    taken = {name: value for name, value in keywords.items() if takes_any or name in parameters}
    return ({"seed": seed} if "seed" in parameters else {}) | taken


def text_of(said: object) -> str:
    """Returns what a tool or an environment gave as text. It may be a list of content parts."""
    parts = said if isinstance(said, list) else []
    if not parts or not all(isinstance(part, dict) and "type" in part for part in parts):
        return str(said)
    if any(part["type"] == "image" for part in parts):
        raise RollqError(f"it returned an image, and only text is supported: {reprlib.repr(said)}")
    is_text = all(part["type"] == "text" and "text" in part for part in parts)
    return "".join(str(part["text"]) for part in parts) if is_text else str(said)
