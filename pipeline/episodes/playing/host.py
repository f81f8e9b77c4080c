"""The main program of an environment's process, which loads the user's code once, and forks."""

import functools
import gc
import random
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rollq.pipeline.data.columns import matches
from rollq.pipeline.episodes.playing.agent import play_agent
from rollq.pipeline.episodes.playing.channel import Channel, TimedOut
from rollq.pipeline.episodes.playing.turn_loop import SandboxDown, TurnLoop
from rollq.pipeline.episodes.playing.user_environment import (
    UserEnvironment,
    load_code,
    schema_of,
    takes_steps,
)
from rollq.pipeline.episodes.process import Description
from rollq.pipeline.episodes.protocol import Aborted, Ended, Opening, Warned
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.conventions.loading import load_python_reward
from rollq.pipeline.rewards.interface import LoadedReward, Outcome, Rollout
from rollq.pipeline.rewards.outcomes import outcomes_of
from rollq.pipeline.system.child import cause_of, serve
from rollq.pipeline.system.forks import fork
from rollq.pipeline.system.left_open import LeftOpen, open_now
from rollq.pipeline.system.memory import cuda_in_use
from rollq.schemas.errors import RollqError, ServiceAway, describe
from rollq.schemas.job import Job
from rollq.schemas.sections.rewards import is_scored_in_episode


class Host:
    """The object whose methods `EnvironmentProcess` calls from the worker."""

    def load(self, job: dict[str, Any], folder: str) -> None:
        opened_before = open_now()
        self._inputs = inputs = Inputs(Job.model_validate(job), Path(folder))
        assert inputs.job.environment
        self._settings = settings = inputs.job.environment
        self._agent = load_code(inputs, settings.agent) if settings.agent else None
        self._environment = UserEnvironment(inputs)
        self._functions: dict[int, LoadedReward] = {
            index: load_python_reward(inputs, index, inputs.environment_folder)
            for index, reward in enumerate(inputs.job.rewards)
            if reward.type == "python" and reward.in_episode
        }
        _refuse_cuda()
        self._left_open = LeftOpen(opened_before)
        # Else each fork's collector would write to every object, and so copy its memory.
        gc.freeze()

    def describe(self) -> Description:
        instance = self._environment.new_instance()
        schemas = list(map(schema_of, self._environment.tools(instance).values()))
        has_reward = takes_steps(instance) or hasattr(instance, "get_reward")
        return Description(schemas, gives_reward=has_reward or self._agent is not None)

    def begin(self, connection: Connection, scratch: str, opening: list[Any]) -> int:
        play = functools.partial(self._play, Channel(connection), Opening(*opening))
        return fork(connection, scratch, play)

    def _play(self, channel: Channel, opening: Opening) -> None:
        """Plays an episode in its fork, and tells the worker how it ended."""
        _seed(opening.seed)
        last: Ended | Aborted
        try:
            self._detach(channel)
            play = self._play_agent if self._agent else self._play_turns
            last = play(channel, opening)
        except SandboxDown as error:
            cause = error.__cause__ or error
            last = Aborted(describe(cause), isinstance(cause, ServiceAway))
        except BaseException as error:
            last = Ended("failed", error=self._cause_of(error))
        gc.collect()  # The worker kills this process, so an instance must clean up before.
        channel.send(last)

    def _detach(self, channel: Channel) -> None:
        self._left_open.detach()
        if "torch" in sys.modules:
            # The code may have asked for more threads, whose pool a fork would wait for in vain.
            sys.modules["torch"].set_num_threads(1)
        if self._left_open.unusable:
            text = (
                f"Importing the environment's code leaves {', '.join(self._left_open.unusable)} "
                "behind, which episodes cannot share, as each has a process of its own. Start "
                "what they need in the tool, `reset` or the agent."
            )
            channel.send(Warned("environment_left_open", text))

    def _play_agent(self, channel: Channel, opening: Opening) -> Ended:
        assert self._agent
        outcome = play_agent(self._agent, self._settings, channel, opening)
        return Ended("answered", dict.fromkeys(self._rewards_for(opening).values(), outcome))

    def _play_turns(self, channel: Channel, opening: Opening) -> Ended:
        loop = TurnLoop(self._environment, channel, opening)
        try:
            ending = loop.play()
            scores = {}
            for index, name in self._rewards_for(opening).items():
                if index in self._functions:
                    rollout = loop.as_rollout(ending)
                    rollout["environment"] = loop.instance
                    scores[name] = self._score(index, rollout, channel)
                else:
                    scores[name] = outcomes_of([loop.reward()], 1)[0]
        finally:
            loop.close()
        return Ended(ending, scores)

    def _rewards_for(self, opening: Opening) -> dict[int, str]:
        """Returns the names of the rewards that score a row in its episode, by their indices."""
        job = self._inputs.job
        return {
            index: job.reward_names[index]
            for index, reward in enumerate(job.rewards)
            if is_scored_in_episode(reward) and matches(opening.row, reward.when)
        }

    def _score(self, index: int, rollout: Rollout, channel: Channel) -> Outcome:
        """Calls a reward function. Its failure is its own, and not the episode's."""
        call = functools.partial(self._functions[index].function, [rollout])
        try:
            scores = channel.call(call, self._inputs.job.rewards[index].timeout_seconds)
            return outcomes_of(scores, 1)[0]
        except (Exception, TimedOut) as error:
            return Outcome(error=self._cause_of(error))

    def _cause_of(self, error: BaseException) -> str:
        return cause_of(error, str(self._inputs.folder))


def _refuse_cuda() -> None:
    if cuda_in_use():
        raise RollqError(
            "environment: importing its code puts something on a GPU, which the episodes' "
            "processes cannot share. Keep that on the CPU, or behind a server that the tools call."
        )


def _seed(seed: int) -> None:
    """Seeds the global generators that the user's code may draw from."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


if __name__ == "__main__":
    serve(Host())
