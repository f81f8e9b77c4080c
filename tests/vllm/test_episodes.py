"""Episodes that real vLLM samples."""

import pytest

from tests import oracle
from tests.drivers import Stages
from tests.pipeline.episodes.calls import check_against_calls, check_gradient, record_calls
from tests.pipeline.episodes.rig import REWRITING, episode_job, make_caller
from tests.tiny import FOR_VLLM

pytestmark = pytest.mark.vllm


def test_logprobs_and_gradient_are_those_of_a_pass_for_each_call(tmp_path):
    folder = make_caller(tmp_path / "model", **FOR_VLLM)
    job = episode_job(
        tmp_path,
        folder,
        # Long enough for a later turn to find its start in the prefix cache.
        rows=[{"prompt": text * 70} for text in ("cd", "ef")],
        data={"chat_template": REWRITING},
        generate={"engine": "vllm", "rollouts_per_prompt": 8},
        algorithm={"importance_cap": 0.0},
    )
    stages = Stages(job)
    calls = record_calls(stages)
    model = oracle.load(folder)
    with stages.job_stages:
        trained = check_gradient(stages, stages.reward(stages.generate()), calls, model)

    check_against_calls(trained, calls, model, tolerance=1e-3)
    several_turns = [rollout for rollout in trained.to_pylist() if rollout["turns"] > 1]
    # This template keeps the prefix after a turn without reasoning, and rewrites it after others.
    assert {bool(rollout["later_segments"]) for rollout in several_turns} == {True, False}
