"""Finds the installed versions of the packages that decide a job's result."""

import functools
from importlib import metadata

PACKAGES = ("rollq", "torch", "transformers", "peft")


@functools.cache
def package_versions() -> dict[str, str]:
    """Returns each package's version, without a build such as +cpu."""
    return {name: metadata.version(name).partition("+")[0] for name in PACKAGES}
