"""A rollout as chat messages, whether it is an episode or a single response."""

from rollq.pipeline.data.conversation import conversation_of
from rollq.pipeline.data.turns import Message
from rollq.pipeline.rewards.interface import Rollout
from rollq.schemas.sections.data import DataConfig


def whole_chat(data: DataConfig, rollout: Rollout) -> list[Message]:
    """Returns every message, from the prompt to the policy's last turn."""
    if "chat" in rollout:
        return rollout["chat"]["messages"]
    conversation = conversation_of(data, rollout["data"])
    return conversation.answered(rollout["response"], data.system_prompt)


def completion_of(rollout: Rollout) -> list[Message]:
    """Returns the messages from the policy's first turn on."""
    if "chat" in rollout:
        return rollout["chat"]["messages"][rollout["chat"]["first_turn"] :]
    return [{"role": "assistant", "content": rollout["response"]}]
