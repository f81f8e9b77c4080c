"""Checks that a row has a response for `sft`, and names what it has that is not trained on."""

from collections.abc import Iterator

from rollq.pipeline.data.columns import RESPONSE, Row, plain_name
from rollq.pipeline.data.conversation import as_messages, is_chat_column, written_prompt
from rollq.pipeline.data.demonstration import Demonstration, NoResponse, demonstration_of
from rollq.pipeline.preflight.rows.layout_check import KNOWN_ROLES
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job


def check_demonstration(job: Job, place: str, row: Row, notes: dict[str, str]) -> bool:
    """Checks one row and adds to the notes. Returns whether it has tool calls."""
    try:
        demonstration = demonstration_of(job, row)
    except NoResponse as error:
        raise InputError(f"algorithm.response_column: {place} {error}") from None
    # The note that a closing assistant turn is cut is about sampling.
    notes.pop("assistant_turn", None)
    for kind, text in _not_trained_on(job, row, demonstration):
        notes.setdefault(kind, f"{place}: {text}")
    return any(message.get("tool_calls") for message in demonstration.messages)


def _not_trained_on(job: Job, row: Row, demonstration: Demonstration) -> Iterator[tuple[str, str]]:
    messages = demonstration.messages
    if demonstration.trained[-1] < len(messages) - 1:
        text = "what follows the last assistant turn is not used. Remove it, or add a reply."
        yield "after_last_response", text
    for role in sorted({message["role"] for message in messages} - KNOWN_ROLES):
        text = f"the turn of '{role}' is not trained on. If it is a response, name it 'assistant'."
        yield "untrained_role", text
    if demonstration.column is None:
        responses = [messages[place]["content"] for place in demonstration.trained]
        for column, value in row.items():
            is_another = isinstance(value, str) and value.strip() and value not in responses
            if is_another and plain_name(column) in RESPONSE.preferred:
                text = (
                    f"the column '{column}' is not used, as the chat has the responses. To train "
                    "on it in their place, set algorithm.response_column."
                )
                yield "unused_response", text
    elif not is_chat_column(job.data) and _last_role(job, row) == "assistant":
        text = (
            f"the prompt's last assistant turn is replaced by '{demonstration.column}'. If it "
            "is the start of that response, join the two."
        )
        yield "replaced_turn", text


def _last_role(job: Job, row: Row) -> str:
    return str(as_messages(written_prompt(job.data, row))[-1]["role"])
