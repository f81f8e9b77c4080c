"""Checks that a row has tests for the `code` reward, and that its prompt says what they call."""

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.conversation import Conversation
from rollq.pipeline.rewards.code.layouts import tests_of
from rollq.pipeline.rewards.code.tests import UnusableTests
from rollq.schemas.errors import InputError


def check_tests(
    key: str, place: str, row: Row, conversation: Conversation, notes: dict[str, str]
) -> None:
    """Refuses a row without usable tests, and notes one whose function the model cannot know."""
    try:
        tests = tests_of(row)
    except UnusableTests as error:
        raise InputError(f"{key}: {place} {error}") from None
    unnamed = [name for name in tests.functions if name not in conversation.text]
    if unnamed:
        column = "test_list.0" if "test_list" in row else "COLUMN"
        notes.setdefault(
            "function_not_in_prompt",
            f"{place}: its tests call {unnamed[0]}, which its prompt does not name. Show the model "
            f'that name, as with data.prompt_template: "{{prompt}}\\n{{{column}}}".',
        )
