"""The rewards that ask a server: `http` and `judge`."""

import re
import reprlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollq.pipeline.data.columns import text_of, value_at
from rollq.pipeline.data.conversation import as_messages, as_text, prompt_of, with_system_prompt
from rollq.pipeline.rewards.endpoint import Endpoint, RequestFailed, Unavailable
from rollq.pipeline.rewards.interface import LoadedReward, Outcome, Rollout
from rollq.pipeline.rewards.rules import last_match
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.rewards import HttpReward, JudgeReward
from rollq.schemas.template import fields_of, fill

SCORE = r"(?i)\bscore\b[\"'*\s]*[:=][\"'*\s]*(-?\d+(?:[.,]\d+)?(?: ?/ ?\d+)?)"


def load_http_reward(reward: HttpReward, data: DataConfig) -> LoadedReward:
    endpoint = Endpoint(reward.url, reward)

    def score(rollouts: Sequence[Rollout]) -> Any:
        body = {
            "prompts": [prompt_of(data, rollout["data"]) for rollout in rollouts],
            "completions": [rollout["response"] for rollout in rollouts],
            "data": [rollout["data"] for rollout in rollouts],
        }
        try:
            reply = endpoint.post(body)
        except Unavailable as error:
            # Not raised, which would have each rollout tried again alone.
            return [Outcome(error=str(error))] * len(rollouts)
        return (
            reply.get("scores", reply.get("rewards", reply)) if isinstance(reply, dict) else reply
        )

    return LoadedReward(score)


def load_judge(reward: JudgeReward, data: DataConfig) -> LoadedReward:
    endpoint = Endpoint(f"{reward.base_url.rstrip('/')}/chat/completions", reward)
    settings = {"model": reward.model, "temperature": 0, "max_tokens": 1024, **reward.request}
    settings = {key: value for key, value in settings.items() if value is not None}
    threads = ThreadPoolExecutor(reward.concurrency)

    def judge(rollout: Rollout) -> Outcome:
        row = rollout["data"]
        values = {"prompt": as_text(prompt_of(data, row)), "response": rollout["response"]}
        if "answer" in fields_of(reward.template):
            if (gold := value_at(row, str(reward.answer_column))) is None:
                return Outcome()
            values["answer"] = text_of(gold)
        question = fill(
            reward.template,
            lambda name: values[name] if name in values else text_of(value_at(row, name)),
        )
        messages = with_system_prompt(as_messages(question), reward.system_prompt)
        try:
            return read_verdict(reward, endpoint.post({**settings, "messages": messages}))
        except RequestFailed as error:
            return Outcome(error=str(error))

    return LoadedReward(lambda rollouts: list(threads.map(judge, rollouts)))


def read_verdict(reward: JudgeReward, reply: Any) -> Outcome:
    try:
        choice = reply["choices"][0]
        text = choice["message"]["content"] or ""
        # A judge that thinks aloud may try out verdicts before it gives one.
        verdict = last_match(_pattern(reward), text.rpartition("</think>")[2])
    except (LookupError, TypeError, AttributeError):
        return Outcome(error=f"the reply is no chat completion: {reprlib.repr(reply)}")
    details = {"rationale": text}
    # Unless the verdict is all of it, the judge had not made up its mind.
    if choice.get("finish_reason") == "length" and text.strip() != verdict:
        return Outcome(None, details, "the judge's reply was cut off: raise request.max_tokens")
    if verdict is None:
        return Outcome(None, details, f"no verdict in the judge's reply {text[-100:]!r}.")
    if reward.choices:
        scores = {word.casefold(): score for word, score in reward.choices.items()}
        if (score := scores.get(verdict.strip().casefold())) is None:
            return Outcome(None, details, f"the verdict {verdict[:100]!r} is none of its choices")
        return Outcome(score, details)
    worst, best = reward.scale
    try:
        number, _, out_of = verdict.partition("/")
        is_on_scale = float(out_of or best) == best
        score = (float(number) - worst) / (best - worst)
    except ValueError:
        return Outcome(None, details, f"the verdict {verdict[:100]!r} is no number")
    if not (is_on_scale and 0 <= score <= 1):
        return Outcome(None, details, f"the verdict {verdict[:100]} is outside its scale")
    return Outcome(score, details)


def _pattern(reward: JudgeReward) -> str:
    if reward.score_pattern or not reward.choices:
        return reward.score_pattern or SCORE
    words = sorted(reward.choices, key=len, reverse=True)
    # The choice A must not be found in "a good answer".
    either = "|".join(f"(?{'i' * (len(word) > 1)}:{re.escape(word)})" for word in words)
    return rf"(?<!\w)(?:{either})(?!\w)"
