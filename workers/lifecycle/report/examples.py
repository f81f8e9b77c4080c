"""Chooses the groups that a report shows, and turns them into passages of text."""

import html
import json
import statistics
from collections.abc import Collection
from typing import NamedTuple

from rollq.pipeline.data.columns import text_of
from rollq.pipeline.data.row_texts import reference_answer
from rollq.pipeline.data.turns import REASONING_KEYS, Message
from rollq.schemas.errors import printable
from rollq.schemas.job import Job
from rollq.workers.plan.records import Record
from rollq.workers.store import groups
from rollq.workers.store.groups import Row
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.rollout_file import RolloutFile

# The most bytes of HTML that a group's texts take: 16 responses of 16,000 tokens fit. In a group
# with more, the longest lose their middle.
GROUP_BYTES = 1_200_000
# After the best and the worst group, others are added while all of them stay within this.
EXTRAS_BYTES = 500_000
# With more than these, the middle ones are left out.
MAX_ROLLOUTS = 64
MAX_PASSAGES = 200


class Passage(NamedTuple):
    """Some text of a user, a model, a tool or a reward."""

    # What it is, such as a role. It may be empty.
    label: str
    text: str
    is_of_policy: bool = False


class Rollout(NamedTuple):
    reward: float | None
    advantage: float | None
    scores: dict[str, float | None]
    # Its length, and how it ended.
    summary: str
    passages: list[Passage]


class Group(NamedTuple):
    # Why it was chosen.
    title: str
    place: str
    mean_reward: float | None
    # Its prompt and its reference answer.
    passages: list[Passage]
    rollouts: list[Rollout]
    rollouts_left_out: int

    @property
    def all_passages(self) -> list[Passage]:
        return [*self.passages, *(one for rollout in self.rollouts for one in rollout.passages)]


def examples(job_store: JobStore, job: Job, record: Record) -> list[Group]:
    """Reads the groups to show of a step or an evaluation, and no others."""
    with job_store.open_rollouts(record, in_part=True) as file:
        titles = _choose(groups.outline(file, "best"))
        rollouts = file.read(groups.shown_columns(file), titles)
        answers = _reference_answers(file, job, titles)
    by_number = {rows[0]["group"]: rows for rows in groups.groups_of(rollouts, "best")}
    shown: list[Group] = []
    size = 0
    for number, title in titles.items():
        group = _cut_to_fit(_group(job, title, by_number[number], answers[number]))
        size += _html_bytes(group)
        if len(shown) < 2 or size <= EXTRAS_BYTES:
            shown.append(group)
    return shown


def _reference_answers(
    file: RolloutFile, job: Job, numbers: Collection[int]
) -> dict[int, str | None]:
    """Returns each group's reference answer. Its row may be large, and so is read only once."""
    answers = {}
    for part in file.parts(["group", "data"], numbers):
        for number, row in zip(part["group"].to_pylist(), part["data"], strict=True):
            if number not in answers:
                answers[number] = reference_answer(job, json.loads(row.as_py()))
    return answers


def _choose(ranked: list[list[Row]]) -> dict[int, str]:
    """Returns the numbers of the groups to show, each with why, the most wanted first."""
    scored = [rows for rows in ranked if groups.mean_reward(rows) is not None]
    if not scored:
        return {rows[0]["group"]: "Example" for rows in ranked[:3]}
    wanted = [("Best", scored[0]), ("Worst", scored[-1])]
    # The best and the worst often have equal rewards throughout, and then teach nothing.
    widest = max(scored, key=_spread)
    if _spread(widest):
        wanted.append(("Most varied", widest))
    if len(scored) >= 4:
        wanted += [("Second best", scored[1]), ("Second worst", scored[-2])]
    titles: dict[int, str] = {}
    for title, rows in wanted:
        titles.setdefault(rows[0]["group"], title)
    return titles


