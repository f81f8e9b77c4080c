"""Measures what episodes cost: waiting for tools, and training on many turns."""

import itertools
import time
from pathlib import Path

from ops.benchmark.measure import show
from rollq.pipeline.algorithms.samples import Sample, samples_of
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.tokens import Tokens, distinct_inputs, tokens_of
from tests.drivers import Stages
from tests.pipeline.episodes.rig import KEEPING, REWRITING, episode_job, make_caller

# Each episode has exactly `turns` turns, whatever the model says.
WAITING = """
import time

class Waiting:
    def __init__(self, seconds, turns):
        self.seconds, self.left = seconds, turns

    def reset(self):
        return None

    def step(self, text):
        time.sleep(self.seconds)
        self.left -= 1
        return "Go on. " * 8, len(text), self.left == 0
"""
# About 20 M weights, so that the passes take the time, and not what is around them.
WIDE = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4, "head_dim": 64}


def slow_tools(folder: Path, repeats: int) -> None:
    """Times 64 episodes of 3 turns, whose environment waits 1 s after each turn or does not."""
    model = make_caller(folder / "model")
    seconds: dict[float, list[float]] = {0.0: [], 1.0: []}
    for _ in range(repeats):
        for wait, times in seconds.items():
            stages = _stages(folder, model, wait, turns=3, prompts=8)
            with stages.job_stages:
                stages.generate()  # It starts the environment's process, which later steps have.
                started = time.perf_counter()
                batch = stages.generate(step=2)
                times.append(time.perf_counter() - started)
            assert batch["turns"].to_pylist() == [3] * 64
    show("without waiting, s", seconds[0])
    show("with 192 waits of 1 s, s", seconds[1])
    show("difference, s", map(float.__sub__, seconds[1], seconds[0]))


def many_turns(folder: Path, repeats: int) -> None:
    """Compares a pass over episodes of 8 turns with a pass over each of their calls."""
    model = make_caller(folder / "model", initializer_range=0.02, **WIDE)
    for name, template in (("keeps", KEEPING), ("rewrites", REWRITING)):
        stages = _stages(folder, model, 0.0, turns=8, prompts=1, template=template)
        with stages.job_stages:
            batch = stages.logprob(stages.reward(stages.generate()))
        assert batch["turns"].to_pylist() == [8] * 8
        episodes = tokens_of(batch)
        calls = [call for sample in samples_of(batch) for call in _calls_of(sample)]
        policy = stages.job_stages.training().passes.policy
        ratios = [_seconds(policy, episodes) / _seconds(policy, calls) for _ in range(repeats)]
        distinct = sum(distinct_inputs([episode]) for episode in episodes)
        summed = sum(len(call.input_ids) for call in calls)
        show(f"template {name} history: distinct over summed tokens", [distinct / summed])
        show(f"template {name} history: time of episodes over time of calls", ratios)


def _stages(
    folder: Path, model: Path, wait: float, turns: int, prompts: int, template: str = KEEPING
) -> Stages:
    settings = {"seconds": wait, "turns": turns}
    job = episode_job(
        folder,
        model,
        WAITING,
        environment={"class": "rewards.py:Waiting", "kwargs": settings, "max_turns": turns},
        rewards=None,
        data={"chat_template": template},
        generate={"rollouts_per_prompt": 8, "max_new_tokens": 980},
        train={"prompts_per_step": prompts},
    )
    return Stages(job)


def _calls_of(sample: Sample) -> list[Tokens]:
    """Returns each turn of an episode as a rollout of its own, with all that it followed."""
    calls = []
    is_action = iter(sample.action_mask)
    for segment in sample.tokens.segments:
        ids = segment.prompt
        for is_turn, run in itertools.groupby(segment.response, lambda _: next(is_action)):
            written = list(run)
            calls += [Tokens(ids, written)] if is_turn else []
            ids = ids + written
    return calls


def _seconds(policy: Policy, rollouts: list[Tokens]) -> float:
    """Times a forward and a backward pass of each rollout, with nothing shared between two."""
    started = time.perf_counter()
    for rollout in rollouts:
        policy.score([rollout], temperature=1.0).logprobs.sum().backward()
    return time.perf_counter() - started
