"""A judge and a teacher on vLLM's own server."""

import json

import pytest

from rollq.schemas.errors import InputError
from tests.drivers import gather, train
from tests.tiny import (
    CHAT_TEMPLATE,
    FOR_VLLM,
    SPECIAL,
    VOCABULARY,
    make_model,
    make_tokenizer,
    write_job,
)
from tests.vllm.servers import API_KEY, vllm_server

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("large"), chat_template=CHAT_TEMPLATE, **FOR_VLLM)


@pytest.fixture(scope="module")
def server(large_model):
    """The keys by which a job reaches the server."""
    with vllm_server(large_model, "large") as base_url:
        yield {"base_url": base_url, "model": "large", "api_key_env": "SERVER_KEY"}


def test_a_judge_scores_a_job(tmp_path, model, server, monkeypatch):
    # Its weights are random, so its verdict is the first digit that it happens to write.
    reward = {"type": "judge", **server}
    reward |= {"template": "{prompt}:{response}", "score_pattern": "[0-3]", "scale": [0, 3]}
    reward["request"] = {"max_tokens": 24, "temperature": 1}
    reward["request"] |= {"stop": list("0123"), "include_stop_str_in_output": True}
    job = write_job(tmp_path, model, rewards=[reward | {"max_failed_fraction": 0.9}])
    monkeypatch.setenv("SERVER_KEY", "a-wrong-key")
    assert "HTTP 401" in train(job, expect="paused").state.error
    monkeypatch.setenv("SERVER_KEY", API_KEY)
    rollouts = train(job, "train.steps=2").rollouts()
    for row in rollouts:
        digits = [int(c) for c in json.loads(row["details_judge"])["rationale"] if c.isdigit()]
        assert row["reward"] == (digits[-1] / 3 if digits else None)
    assert len({row["reward"] for row in rollouts}) > 2


def test_a_teacher_on_it_agrees_with_a_local_one(tmp_path, large_model, server, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", API_KEY)
    # Longer than a block of vLLM's prefix cache, which has no log-probs to give.
    policy = make_model(tmp_path / "policy", max_position_embeddings=256)
    rows = [{"prompt": "cd" * 70}, {"prompt": "h"}]

    def rollouts(teacher):
        algorithm = {"type": "distill", "teacher": teacher}
        job = write_job(tmp_path, policy, rows, algorithm=algorithm, rewards=None)
        return train(job, "train.steps=1", "generate.engine=transformers").rollouts()

    for remote, local in zip(rollouts(server), rollouts(str(large_model)), strict=True):
        assert remote["response_ids"] == local["response_ids"]
        assert remote["teacher_logprobs"] == pytest.approx(local["teacher_logprobs"], abs=1e-3)
        assert remote["teacher_logprobs"] != pytest.approx(remote["logprobs"], abs=1e-2)


def test_a_teacher_with_another_vocabulary_or_name_is_refused(tmp_path, server, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", API_KEY)
    policy = make_model(tmp_path / "policy")
    job = write_job(tmp_path, policy, algorithm={"type": "distill", "teacher": server})
    with pytest.raises(InputError, match=r"HTTP 404.*`other` does not exist"):
        gather(job, "algorithm.teacher.model=other")
    swapped = [*SPECIAL, "b", "a", *VOCABULARY[len(SPECIAL) + 2 :]]
    make_tokenizer(tokens=swapped).save_pretrained(policy)
    with pytest.raises(InputError, match="Id 4 is 'b' to the policy, and 'a' to the teacher"):
        gather(job)
