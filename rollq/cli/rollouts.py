"""Prints a step's groups for `rollq rollouts`."""

import textwrap

from rollq.api.summaries import number
from rollq.local.console import results, say
from rollq.pipeline.data.turns import REASONING_KEYS, Message
from rollq.workers.store import groups
from rollq.workers.store.groups import Order, Row
from rollq.workers.store.rollout_file import RolloutFile

__all__ = ["Order", "read_groups", "show_group"]

MARGIN = "  │ "


def read_groups(
    file: RolloutFile, order: Order, count: int, *, every_column: bool
) -> tuple[list[list[Row]], int]:
    """Reads only the first `count` groups in that order. Returns them, and how many there are."""
    outline = groups.outline(file, order)
    chosen = [group[0]["group"] for group in outline[:count]]
    columns = file.columns if every_column else groups.shown_columns(file)
    return groups.groups_of(file.read(columns, chosen), order), len(outline)


def show_group(group: list[Row]) -> None:
    """Prints a group's prompt, and then each of its responses with its scores."""
    first = group[0]
    title = groups.place_of(group)
    if groups.scores_of(first):
        title += f": mean reward {number(groups.mean_reward(group))}"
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
    shared, episodes = groups.episodes_of(group)
    for message in shared:
        _show_message(message, "cyan")
    for row, episode in zip(group, episodes, strict=True):
        _show_scores(row, episode)
        for message, is_of_policy in episode.messages:
            _show_message(message, "" if is_of_policy else "cyan")
        if episode.record.error:
            _quote(f"error: {episode.record.error}", "yellow")
        _show_details(row)


def _show_message(message: Message, style: str) -> None:
    """Prints who speaks outside the margin, and what they say behind it."""
    say(f"    {message['role']}", "dim", results)
    for key in filter(message.get, REASONING_KEYS):
        _quote(str(message[key]), "dim")
    calls = groups.calls_of(message)
    if message.get("content") or not calls:
        _quote(message.get("content") or "", style)
    for name, arguments in calls:
        say(f"    calls {name!r} with {arguments}", style, results)


def _show_scores(row: Row, episode: groups.Episode | None = None) -> None:
    scores = groups.scores_of(row)
    parts = [f"reward {number(row['reward'])}"] if scores else []
    if len(scores) > 1:
        parts += [f"{name} {number(score)}" for name, score in scores.items()]
    if "advantage" in row:  # An evaluation's rollouts have none.
        parts.append(f"advantage {row['advantage']:+.3f}")
    parts.append(groups.length_of(row, episode))
    style = "green" if row.get("advantage", 0) > 0 else ""
    say(f"  {'  '.join(parts)}", style, results)


def _show_details(row: Row) -> None:
    for label, value in groups.details_of(row).items():
        _quote(f"{label}: {value}", "dim")


def _quote(text: str, style: str = "") -> None:
    """Prints text behind a margin, so that no line of a model's can pass for one of ours."""
    quoted = textwrap.indent(text, MARGIN, predicate=lambda line: True).rstrip("\n")
    say(quoted or MARGIN, style, results)
