"""Makes an argument of the wrong type an InputError, before anything is started with it."""

import functools
import inspect
import reprlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

from rollq.schemas.errors import InputError, suggest

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# These may hold any object, and have checks and messages of their own.
UNCHECKED = ("self", "job", "overrides", "on_step", "values")


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Has a public function check its arguments against their annotations."""
    signature = inspect.signature(function)

    @functools.cache
    def adapter_of(name: str) -> TypeAdapter[Any]:
        parameter = signature.parameters[name]
        is_many = parameter.kind is parameter.VAR_POSITIONAL
        annotation: Any = parameter.annotation
        return TypeAdapter(tuple[annotation, ...] if is_many else annotation)

    @functools.wraps(function)
    def with_check(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name in keywords.keys() - signature.parameters.keys():
            fix = suggest(name, signature.parameters.keys() - {"self"})
            raise InputError(f"{function.__name__} has no argument '{name}'. {fix}")
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"{function.__name__}: {error}.") from None
        for name, value in bound.arguments.items():
            if name not in UNCHECKED:
                bound.arguments[name] = _validated(adapter_of(name), name, value)
        return function(*bound.args, **bound.kwargs)

    return with_check


def _validated(adapter: TypeAdapter[Any], name: str, value: object) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        # A value fails once as each type of a union.
        wanted = [detail["msg"].removeprefix("Input should be ") for detail in error.errors()]
        requirement = " or ".join(
            dict.fromkeys(one for one in wanted if not one.startswith("Input"))
        )
        fix = " Pass its `id`." if hasattr(value, "id") else ""
        raise InputError(
            f"{name}: it must be {requirement}, but got {reprlib.repr(value)}.{fix}"
        ) from None