def _spread(rows: list[Row]) -> float:
    return float(statistics.pstdev(row["reward"] for row in rows if row["reward"] is not None))


def _group(job: Job, title: str, rows: list[Row], answer: str | None) -> Group:
    first = rows[0]
    left_out = max(0, len(rows) - MAX_ROLLOUTS)
    shown = [*rows[: MAX_ROLLOUTS // 2], *rows[-MAX_ROLLOUTS // 2 :]] if left_out else rows
    if "episode" in first:
        shared, episodes = groups.episodes_of(shown)
        passages = [passage for message in shared for passage in _of_message(message)]
        rollouts = [_of_episode(job, *pair) for pair in zip(shown, episodes, strict=True)]
    else:
        passages = [Passage("prompt", first["prompt"])]
        rollouts = [_of_response(job, row) for row in shown]
    if answer is not None:
        passages.append(Passage("reference answer", answer))
    place = groups.place_of(rows)
    return Group(title, place, groups.mean_reward(rows), _bounded(passages), rollouts, left_out)


def _of_response(job: Job, row: Row) -> Rollout:
    return _rollout(job, row, groups.length_of(row), [Passage("", row["response"], True)])


def _of_episode(job: Job, row: Row, episode: groups.Episode) -> Rollout:
    passages = [
        passage
        for message, is_of_policy in episode.messages
        for passage in _of_message(message, is_of_policy=is_of_policy)
    ]
    if episode.record.error:
        passages.append(Passage("error", episode.record.error))
    return _rollout(job, row, groups.length_of(row, episode), passages)


def _rollout(job: Job, row: Row, summary: str, passages: list[Passage]) -> Rollout:
    details = [Passage(label, text_of(value)) for label, value in groups.details_of(row).items()]
    # Demonstrations all count the same, and an evaluation has no advantages.
    advantage = row.get("advantage") if job.algorithm.samples_responses else None
    scores = groups.scores_of(row)
    return Rollout(row["reward"], advantage, scores, summary, _bounded([*passages, *details]))


def _of_message(message: Message, *, is_of_policy: bool = False) -> list[Passage]:
    role = message["role"]
    texts = [(f"{role} thinks", message[key]) for key in REASONING_KEYS if message.get(key)]
    calls = groups.calls_of(message)
    if message.get("content") or not calls:
        texts.append((role, message.get("content") or ""))
    texts += [(f"{role} calls", f"{name} {arguments}") for name, arguments in calls]
    return [Passage(label, text_of(text), is_of_policy) for label, text in texts]


def _bounded(passages: list[Passage]) -> list[Passage]:
    excess = len(passages) - MAX_PASSAGES
    if excess <= 0:
        return passages
    notice = Passage("", f"[{excess:,} passages are left out here. `rollq rollouts` shows them.]")
    return [*passages[: MAX_PASSAGES // 2], notice, *passages[-MAX_PASSAGES // 2 :]]


def _cut_to_fit(group: Group) -> Group:
    """Shortens a group's longest texts until all of them fit GROUP_BYTES."""
    longest = max(len(passage.text) for passage in group.all_passages)
    length = min(longest, GROUP_BYTES)
    cut = _cut_to(group, length)
    while length and _html_bytes(cut) > GROUP_BYTES:
        length = length * 3 // 4
        cut = _cut_to(group, length)
    return cut


def _cut_to(group: Group, length: int) -> Group:
    def cut(passages: list[Passage]) -> list[Passage]:
        return [
            passage._replace(text=groups.shortened(passage.text, length)) for passage in passages
        ]

    rollouts = [rollout._replace(passages=cut(rollout.passages)) for rollout in group.rollouts]
    return group._replace(passages=cut(group.passages), rollouts=rollouts)


def _html_bytes(group: Group) -> int:
    texts = (passage.label + passage.text for passage in group.all_passages)
    return sum(len(html.escape(printable(text)).encode()) for text in texts)
