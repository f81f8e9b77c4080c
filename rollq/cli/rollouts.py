"""Orders and prints a step's groups for `rollq rollouts`."""

import itertools
import json
import statistics
import textwrap
from typing import Any, Literal

import pyarrow as pa

from rollq.api.summaries import number
from rollq.local.console import results, say
from rollq.pipeline.data.turns import REASONING_KEYS, Message
from rollq.schemas.episodes import EpisodeRecord
from rollq.schemas.rollouts import SCORE_PREFIX, details_column
from rollq.workers.store.rollout_file import RolloutFile

Row = dict[str, Any]
Order = Literal["best", "worst"] | None

MARGIN = "  │ "
# What `show_group` prints of a rollout, beside its scores, their details and its length.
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


def read_groups(
    file: RolloutFile, order: Order, count: int, *, every_column: bool
) -> tuple[list[list[Row]], int]:
    """Reads only the first `count` groups in that order. Returns them, and how many there are."""
    outline = groups_of(file.read(["group", "rollout", "reward"]), order)
    chosen = [group[0]["group"] for group in outline[:count]]
    from_rewards = (SCORE_PREFIX, details_column(""))
    shown = [name for name in file.columns if name in SHOWN or name.startswith(from_rewards)]
    columns = file.columns if every_column else [*shown, "response_length"]
    return groups_of(file.read(columns, chosen), order), len(outline)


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

    ordered = sorted(groups.values(), key=lambda group: rank(_mean_reward(group)))
    return [sorted(group, key=lambda row: rank(row["reward"])) for group in ordered]


def show_group(group: list[Row]) -> None:
    """Prints a group's prompt, and then each of its responses with its scores."""
    first = group[0]
    title = f"step {first['step']}, group {first['group']}, row {first['row']}"
    if "source" in first:
        title += f" ({first['source']})"
    if any(column.startswith(SCORE_PREFIX) for column in first):
        title += f": mean reward {number(_mean_reward(group))}"
    say(title, "bold", results)
    if "episode" in first:
        _show_episodes(group)
    else:
        _quote(first["prompt"], "cyan")
        for row in group:
            _show_scores(row)
            _quote(row["response"])
            _show_details(row)
    say("", console=results)


def _show_episodes(group: list[Row]) -> None:
    """Prints the prompt as far as a group's episodes share it, and then the rest of each."""
    chats = [json.loads(row["messages"]) for row in group]
    episodes = [EpisodeRecord.model_validate_json(row["episode"]) for row in group]
    first_turn = min((one.turns[0].message for one in episodes if one.turns), default=None)
    places = zip(*(chat[:first_turn] for chat in chats), strict=False)
    agreeing = itertools.takewhile(lambda each: each.count(each[0]) == len(each), places)
    shared = [each[0] for each in agreeing]
    for message in shared:
        _show_message(message, "cyan")
    for row, chat, episode in zip(group, chats, episodes, strict=True):
        turns = "1 turn" if len(episode.turns) == 1 else f"{len(episode.turns)} turns"
        _show_scores(row, f" in {turns}, ended: {episode.ending}")
        own_places = {turn.message for turn in episode.turns}
        for place in range(len(shared), len(chat)):
            _show_message(chat[place], "" if place in own_places else "cyan")
        if episode.error:
            _quote(f"error: {episode.error}", "yellow")
        _show_details(row)


def _show_message(message: Message, style: str) -> None:
    """Prints who speaks outside the margin, and what they say behind it."""
    say(f"    {message['role']}", "dim", results)
    for key in filter(message.get, REASONING_KEYS):
        _quote(str(message[key]), "dim")
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    if message.get("content") or not calls:
        _quote(message.get("content") or "", style)
    for call in calls:
        arguments = json.dumps(call.get("arguments"), ensure_ascii=False)
        say(f"    calls {call.get('name')!r} with {arguments}", style, results)


def _show_scores(row: Row, ending: str = "") -> None:
    scores = _scores_of(row)
    parts = [f"reward {number(row['reward'])}"] if scores else []
    if len(scores) > 1:
        parts += [f"{name} {number(score)}" for name, score in scores.items()]
    if "advantage" in row:  # An evaluation's rollouts have none.
        parts.append(f"advantage {row['advantage']:+.3f}")
    cut_off = ", cut off" if row["finish_reason"] == "length" else ""
    parts.append(f"{row['response_length']} tokens{ending or cut_off}")
    style = "green" if row.get("advantage", 0) > 0 else ""
    say(f"  {'  '.join(parts)}", style, results)


def _show_details(row: Row) -> None:
    for name in _scores_of(row):
        details = json.loads(row.get(details_column(name)) or "{}")
        for key, value in details.items():
            _quote(f"{name}: {key}: {value}", "dim")


def _scores_of(row: Row) -> dict[str, float | None]:
    return {
        column.removeprefix(SCORE_PREFIX): value
        for column, value in row.items()
        if column.startswith(SCORE_PREFIX)
    }


def _quote(text: str, style: str = "") -> None:
    """Prints text behind a margin, so that no line of a model's can pass for one of ours."""
    quoted = textwrap.indent(text, MARGIN, predicate=lambda line: True).rstrip("\n")
    say(quoted or MARGIN, style, results)


def _mean_reward(group: list[Row]) -> float | None:
    scored = [row["reward"] for row in group if row["reward"] is not None]
    return statistics.fmean(scored) if scored else None
