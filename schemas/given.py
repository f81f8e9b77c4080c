"""What a job is given that is in no file of the user's: objects in memory, and stored code.

A job stays plain text, and names such an object as `<memory>:NAME`. The name stands for it until
the job's inputs have been gathered, and from then on the store has all that a worker needs.
"""

import contextlib
import re
import secrets
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from rollq.schemas.errors import InputError

# What a worker offers, and what code that was pickled here requires.
THIS_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
ROWS_ORIGIN = "<memory>"
CODE_ORIGIN = f"<memory-{THIS_PYTHON}>"


@dataclass
class Given:
    """The objects behind the names in one job."""

    objects: dict[str, object] = field(default_factory=dict)
    # Tells this job's copies of classes from those of any other.
    token: str = field(default_factory=secrets.token_hex)
    # The names of the tools, class and agent, which are pickled as one to share their globals.
    of_environment: set[str] = field(default_factory=set)
    # By a job's key, the folder in which another job has stored the code that the key names.
    stored_code: dict[str, Path] = field(default_factory=dict)

    def add(self, value: object, origin: str, stem: str) -> str:
        """Returns a name for an object: the one that it has here already, or a new one."""
        for name, known in self.objects.items():
            if known is value:
                return name
        name = f"{origin}:{stem}"
        number = 1
        while name in self.objects:
            number += 1
            name = f"{origin}:{stem}_{number}"
        self.objects[name] = value
        return name


_current: ContextVar[Given | None] = ContextVar("given", default=None)


@contextlib.contextmanager
def giving() -> Iterator[Given]:
    """Yields where a job's objects are kept while it is read and its inputs are gathered."""
    given = Given()
    previous = _current.set(given)
    try:
        yield given
    finally:
        _current.reset(previous)


def now_given() -> Given | None:
    return _current.get()


def object_named(name: str) -> object:
    """Returns the object that a name stands for, or raises if this process was not given it."""
    given = now_given()
    if given is None or name not in given.objects:
        raise InputError(
            f"{name} is no file: it was given from Python when a job was submitted. Give the "
            "object again, in a dict, or name a file."
        )
    return given.objects[name]


def stored_code_for(key: str) -> Path | None:
    given = now_given()
    return given.stored_code.get(key) if given else None


def is_given(name: str) -> bool:
    """Tells whether a name in a job stands for an object, and not for a file or a module."""
    return re.match(r"<[\w.-]+>:", name) is not None


def python_of(code_name: str) -> str | None:
    """Returns the Python that pickled the code of this name, or None if it is not pickled."""
    found = re.match(r"<memory-(?P<python>python[\d.]+)>:", code_name)
    return found["python"] if found else None
