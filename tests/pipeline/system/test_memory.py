"""Whole jobs whose stages run out of memory."""

import pytest
import torch

from rollq.pipeline.models import full_weights
from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.system.memory import is_out_of_memory
from tests.drivers import train
from tests.tiny import write_job


def exhaust_memory(*unused):
    torch.empty(2**58)


def limit_memory(monkeypatch, tokens, rollouts):
    """The update fails late in its backward pass, when part of the gradient is already added."""
    hidden_states = FastPolicy.hidden_states
    decoder = FastPolicy.decoder

    def limited_hidden_states(self, token_ids, *rest):
        if len(token_ids) <= tokens:
            return hidden_states(self, token_ids, *rest)
        if not torch.is_grad_enabled():
            exhaust_memory()

        def fail_in_backward(module, inputs, output):
            output.register_hook(exhaust_memory)

        with self.model.get_input_embeddings().register_forward_hook(fail_in_backward):
            return hidden_states(self, token_ids, *rest)

    def limited_decoder(self, prompts, count, new_tokens):
        return decoder(self, prompts, count, new_tokens) if count <= rollouts else exhaust_memory()

    monkeypatch.setattr(FastPolicy, "hidden_states", limited_hidden_states)
    monkeypatch.setattr(FastPolicy, "decoder", limited_decoder)


@pytest.mark.parametrize(
    ("recompute", "stages"),
    [("separate", ["generate", "logprob", "update"]), ("auto", ["generate", "logprob"])],
)
def test_stages_that_run_out_of_memory_give_the_same_result_and_count_splits(
    tmp_path, model, monkeypatch, recompute, stages
):
    settings = {"adam_epsilon": 1e-4, "recompute": recompute}
    job = write_job(tmp_path, model, algorithm={"beta": 0.1}, train=settings)
    roomy = train(job)
    limit_memory(monkeypatch, tokens=40, rollouts=5)
    tight = train(job)
    for stage in stages:
        assert roomy.metric(f"{stage}/oom_splits") == [0, 0, 0]
        first, *later = tight.metric(f"{stage}/oom_splits")
        assert first > 0
        assert later == [0, 0], "the size that fitted is remembered"
        assert tight.metric(f"{stage}/retries") == [0, 0, 0]
    for ours, theirs in zip(tight.rollouts(), roomy.rollouts(), strict=True):
        assert ours["response_ids"] == theirs["response_ids"]
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)
    for name in ("update/loss", "update/grad_norm"):
        assert tight.metric(name) == pytest.approx(roomy.metric(name), abs=1e-4)
    assert "ran out of memory" in tight.state.warnings["activation_checkpointing"]
    torch.testing.assert_close(tight.weights(), roomy.weights(), atol=1e-5, rtol=0)


def test_a_single_rollout_that_does_not_fit_fails_the_job_with_advice(tmp_path, model, monkeypatch):
    limit_memory(monkeypatch, tokens=1000, rollouts=0)
    error = train(write_job(tmp_path, model), expect="failed").state.error
    assert "a single rollout does not fit in memory. Lower generate.max_new_tokens" in error


def test_weights_that_do_not_fit_fail_the_job_with_advice(tmp_path, model, monkeypatch):
    monkeypatch.setattr(full_weights, "load_start", lambda *_, **unused: exhaust_memory())
    error = train(write_job(tmp_path, model), expect="failed").state.error
    assert "not enough memory for the model's weights. Use lora" in error


def test_only_a_lack_of_memory_counts_as_one():
    assert is_out_of_memory(torch.OutOfMemoryError("CUDA"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
    assert not is_out_of_memory(ValueError("out of memory"))
