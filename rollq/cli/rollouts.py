"""`rollq rollouts`: a step's groups, to read in the terminal."""

import json
import statistics
import textwrap
from typing import Any, Literal

import pyarrow as pa

from rollq.api.summaries import number
from rollq.local.console import results, say
from rollq.schemas.rollouts import details_column, score_column

Row = dict[str, Any]
Order = Literal["best", "worst"] | None

MARGIN, SCORE = "  │ ", score_column("")


def groups_of(rollouts: pa.Table, order: Order) -> list[list[Row]]:
    """By id, or by mean reward with the unscored last. Within a group it is the same."""
    groups: dict[int, list[Row]] = {}
    for row in rollouts.sort_by([("group", "ascending"), ("rollout", "ascending")]).to_pylist():
        groups.setdefault(row["group"], []).append(row)
    if order is None:
        return list(groups.values())

    def rank(reward: float | None) -> tuple[bool, float]:
        return reward is None, (reward or 0.0) * (-1 if order == "best" else 1)

    ordered = sorted(groups.values(), key=lambda group: rank(_mean_reward(group)))
    return [sorted(group, key=lambda row: rank(row["reward"])) for group in ordered]


def show_group(group: list[Row]) -> None:
    first, mean = group[0], number(_mean_reward(group))
    title = f"step {first['step']}, group {first['group']}, row {first['row']}: mean reward {mean}"
    say(title, "bold", results)
    _quote(first["prompt"], "cyan")
    for row in group:
        scores = {k.removeprefix(SCORE): v for k, v in row.items() if k.startswith(SCORE)}
        parts = [f"reward {number(row['reward'])}"]
        parts += [f"{name} {number(score)}" for name, score in scores.items() if len(scores) > 1]
        parts += [f"advantage {row['advantage']:+.3f}"] if "advantage" in row else []
        parts += [
            f"{len(row['response_ids'])} tokens{', cut off' * (row['finish_reason'] == 'length')}"
        ]
        say(f"  {'  '.join(parts)}", "green" if row.get("advantage", 0) > 0 else "", results)
        _quote(row["response"])
        for name in scores:
            for key, value in json.loads(row.get(details_column(name)) or "{}").items():
                _quote(f"{name}: {key}: {value}", "dim")
    say("", console=results)


def _quote(text: str, style: str = "") -> None:
    """Behind a margin, so that no line of a model's can pass for one of ours."""
    say(textwrap.indent(text, MARGIN, lambda line: True).rstrip("\n") or MARGIN, style, results)


def _mean_reward(group: list[Row]) -> float | None:
    scored = [row["reward"] for row in group if row["reward"] is not None]
    return statistics.fmean(scored) if scored else None
