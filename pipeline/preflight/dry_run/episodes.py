"""Starts a job's environment on its first row, and shows the episode that might follow."""

import contextlib
import time
from dataclasses import dataclass

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.data.turns import Message
from rollq.pipeline.episodes.episode import NO_TURN, Task
from rollq.pipeline.episodes.process import EnvironmentProcess
from rollq.pipeline.episodes.protocol import Asking, Ended, as_event
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.check_episodes import first_task, trial_episode
from rollq.pipeline.preflight.dry_run.rows import Piece
from rollq.pipeline.system.child import ChildDied
from rollq.schemas.errors import InputError


@dataclass(frozen=True)
class EpisodeTrial:
    """What `rollq check` shows of a job's episodes. The fields are keys of its JSON output."""

    tools: list[str]
    # `response_template`, or `common_formats` for a model that has none.
    parser: str
    # A made-up episode: each segment's prompt, and then its turns and what lies between them.
    segments: list[list[Piece]]
    # Why the environment did not get as far as asking for the first turn.
    error: str | None

    @property
    def warnings(self) -> list[str]:
        if self.error is None:
            return []
        return [f"environment: on the first row it failed with {self.error.rstrip('.')}. Fix that."]


def try_episode(
    inputs: Inputs, tokenizer: Tokenizer, *, start: bool, patience: float | None = None
) -> EpisodeTrial | None:
    """Makes up an episode, with `start` after the environment's own first messages.

    No tool is called, as one may have effects. It waits `patience` seconds, or the job's limit.
    """
    environment = inputs.job.episodes
    if environment is None:
        return None
    task = first_task(inputs, tokenizer)
    seconds = min(environment.timeout_seconds, patience or environment.timeout_seconds)
    messages, error = _first_request(inputs, task, seconds) if start else (None, None)
    try:
        history = trial_episode(task, messages).history
    except InputError as refusal:
        history = trial_episode(task).history
        error = str(refusal)
    segments = [
        [
            Piece(tokenizer.text_of(segment.prompt_ids.tolist()), is_trained=False),
            *(Piece(tokenizer.text_of(run.ids.tolist()), run.is_sampled) for run in segment.runs),
        ]
        for segment in history.segments
    ]
    parser = "response_template" if task.rules.parser.has_template else "common_formats"
    return EpisodeTrial(environment.tool_names, parser, segments, error)


def _first_request(
    inputs: Inputs, task: Task, seconds: float
) -> tuple[list[Message] | None, str | None]:
    """Returns the messages of an episode's first request or its error, and neither if late."""
    with (
        contextlib.closing(EnvironmentProcess(inputs)) as process,
        contextlib.closing(process.begin(task.opening)) as fork,
    ):
        deadline = time.monotonic() + seconds
        while fork.connection.poll(max(0, deadline - time.monotonic())):
            try:
                event = as_event(fork.receive())
            except ChildDied as error:
                return None, str(error)
            if isinstance(event, Asking):
                return event.messages, None
            if isinstance(event, Ended):
                return None, event.error or NO_TURN
    return None, None
