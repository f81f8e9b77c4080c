"""What `rollq doctor` says about one part of the set-up. Workers advertise those about GPUs."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One line of the doctor's output: how one part of the set-up is, and any fix for it."""

    level: Literal["ok", "warning", "problem"]
    part: str
    text: str
