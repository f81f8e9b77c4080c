import math
from collections import Counter

import numpy as np
import pytest
import torch

from rollq.pipeline.engines.sampling import keep_likeliest, noise_for, pick
from rollq.pipeline.versions import START
from tests import oracle
from tests.drivers import Stages, train
from tests.tiny import BOS, END, EOS, VOCABULARY, ids, make_model, write_job


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [
        (0, 1.0, [0.2, 0.5, 0.3]),
        (9, 1.0, [0.2, 0.5, 0.3]),
        (2, 1.0, [0, 0.625, 0.375]),
        (0, 0.6, [0, 0.625, 0.375]),
        (0, 0.01, [0, 1, 0]),
        (2, 0.6, [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(top_k, top_p, expected):
    allowed = keep_likeliest(torch.tensor([[0.2, 0.5, 0.3]]).log(), top_k, top_p)
    streams = [np.random.default_rng(seed) for seed in range(4000)]
    noise = noise_for(allowed, streams)
    counts = pick(allowed, torch.zeros(4000, dtype=torch.long), noise).bincount(minlength=3)
    assert (counts / 4000).tolist() == pytest.approx(expected, abs=0.025)
    assert [count == 0 for count in counts.tolist()] == [share == 0 for share in expected]


def test_logprobs_are_tempered_and_over_the_whole_vocabulary_and_the_first_ratio_is_1(
    tmp_path, model
):
    sampling = {"temperature": 0.7, "top_k": 5, "top_p": 0.9}
    finished = train(write_job(tmp_path, model, generate=sampling))
    own = oracle.load(model)
    for row in finished.rollouts(step=1):
        tokens = row["prompt_ids"], row["response_ids"]
        expected = oracle.logprobs(own, *tokens, 0.7).tolist()
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)
        assert row["sampler_logprobs"] == pytest.approx(expected, abs=1e-4)
        assert row["entropy"] == pytest.approx(oracle.entropy(own, *tokens, 0.7).tolist(), abs=1e-4)
        for table, token in zip(oracle.distributions(own, *tokens, 0.7), tokens[1], strict=True):
            likelier = table.exp()[table > table[token]]
            assert likelier.sum() / table.exp().topk(5).values.sum() < 0.9
    assert min(finished.metric("update/grad_norm")) > 0
    assert max(finished.metric("update/first_ratio_gap")) < 1e-4
    assert max(finished.metric("logprob/sampler_gap_max")) < 1e-4
    assert finished.metric("update/clip_ratio") == [0, 0, 0]


def test_top_k_2_of_three_tokens_leaves_the_logprob_at_ln_half(tmp_path, model):
    stages = Stages(write_job(tmp_path, model, generate={"top_k": 2, "max_new_tokens": 1}))
    logits = torch.full([len(VOCABULARY)], -torch.inf)
    logits[4:7] = torch.tensor([0.5, 0.3, 0.2]).log()
    head = stages.models.policy(START).model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, output: logits.expand_as(output))
    rows = stages.logprob(stages.reward(stages.generate())).to_pylist()
    assert {row["response_ids"][0] for row in rows} == {4, 5}
    for row in rows:
        expected = math.log({4: 0.5, 5: 0.3}[row["response_ids"][0]])
        assert row["logprobs"] == row["sampler_logprobs"] == pytest.approx([expected])
        assert row["entropy"] == pytest.approx([1.02965], abs=1e-4)


def test_a_checkpoints_own_sampling_settings_are_ignored(tmp_path):
    shipped = {"top_k": 1, "repetition_penalty": 5.0, "eos_token_id": EOS}
    model = make_model(tmp_path / "model", generation=shipped)
    sizes = {"rollouts_per_prompt": 3000, "max_new_tokens": 1}
    job = write_job(
        tmp_path, model, [{"prompt": "abc"}], generate=sizes, train={"prompts_per_step": 1}
    )
    rows = train(job, "train.steps=1").rollouts()
    counts = Counter(row["response_ids"][0] for row in rows)
    expected = oracle.distributions(oracle.load(model), rows[0]["prompt_ids"], [0])[0].exp()
    shares = [counts[token] / len(rows) for token in range(len(VOCABULARY))]
    assert shares == pytest.approx(expected.tolist(), abs=0.03)


def test_a_response_stops_at_any_listed_eos_which_is_trained_on(tmp_path):
    model = make_model(tmp_path / "model", generation={"eos_token_id": [EOS, END]})
    job = write_job(tmp_path, model, [{"prompt": "c</s>d"}], generate={"rollouts_per_prompt": 32})
    rows = train(job, "train.steps=1").rollouts()
    own = oracle.load(model)
    assert {row["response_ids"][-1] for row in rows if row["finish_reason"] == "stop"} == {EOS, END}
    for row in rows:
        *body, last = response = row["response_ids"]
        assert row["prompt_ids"] == [BOS, *ids("c"), EOS, *ids("d")]
        assert not {EOS, END} & set(body)
        assert row["finish_reason"] == ("stop" if last in (EOS, END) else "length")
        assert row["loss_mask"] == [True] * len(response)
        expected = oracle.logprobs(own, row["prompt_ids"], response).tolist()
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_sampled_pieces_reach_the_update_though_their_text_is_one_token(tmp_path, model):
    stages = Stages(write_job(tmp_path, model, generate={"max_new_tokens": 2}))
    forced = iter(torch.eye(len(VOCABULARY))[ids("a", "b")].log())
    head = stages.models.policy(START).model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, output: next(forced).expand_as(output)):
        batch = stages.generate()
    row = stages.logprob(stages.reward(batch)).to_pylist()[0]
    assert (row["response"], row["response_ids"], len(row["logprobs"])) == ("ab", ids("a", "b"), 2)


def test_responses_differ_by_step_and_seed_but_not_by_worker_or_micro_batch(tmp_path, model):
    def sample(name, step, *overrides):
        stages = Stages(write_job(tmp_path / name, model, [{"prompt": "abc"}]), *overrides)
        return stages.generate(step)["response_ids"].to_pylist()

    first = sample("first", 1)
    assert first[:4] != first[4:8]
    assert first == sample("retry", 1) == sample("cut", 1, "generate.micro_batch_size=3")
    assert sample("later", 2) != first != sample("seed", 1, "seed=1")


def test_decoding_runs_each_distinct_token_once_and_no_finished_row(tmp_path, model):
    stages = Stages(write_job(tmp_path, model, generate={"rollouts_per_prompt": 16}))
    computed = []
    embedding = stages.models.policy(START).model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    rows = stages.generate().to_pylist()
    sequences = [row["prompt_ids"] + row["response_ids"][:-1] for row in rows]
    assert any(len(row["response_ids"]) < 8 for row in rows)
    assert sum(computed) == len({tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)})


def test_another_architecture_trains_on_the_plain_path_with_a_notice(tmp_path):
    finished = train(write_job(tmp_path, make_model(tmp_path / "model", "lfm2")))
    assert "does not cover the lfm2 architecture" in finished.state.warnings["plain_path"]
    assert max(finished.metric("logprob/sampler_gap_max")) < 1e-4
