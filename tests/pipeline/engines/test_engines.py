"""The contract that every engine keeps. Its tests share an engine, which is slow to start."""

import contextlib
from collections import Counter

import pytest

from rollq.pipeline.engines.interface import Request
from rollq.pipeline.versions import START
from tests import oracle
from tests.pipeline.engines.rig import LONG, SAMPLING, SHORT, Rig
from tests.tiny import END, EOS, VOCABULARY

LORAS = {"full": None, "lora": {"rank": 4}}


def text_of(token_ids):
    return "".join(VOCABULARY[token] for token in token_ids)


class Contract:
    """The tests of an engine, whose subclass gives the fixture `rig`."""

    @pytest.mark.parametrize("temperature", [0.7, 1.0])
    def test_logprobs_are_tempered_and_from_before_top_k_and_top_p(self, rig, temperature):
        rig.assert_logprobs(rig.own, temperature=temperature)

    def test_responses_follow_the_tempered_softmax_whatever_the_checkpoint_ships(self, rig):
        responses = rig.sample([SHORT] * 1500, max_new_tokens=1, temperature=2.0)
        counts = Counter(response.token_ids[0] for response in responses)
        shares = [counts[token] / 1500 for token in range(len(VOCABULARY))]
        expected = oracle.distributions(rig.own, SHORT, [0], 2.0)[0].exp().tolist()
        assert shares == pytest.approx(expected, abs=0.03)

    def test_a_response_depends_on_its_seed_and_not_on_its_neighbours(self, rig):
        together = [response.token_ids for response in rig.sample([SHORT] * 20)]
        assert len(set(map(tuple, together))) > 10
        among_others = [response.token_ids for response in rig.sample([SHORT, LONG] * 10)]
        changed = [n for n in range(0, 20, 2) if among_others[n] != together[n]]
        # In bfloat16 the shape of a batch changes the rounding, and so now and then a token.
        assert len(changed) <= rig.device.within(0, 3)

    def test_a_response_ends_with_an_eos_or_at_the_limit(self, rig):
        responses = rig.sample([SHORT] * 64, temperature=2.0)
        assert {r.token_ids[-1] for r in responses if r.finish_reason == "stop"} == {EOS, END}
        for response in responses:
            *body, last = response.token_ids
            assert not {EOS, END} & set(body)
            assert response.finish_reason == ("stop" if last in (EOS, END) else "length")
            assert response.finish_reason == "stop" or len(response.token_ids) == 8
            assert len(response.logprobs) == len(response.token_ids)

    def test_a_response_ends_with_the_token_that_completes_a_stop_string(self, rig):
        stop = ["a", "<think>", *(f"{first}{second}" for first in "cde" for second in "fgh0123")]
        free = rig.sample([SHORT] * 64, temperature=2.0)
        stopped = rig.sample([SHORT] * 64, temperature=2.0, stop=stop)
        found = set()
        changed = 0
        for whole, response in zip(free, stopped, strict=True):
            ids = response.token_ids
            assert not any(string in text_of(ids[:-1]) for string in stop)
            hits = [string for string in stop if string in text_of(ids)]
            stops = bool(hits) or ids[-1] in (EOS, END)
            assert response.finish_reason == ("stop" if stops else "length")
            assert stops or len(ids) == 8
            found |= set(map(len, hits))
            changed += ids != whole.token_ids[: len(ids)]
        assert found == {1, 2, 7}
        assert changed <= rig.device.within(0, 8)

    def test_each_request_has_its_own_limit_and_stops_and_may_join_at_any_time(self, rig):
        engine = rig.job_stages.engine
        limits = [1, 12, 3, 9] * 3
        requests = [Request(SHORT, seed, limit) for seed, limit in enumerate(limits)]
        late = [Request(LONG, 0, 20), Request(SHORT, 1, 12, stop=VOCABULARY)]
        late.append(Request(SHORT, 2, 12, eos_ids=frozenset(range(len(VOCABULARY)))))
        engine.start(START, SAMPLING)
        finished = {}
        for some in (requests, late):
            for request in some:
                engine.add(request)
            finished |= engine.take()
        while len(finished) < len(requests + late):
            finished |= engine.take()
        assert [len(finished[each].token_ids) for each in requests + late] == [*limits, 20, 1, 1]
        for request, response in finished.items():
            ids = request.prompt_ids.tolist(), response.token_ids.tolist()
            expected = oracle.logprobs(rig.own, *ids).tolist()
            assert response.logprobs == pytest.approx(expected, abs=rig.device.within(2e-4, 0.15))

    def test_new_weights_apply_to_a_long_prompt_seen_before_and_after_a_sleep(self, rig):
        rig.assert_logprobs(rig.own)
        for number in (1, 2):
            version, own = rig.new_version(number)
            moved = oracle.distributions(own, LONG, [5]) - oracle.distributions(rig.own, LONG, [5])
            assert moved.abs().mean() > rig.device.within(0.01, 0.2)
            rig.assert_logprobs(own, version)
            rig.job_stages.engine.sleep()
        rig.assert_logprobs(own, version)
        rig.assert_logprobs(rig.own)


@pytest.mark.parametrize("weights", LORAS)
class TestTransformers(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def rig_for(tmp_path_factory):
        """Makes each rig when a test first needs it, and so sees only that test's devices."""
        rigs = {}
        with contextlib.ExitStack() as stack:

            def rig_for(weights, device):
                if (weights, device) not in rigs:
                    rig = Rig(
                        tmp_path_factory.mktemp("rig"), "transformers", LORAS[weights], device
                    )
                    stack.enter_context(rig.job_stages)
                    rigs[weights, device] = rig
                return rigs[weights, device]

            yield rig_for

    @pytest.fixture
    def rig(self, rig_for, weights, device):
        return rig_for(weights, device)


@pytest.mark.vllm
class TestVllm(Contract):
    @pytest.fixture(scope="class", params=LORAS)
    @staticmethod
    def rig(request, tmp_path_factory):
        rig = Rig(tmp_path_factory.mktemp("rig"), "vllm", LORAS[request.param])
        with rig.job_stages:
            yield rig
