"""The contract that every engine keeps. Its tests share an engine, which is slow to start."""

from collections import Counter

import pytest
import torch

from tests import oracle
from tests.pipeline.engines.rig import LONG, SHORT, Rig
from tests.tiny import END, EOS, VOCABULARY


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((engine, lora), id=f"{engine}-{'lora' if lora else 'full'}", marks=marks)
        for engine, marks in (("transformers", ()), ("vllm", pytest.mark.vllm))
        for lora in (None, {"rank": 4})
    ],
)
def rig(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param[0] == "transformers":
            patch.setattr(torch.cuda, "is_available", lambda: False)
        rig = Rig(tmp_path_factory.mktemp("rig"), *request.param)
        with rig.job_stages:
            yield rig


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_logprobs_are_tempered_and_from_before_top_k_and_top_p(rig, temperature):
    rig.assert_logprobs(rig.own, temperature=temperature)


def test_responses_follow_the_tempered_softmax_whatever_the_checkpoint_ships(rig):
    responses = rig.sample([SHORT] * 1500, max_new_tokens=1, temperature=2.0)
    counts = Counter(response.token_ids[0] for response in responses)
    expected = oracle.distributions(rig.own, SHORT, [0], 2.0)[0].exp().tolist()
    assert [counts[n] / 1500 for n in range(len(VOCABULARY))] == pytest.approx(expected, abs=0.03)


def test_a_response_depends_on_its_seed_and_not_on_its_neighbours(rig):
    together = [response.token_ids for response in rig.sample([SHORT] * 6)]
    assert len(set(map(tuple, together))) > 3
    assert [r.token_ids for r in rig.sample([SHORT, LONG, SHORT])][::2] == together[:3:2]


def test_a_response_ends_with_an_eos_or_at_the_limit(rig):
    responses = rig.sample([SHORT] * 64, temperature=2.0)
    assert {r.token_ids[-1] for r in responses if r.finish_reason == "stop"} == {EOS, END}
    for response in responses:
        *body, last = response.token_ids
        assert not {EOS, END} & set(body)
        assert response.finish_reason == ("stop" if last in (EOS, END) else "length")
        assert response.finish_reason == "stop" or len(response.token_ids) == 8
        assert len(response.logprobs) == len(response.token_ids)


def test_a_response_ends_with_the_token_that_completes_a_stop_string(rig):
    stop = ["a", "<think>", *(f"{first}{second}" for first in "cde" for second in "fgh0123")]
    free = rig.sample([SHORT] * 64, temperature=2.0)
    stopped, found = rig.sample([SHORT] * 64, temperature=2.0, stop=stop), set()
    for whole, response in zip(free, stopped, strict=True):
        expected = whole.token_ids, whole.finish_reason
        for end in range(len(whole.token_ids), 0, -1):
            text = "".join(VOCABULARY[token] for token in whole.token_ids[:end])
            if hits := [string for string in stop if string in text]:
                expected = whole.token_ids[:end], "stop"
                found |= set(map(len, hits))
        assert (response.token_ids, response.finish_reason) == expected
    assert found == {1, 2, 7}


def test_new_weights_apply_to_a_long_prompt_seen_before_and_after_a_sleep(rig):
    rig.assert_logprobs(rig.own)
    for number in (1, 2):
        version, own = rig.new_version(number)
        assert abs(oracle.logprobs(own, LONG, [5]) - oracle.logprobs(rig.own, LONG, [5])) > 0.01
        rig.assert_logprobs(own, version)
        rig.job_stages.engine.sleep()
    rig.assert_logprobs(own, version)
    rig.assert_logprobs(rig.own)
