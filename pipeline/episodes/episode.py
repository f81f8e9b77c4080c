"""One episode as its worker sees it: the turns that it asks for, their limits, and its record."""

import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.conversation import conversation_of, with_system_prompt
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.engines.interface import Request, Response
from rollq.pipeline.episodes.history import History, Prompt, Renderer, Run, Segment, Variables
from rollq.pipeline.episodes.parsing import TurnParser
from rollq.pipeline.episodes.protocol import (
    EMPTY_TURNS,
    Asking,
    Called,
    Ended,
    Limit,
    Opening,
    Reply,
)
from rollq.pipeline.seeds import derive_seed, rollout_seed
from rollq.schemas.episodes import EpisodeRecord, ToolCall, Turn
from rollq.schemas.errors import InputError, describe, valid_text
from rollq.schemas.job import Job

NO_TURN = "no request for a turn. Have the agent call base_url"
# An agent that catches every error would else ask for ever.
MAX_REFUSALS = EMPTY_TURNS + 20


class Rules:
    """What all the episodes of a job's training, or of its evaluations, have in common."""

    def __init__(self, job: Job, tokenizer: Tokenizer, columns: Sequence[str]) -> None:
        """`columns` are all that any row of the data has."""
        assert job.environment
        self.columns = columns
        self.job = job
        self.environment = job.environment
        self.tokenizer = tokenizer
        self.renderer = Renderer(tokenizer)
        self.parser = TurnParser(job.environment, tokenizer)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """One rollout to play. Each attempt at it is an `Episode`."""

    rules: Rules
    opening: Opening
    # The row's variables for the chat template.
    variables: Variables
    # The step that its seeds are for, and its number in its group.
    seed_step: int
    rollout: int = 0


def task_of(rules: Rules, row: Row, seed_step: int, group: int, finished_steps: int) -> Task:
    """Returns the task of a group's first rollout."""
    job = rules.job
    conversation = conversation_of(job.data, row)
    opening = Opening(
        row=dict.fromkeys(rules.columns) | row,
        messages=with_system_prompt(conversation.messages, job.data.system_prompt),
        # NumPy takes no more than 32 bits.
        seed=derive_seed("environment", job.seed, seed_step, group) % 2**32,
        group=group,
        finished_steps=finished_steps,
    )
    return Task(rules, opening, conversation.variables, seed_step)


class _Pending(NamedTuple):
    """A turn that is being sampled."""

    asking: Asking
    prompt: Prompt
    start: float


