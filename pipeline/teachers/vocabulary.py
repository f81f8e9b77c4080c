"""Refuses a teacher to which an id means another token than it does to the policy.

The teacher may have further tokens, and an embedding of another size.
"""

from collections.abc import Callable
from typing import Any

from rollq.schemas.errors import InputError

IDS_PER_REQUEST = 4096


def check_tokens(policy_tokenizer: Any, teacher_tokenizer: Any) -> None:
    """Compares the two maps from id to token."""
    teachers = {index: token for token, index in teacher_tokenizer.get_vocab().items()}
    policys = {index: token for token, index in policy_tokenizer.get_vocab().items()}
    for index, token in sorted(policys.items()):
        if teachers.get(index) != token:
            raise _another_vocabulary(index, token, teachers.get(index))


def check_decoded_tokens(policy_tokenizer: Any, decode: Callable[[list[int]], str]) -> None:
    """Compares the text that a server makes of all the policy's ids with the policy's own."""

    def differ(ids: list[int]) -> bool:
        # Releases of transformers tidy the spaces between tokens in different ways.
        return "".join(decode(ids).split()) != "".join(policy_tokenizer.decode(ids).split())

    all_ids = sorted(policy_tokenizer.get_vocab().values())
    for start in range(0, len(all_ids), IDS_PER_REQUEST):
        ids = all_ids[start : start + IDS_PER_REQUEST]
        if not differ(ids):
            continue
        while len(ids) > 1:
            first_half = ids[: len(ids) // 2]
            ids = first_half if differ(first_half) else ids[len(first_half) :]
        raise _another_vocabulary(ids[0], policy_tokenizer.decode(ids), decode(ids) or None)


def _another_vocabulary(index: int, for_policy: str, for_teacher: str | None) -> InputError:
    meaning = "nothing" if for_teacher is None else repr(for_teacher)
    return InputError(
        f"algorithm.teacher: it has another vocabulary. Id {index} is {for_policy!r} to the "
        f"policy, and {meaning} to the teacher. Name a teacher with the policy's tokenizer, or "
        "train with `sft` on responses that this one has written."
    )
