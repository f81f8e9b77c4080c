"""Scores by asking a server, for the `http` and `judge` rewards."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollq.pipeline.data.columns import text_of, value_at
from rollq.pipeline.data.conversation import as_messages, conversation_of, with_system_prompt
from rollq.pipeline.rewards.chat_api import ChatApi, text_of_message
from rollq.pipeline.rewards.chats import whole_chat
from rollq.pipeline.rewards.endpoint import Endpoint, RequestFailed, Unavailable
from rollq.pipeline.rewards.interface import LoadedReward, Needs, Outcome, Rollout
from rollq.pipeline.rewards.reasoning import after_reasoning
from rollq.pipeline.rewards.rules import last_match
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.remote_rewards import HttpReward, JudgeReward
from rollq.schemas.template import fields_of, fill

# Finds such verdicts as `Score: 7`, `**Score:** 2.5/10` and `"score": 7`.
DEFAULT_SCORE_PATTERN = r"(?i)\bscore\b[\"'*\s]*[:=][\"'*\s]*(-?\d+(?:[.,]\d+)?(?: ?/ ?\d+)?)"


def load_http_reward(reward: HttpReward, data: DataConfig) -> LoadedReward:
    """Loads a reward that posts each micro-batch to a URL, which replies with the scores."""
    endpoint = Endpoint(reward.url, reward)

    def score(rollouts: Sequence[Rollout]) -> Any:
        body: dict[str, Any] = {
            "prompts": [conversation_of(data, rollout["data"]).prompt for rollout in rollouts],
            "completions": [rollout["response"] for rollout in rollouts],
            "data": [rollout["data"] for rollout in rollouts],
        }
        if "chat" in rollouts[0]:
            body["messages"] = [whole_chat(data, rollout) for rollout in rollouts]
        try:
            reply = endpoint.post(body)
        except Unavailable as error:
            # Not raised, which would have each rollout tried again alone.
            return [Outcome(error=str(error))] * len(rollouts)
        if isinstance(reply, dict):
            for key in ("scores", "rewards"):
                if key in reply:
                    return reply[key]
        return reply

    return LoadedReward(score, Needs(calls="groups"))


def load_judge(reward: JudgeReward, data: DataConfig) -> LoadedReward:
    """Loads a reward that asks a chat model about each rollout, several at a time."""
    api = ChatApi(reward)
    threads = ThreadPoolExecutor(reward.concurrency)

    def judge(rollout: Rollout) -> Outcome:
        row = rollout["data"]
        values = {"prompt": conversation_of(data, row).text, "response": rollout["response"]}
        if "answer" in fields_of(reward.template):
            reference_answer = value_at(row, str(reward.answer_column))
            if reference_answer is None:
                return Outcome()
            values["answer"] = text_of(reference_answer)

        def text_for(name: str) -> str:
            return values[name] if name in values else text_of(value_at(row, name))

        question = fill(reward.template, text_for)
        messages = with_system_prompt(as_messages(question), reward.system_prompt)
        try:
            return read_verdict(reward, api.complete(messages))
        except RequestFailed as error:
            return Outcome(error=str(error))

    return LoadedReward(lambda rollouts: list(threads.map(judge, rollouts)))


def read_verdict(reward: JudgeReward, reply: Any) -> Outcome:
    """Turns a judge's chat completion into an outcome. The last verdict in it counts."""
    try:
        choice = reply["choices"][0]
        text = text_of_message(choice["message"])
        # A judge that thinks aloud may try out verdicts before it gives one.
        verdict = last_match(_verdict_pattern(reward), after_reasoning(text))
    except (LookupError, TypeError, AttributeError):
        return Outcome(error=f"the reply is no chat completion: {reprlib.repr(reply)}")
    details = {"rationale": text}
    if choice.get("finish_reason") == "content_filter":
        return Outcome(None, details, "the judge's reply was cut by its server's content filter")
    # Unless the verdict is all of it, the judge had not made up its mind.
    if choice.get("finish_reason") == "length" and text.strip() != verdict:
        return Outcome(None, details, "the judge's reply was cut off: raise request.max_tokens")
    if verdict is None:
        return Outcome(None, details, f"no verdict in the judge's reply {text[-100:]!r}.")
    if reward.choices:
        return _score_choice(reward.choices, verdict, details)
    return _score_on_scale(reward, verdict, details)


def _score_choice(choices: Mapping[str, float], verdict: str, details: dict[str, Any]) -> Outcome:
    scores = {word.casefold(): score for word, score in choices.items()}
    score = scores.get(verdict.strip().casefold())
    if score is None:
        return Outcome(None, details, f"the verdict {verdict[:100]!r} is none of its choices")
    return Outcome(score, details)


def _score_on_scale(reward: JudgeReward, verdict: str, details: dict[str, Any]) -> Outcome:
    """Maps a verdict such as "7" or "7/10" from the judge's scale to a score from 0 to 1."""
    worst, best = reward.scale
    number, _, out_of = verdict.partition("/")
    try:
        is_on_scale = float(out_of or best) == best
        score = (float(number) - worst) / (best - worst)
    except ValueError:
        return Outcome(None, details, f"the verdict {verdict[:100]!r} is no number")
    if not (is_on_scale and 0 <= score <= 1):
        return Outcome(None, details, f"the verdict {verdict[:100]} is outside its scale")
    return Outcome(score, details)


def _verdict_pattern(reward: JudgeReward) -> str:
    if reward.score_pattern:
        return reward.score_pattern
    if not reward.choices:
        return DEFAULT_SCORE_PATTERN
    alternatives = []
    for word in sorted(reward.choices, key=len, reverse=True):
        # A single letter keeps its case: the choice A must not be found in "a good answer".
        flags = "i" if len(word) > 1 else ""
        alternatives.append(f"(?{flags}:{re.escape(word)})")
    return rf"(?<!\w)(?:{'|'.join(alternatives)})(?!\w)"
