"""The rewards that need only the response, or that and its gold."""

import re

from rollq.pipeline.data.columns import text_of
from rollq.schemas.sections.rewards import ExactReward, LengthReward, RegexReward


def last_match(pattern: str, text: str) -> str | None:
    """Its first group, if the pattern has groups."""
    matches = list(re.finditer(pattern, text, re.DOTALL))
    if not matches:
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])


def exact(reward: ExactReward, response: str, gold: object) -> float | None:
    def plain(text: str) -> str:
        text = " ".join(text.split())
        return text.casefold() if reward.ignore_case else text

    if gold is None:
        return None
    answer = last_match(reward.extract, response) if reward.extract else response
    golds = gold if isinstance(gold, list) else [gold]
    return float(answer is not None and plain(answer) in (plain(text_of(one)) for one in golds))


def regex(reward: RegexReward, response: str) -> float:
    find = re.fullmatch if reward.whole else re.search
    return float(bool(find(reward.pattern, response.strip() if reward.whole else response, re.S)))


def has_format(tags: list[str], prompt_ending: str, response: str) -> float:
    """Each tag opens and closes once, in order, around some text and with none between them."""
    marks = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]
    parts = re.split(
        f"({'|'.join(map(re.escape, marks))})", _opened(tags, prompt_ending) + response
    )
    if parts[1::2] != marks:
        return 0.0
    *texts, rest = (bool(part.strip()) for part in parts[::2])
    return float(texts == [False, True] * len(tags) and rest == _needs_answer(tags))


def in_format(tags: list[str], prompt_ending: str) -> str:
    """A response that has the format."""
    text = "".join(f"<{tag}>Yes.</{tag}>" for tag in tags) + "Yes." * _needs_answer(tags)
    return text.removeprefix(_opened(tags, prompt_ending))


def _opened(tags: list[str], prompt_ending: str) -> str:
    return f"<{tags[0]}>" if prompt_ending.rstrip().endswith(f"<{tags[0]}>") else ""


def _needs_answer(tags: list[str]) -> bool:
    """After thinking alone there must be an answer, and after an answer in tags nothing."""
    return tags[-1].startswith("think")


def length_penalty(reward: LengthReward, max_new_tokens: int, tokens: int) -> float:
    span = (reward.max_tokens or max_new_tokens) - reward.free_tokens
    return 0.0 - min(1.0, max(0, tokens - reward.free_tokens) / span)


def repetition_penalty(size: int, token_ids: list[int]) -> float:
    ngrams = [tuple(token_ids[start : start + size]) for start in range(len(token_ids) - size + 1)]
    return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0
