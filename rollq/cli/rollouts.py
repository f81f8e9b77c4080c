"""Orders and prints a step's groups for `rollq rollouts`."""

import json
import statistics
import textwrap
from typing import Any, Literal

import pyarrow as pa

from rollq.api.summaries import number
from rollq.local.console import results, say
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
    _quote(first["prompt"], "cyan")
    for row in group:
        _show_rollout(row)
    say("", console=results)


def _show_rollout(row: Row) -> None:
    scores = {
        column.removeprefix(SCORE_PREFIX): value
        for column, value in row.items()
        if column.startswith(SCORE_PREFIX)
    }
    parts = [f"reward {number(row['reward'])}"] if scores else []
    if len(scores) > 1:
        parts += [f"{name} {number(score)}" for name, score in scores.items()]
    if "advantage" in row:  # An evaluation's rollouts have none.
        parts.append(f"advantage {row['advantage']:+.3f}")
    cut_off = ", cut off" if row["finish_reason"] == "length" else ""
    parts.append(f"{row['response_length']} tokens{cut_off}")
    style = "green" if row.get("advantage", 0) > 0 else ""
    say(f"  {'  '.join(parts)}", style, results)
    _quote(row["response"])
    for name in scores:
        details = json.loads(row.get(details_column(name)) or "{}")
        for key, value in details.items():
            _quote(f"{name}: {key}: {value}", "dim")


def _quote(text: str, style: str = "") -> None:
    """Prints text behind a margin, so that no line of a model's can pass for one of ours."""
    quoted = textwrap.indent(text, MARGIN, predicate=lambda line: True).rstrip("\n")
    say(quoted or MARGIN, style, results)


def _mean_reward(group: list[Row]) -> float | None:
    scored = [row["reward"] for row in group if row["reward"] is not None]
    return statistics.fmean(scored) if scored else None
