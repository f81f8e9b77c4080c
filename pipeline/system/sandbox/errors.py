"""The error of a sandbox itself, as opposed to that of a program in it."""

from rollq.schemas.errors import RollqError


class SandboxFailure(RollqError):
    """A sandbox could not run a program. That says nothing about the program."""