class Episode:
    """The state of one attempt at a task. It waits for nothing, and is told all that happens."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._rules = task.rules
        self.history = History(task.rules.renderer)
        self.record = EpisodeRecord(started_at=time.time())
        self.warnings: dict[str, str] = {}
        self._began = time.monotonic()
        self._pending: _Pending | None = None
        # The limit that has cut a turn off or refused one, if any has.
        self._limit_met: Limit | None = None
        self._last_text = ""
        # The requests that have got no turn, since the last that did.
        self._refusals = 0

    @property
    def is_stuck(self) -> bool:
        return self._refusals > MAX_REFUSALS

    def ask(self, asking: Asking) -> Request | Reply:
        """Returns the request for the engine, or the reply if there is to be no such turn."""
        request = self._request_for(asking)
        self._refusals = self._refusals + 1 if isinstance(request, Reply) else 0
        return request

    def _request_for(self, asking: Asking) -> Request | Reply:
        job = self._rules.job
        variables = self.task.variables
        if asking.tools is not None:
            variables = variables | {"tools": asking.tools or None}
        if self._limit_met:
            return Reply(limit=self._limit_met)
        if len(self.record.turns) >= self._rules.environment.max_turns:
            return self._refusal("max_turns")
        try:
            prompt = self.history.prompt(asking.messages, variables)
        except (InputError, RecursionError) as error:
            return Reply(error=describe(error))
        room = job.generate.max_new_tokens - self.history.new_tokens - prompt.new_tokens
        if room < 1:
            return self._refusal("length")
        self._pending = _Pending(asking, prompt, self._seconds())
        place = (self.task.seed_step, self.task.opening.group, self.task.rollout)
        return Request(
            prompt_ids=prompt.ids,
            seed=rollout_seed(job.seed, *place, turn=len(self.record.turns)),
            max_new_tokens=min(room, asking.max_tokens or room),
            eos_ids=self._rules.tokenizer.eos_ids,
            stop=[*job.generate.stop, *asking.stop],
        )

    def answer(self, response: Response) -> Reply:
        """Adds the turn that the engine has sampled, and returns it for the episode's process."""
        assert self._pending
        rules = self._rules
        asking, prompt, start = self._pending
        self._pending = None
        ids = response.token_ids.tolist()
        is_cut_off = response.finish_reason == "length"
        tools = prompt.variables.get("tools", rules.environment.tool_schemas) or []
        message, has_invalid_call = rules.parser.parse(
            prompt.text, ids, tools if asking.may_call else [], is_cut_off=is_cut_off
        )
        is_shortened = any(stop in message["content"] for stop in asking.stop)
        for stop in asking.stop:
            message["content"] = message["content"].partition(stop)[0]
        self.history.add(prompt, response, message, is_shortened=is_shortened)
        self._last_text = rules.tokenizer.decode(ids)
        place = len(self.history.messages) - 1
        turn = Turn(message=place, tokens=len(ids), start=start, seconds=self._seconds() - start)
        self.record.turns.append(turn)

        limit: Limit | None = None
        if self.history.new_tokens >= rules.job.generate.max_new_tokens:
            limit = "length"
            self._limit_met = limit if is_cut_off else self._limit_met
        elif len(self.record.turns) >= rules.environment.max_turns:
            limit = "max_turns"
        return Reply(
            message, self._last_text, ids, len(prompt.ids), is_cut_off, has_invalid_call, limit
        )

    def note_call(self, called: Called) -> None:
        turn = len(self.record.turns) - 1
        name = valid_text(called.name)
        self.record.calls.append(
            ToolCall(turn=turn, name=name, seconds=called.seconds, failed=called.failed)
        )

    def end(self, ended: Ended) -> None:
        record = self.record
        record.seconds = self._seconds()
        record.scores = {name: tuple(outcome) for name, outcome in ended.scores.items()}
        record.error = ended.error
        if not (record.error or record.turns):
            record.error = NO_TURN
        record.ending = "failed" if record.error else self._limit_met or ended.ending

    def columns(self) -> dict[str, Any]:
        """Returns the columns of the finished episode's rollout, but for those of its row."""
        segments = self.history.segments or [self._stand_in()]
        runs = [run for segment in segments for run in segment.runs]
        action_mask = np.concatenate([np.full(len(run.ids), run.is_sampled) for run in runs])
        logprobs = [
            np.zeros(len(run.ids)) if run.logprobs is None else run.logprobs for run in runs
        ]
        starts = np.cumsum([sum(len(run.ids) for run in segment.runs) for segment in segments])
        messages = self.history.messages or self.task.opening.messages
        return {
            "prompt_ids": segments[0].prompt_ids,
            "prompt_truncated": self.history.is_prompt_truncated,
            "response": self._last_text,
            "response_ids": np.concatenate([run.ids for run in runs]),
            "action_mask": action_mask,
            "loss_mask": action_mask,
            "sampler_logprobs": np.concatenate(logprobs),
            "finish_reason": "length" if self.record.ending == "length" else "stop",
            "later_segments": [
                {"start": start, "prompt_ids": segment.prompt_ids}
                for start, segment in zip(starts, segments[1:], strict=False)
            ],
            "turns": len(self.record.turns),
            "messages": valid_text(json.dumps(messages, ensure_ascii=False)),
            "episode": self.record.model_dump_json(),
        }

    def _refusal(self, limit: Limit) -> Reply:
        self._limit_met = limit
        return Reply(limit=limit)

    def _stand_in(self) -> Segment:
        """Returns the tokens of an episode without a turn: its prompt, and one non-action."""
        prompt = self.history.prompt(self.task.opening.messages, self.task.variables)
        return Segment(prompt.ids, [Run(prompt.ids[-1:])])

    def _seconds(self) -> float:
        return time.monotonic() - self._began
