"""Reads stored rollouts as groups for a person to look at, in the terminal or in a report."""

import itertools
import json
import statistics
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from rollq.pipeline.data.turns import Message, calls_in
from rollq.schemas.episodes import EpisodeRecord
from rollq.schemas.rollouts import SCORE_PREFIX, details_column
from rollq.workers.store.rollout_file import RolloutFile

Row = dict[str, Any]
Order = Literal["best", "worst"] | None

# What is shown of a rollout, beside its scores, their details and its length.
SHOWN = {
    "step",
    "group",
    "rollout",
    "row",
    "source",
    "prompt",
    "response",
    "finish_reason",
    "reward",
    "advantage",
    "messages",
    "episode",
}


class Episode(NamedTuple):
    """An episode from where it parts from the others of its group."""

    record: EpisodeRecord
    # Each with whether the policy wrote it.
    messages: list[tuple[Message, bool]]


def outline(file: RolloutFile, order: Order) -> list[list[Row]]:
    """Reads every group in that order, with only the numbers and rewards of its rollouts."""
    return groups_of(file.read(["group", "rollout", "reward"]), order)


def shown_columns(file: RolloutFile) -> list[str]:
    """Names the columns that are needed to show a rollout. None has a value for each token."""
    from_rewards = (SCORE_PREFIX, details_column(""))
    shown = [name for name in file.columns if name in SHOWN or name.startswith(from_rewards)]
    return [*shown, "response_length"]


def groups_of(rollouts: pa.Table, order: Order) -> list[list[Row]]:
    """Splits rollouts into their groups, and orders the groups and the rollouts in each.

    With no `order` that is by number. Otherwise it is by (mean) reward, with the unscored last.
    """
    by_number = sorted(rollouts.to_pylist(), key=lambda row: (row["group"], row["rollout"]))
    groups: dict[int, list[Row]] = {}
    for row in by_number:
        groups.setdefault(row["group"], []).append(row)
    if order is None:
        return list(groups.values())

    def rank(reward: float | None) -> tuple[bool, float]:
        """Returns the key to sort by: whether it is unscored, and then its place by reward."""
        if reward is None:
            return True, 0.0
        return False, -reward if order == "best" else reward

    ordered = sorted(groups.values(), key=lambda group: rank(mean_reward(group)))
    return [sorted(group, key=lambda row: rank(row["reward"])) for group in ordered]


def mean_reward(group: list[Row]) -> float | None:
    scored = [row["reward"] for row in group if row["reward"] is not None]
    return statistics.fmean(scored) if scored else None


def place_of(group: list[Row]) -> str:
    """Says where a group is in the job, and where its prompt is in the data."""
    first = group[0]
    place = f"step {first['step']}, group {first['group']}, row {first['row']}"
    return f"{place} ({first['source']})" if "source" in first else place


def episodes_of(group: list[Row]) -> tuple[list[Message], list[Episode]]:
    """Returns the prompt as far as a group's episodes share it, and then the rest of each."""
    chats = [json.loads(row["messages"]) for row in group]
    records = [EpisodeRecord.model_validate_json(row["episode"]) for row in group]
    first_turn = min((one.turns[0].message for one in records if one.turns), default=None)
    places = zip(*(chat[:first_turn] for chat in chats), strict=False)
    agreeing = itertools.takewhile(lambda each: each.count(each[0]) == len(each), places)
    shared = [each[0] for each in agreeing]
    episodes = []
    for chat, record in zip(chats, records, strict=True):
        own_places = {turn.message for turn in record.turns}
        rest = [(chat[place], place in own_places) for place in range(len(shared), len(chat))]
        episodes.append(Episode(record, rest))
    return shared, episodes


def calls_of(message: Message) -> list[tuple[str, str]]:
    """Returns the name of each tool that a message calls, with the arguments as JSON."""
    calls = calls_in(message)
    return [
        (call.get("name"), json.dumps(call.get("arguments"), ensure_ascii=False)) for call in calls
    ]


def length_of(row: Row, episode: Episode | None = None) -> str:
    """Says how long a rollout is, and how it ended unless that was in the usual way."""
    tokens = f"{row['response_length']} tokens"
    if episode is None:
        return f"{tokens}, cut off" if row["finish_reason"] == "length" else tokens
    count = len(episode.record.turns)
    turns = "1 turn" if count == 1 else f"{count} turns"
    return f"{tokens} in {turns}, ended: {episode.record.ending}"


def scores_of(row: Row) -> dict[str, float | None]:
    """Returns a rollout's score from each reward, by the reward's name."""
    return {
        column.removeprefix(SCORE_PREFIX): value
        for column, value in row.items()
        if column.startswith(SCORE_PREFIX)
    }


def details_of(row: Row) -> dict[str, object]:
    """Returns what the rewards gave beside a rollout's scores, by `REWARD: KEY`."""
    return {
        f"{name}: {key}": value
        for name in scores_of(row)
        for key, value in json.loads(row.get(details_column(name)) or "{}").items()
    }


def shortened(text: str, length: int) -> str:
    """Replaces the middle of a text that is longer than `length` with a note that says so."""
    excess = len(text) - length
    if excess <= 0:
        return text
    half = length // 2
    notice = f"\n[{excess:,} characters are left out here. `rollq rollouts` shows them.]\n"
    return text[:half] + notice + text[len(text) - half :]
