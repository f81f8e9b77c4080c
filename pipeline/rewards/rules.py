"""Scores by simple rules, which need only the response and at most its reference answer."""

import re

from rollq.pipeline.data.columns import text_of
from rollq.schemas.sections.rewards import ExactReward, LengthReward, RegexReward


def last_match(pattern: str, text: str) -> str | None:
    """Returns the last match of a pattern, or the first group that took part in it."""
    matches = list(re.finditer(pattern, text, re.DOTALL))
    if not matches:
        return None
    last = matches[-1]
    groups = [group for group in last.groups() if group is not None]
    return groups[0] if groups else last[0]


def exact(reward: ExactReward, response: str, reference_answer: object) -> float | None:
    """Returns 1 if the answer is the reference answer, or one of a list of them, else 0.

    Without a reference answer it returns None.
    """

    def plain(text: str) -> str:
        text = " ".join(text.split())
        return text.casefold() if reward.ignore_case else text

    if reference_answer is None:
        return None
    answer = last_match(reward.extract, response) if reward.extract else response
    if answer is None:
        return 0.0
    accepted = reference_answer if isinstance(reference_answer, list) else [reference_answer]
    return float(plain(answer) in (plain(text_of(one)) for one in accepted))


def regex(reward: RegexReward, response: str) -> float:
    """Returns 1 if the response matches the pattern, else 0."""
    if reward.whole:
        match = re.fullmatch(reward.pattern, response.strip(), re.DOTALL)
    else:
        match = re.search(reward.pattern, response, re.DOTALL)
    return 1.0 if match else 0.0


def has_format(tags: list[str], prompt_ending: str, response: str) -> float:
    """Returns 1 if each tag opens and closes once, in order, around text and with none between."""
    marks = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]
    any_mark = "|".join(map(re.escape, marks))
    # With a group in the pattern, texts and marks take turns in the result.
    parts = re.split(f"({any_mark})", _opened_by_prompt(tags, prompt_ending) + response)
    if parts[1::2] != marks:
        return 0.0
    *texts, ending = [part.strip() for part in parts[::2]]
    before_tags = texts[::2]
    inside_tags = texts[1::2]
    if any(before_tags) or not all(inside_tags):
        return 0.0
    return float(bool(ending) == _needs_answer(tags))


def response_in_format(tags: list[str], prompt_ending: str) -> str:
    """Makes up a response that has the format."""
    text = "".join(f"<{tag}>Yes.</{tag}>" for tag in tags)
    if _needs_answer(tags):
        text += "Yes."
    return text.removeprefix(_opened_by_prompt(tags, prompt_ending))


def _opened_by_prompt(tags: list[str], prompt_ending: str) -> str:
    """Returns the first tag's opening mark if the prompt ends with it, or else nothing."""
    opening = f"<{tags[0]}>"
    return opening if prompt_ending.rstrip().endswith(opening) else ""


def _needs_answer(tags: list[str]) -> bool:
    """Tells whether text must follow the last tag: after thinking it must, and else it may not."""
    return tags[-1].startswith("think")


def length_penalty(reward: LengthReward, max_new_tokens: int, tokens: int) -> float:
    """Returns a penalty that falls evenly from 0 at `free_tokens` to -1 at the most tokens."""
    span = (reward.max_tokens or max_new_tokens) - reward.free_tokens
    excess = max(0, tokens - reward.free_tokens)
    # Subtracting from 0.0 gives 0.0 where a minus sign would give -0.0.
    return 0.0 - min(1.0, excess / span)


def repetition_penalty(size: int, token_ids: list[int]) -> float:
    """Returns minus the share of the n-grams of this size that repeat an earlier one."""
    ngrams = [tuple(token_ids[start : start + size]) for start in range(len(token_ids) - size + 1)]
    if not ngrams:
        return 0.0
    return len(set(ngrams)) / len(ngrams) - 1
