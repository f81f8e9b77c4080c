"""The `model` reward, against standalone calls of tiny classifiers."""

import contextlib
import sys

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaModel

from rollq import InputError
from rollq.pipeline.rewards import model as model_reward
from rollq.pipeline.rewards.model import load_model_reward
from rollq.pipeline.rewards.process import RewardProcess
from rollq.pipeline.rewards.server import Server
from tests.drivers import Stages, gather, train
from tests.pipeline.rewards.scoring import with_responses
from tests.tiny import CHAT_TEMPLATE, EOS, FOR_VLLM, make_classifier, write_job

RESPONSES = ["a", "hgf edc 0123", "", "bb</s>", "cd cd"]
LABELS = ("bad", "fair", "good")
ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]


def job_for(folder, model, classifier, **options):
    reward = {"type": "model", "model": str(classifier), **options}
    return write_job(folder, model, [{"prompt": "bcd"}], rewards=[reward])


def scores(job, *, in_child=False):
    rollouts = [{"data": {"prompt": "bcd"}, "response": response} for response in RESPONSES]
    if not in_child:
        return load_model_reward(gather(job), 0).function(rollouts).tolist()
    with contextlib.closing(RewardProcess(gather(job), 0)) as process:
        return [score for score, *_ in process.call("score", rollouts)]


def alone(folder, encode):
    """The logits of a standalone call on each response."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**encode(tokenizer, response)).logits for response in RESPONSES])


def as_chat(tokenizer, response):
    messages = [{"role": "user", "content": "bcd"}, {"role": "assistant", "content": response}]
    return tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("pad", [None, EOS])
def test_each_score_is_that_of_a_standalone_call_on_the_conversation(tmp_path, model, engine, pad):
    folder = make_classifier(tmp_path / "rm", "llama", CHAT_TEMPLATE, pad_token_id=pad, **FOR_VLLM)
    found = scores(job_for(tmp_path, model, folder, engine=engine), in_child=engine == "vllm")
    assert found == pytest.approx(alone(folder, as_chat)[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cross_encoder_reads_prompt_and_response_as_two_segments(tmp_path, model, engine):
    folder = make_classifier(tmp_path / "rm", "bert", pad_token_id=EOS, **FOR_VLLM)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder)("b", "c")["token_type_ids"][-1] == 1
    job = job_for(tmp_path, model, folder, engine=engine, input="pair")
    expected = alone(folder, lambda t, response: t(["bcd"], [response], return_tensors="pt"))
    found = scores(job, in_child=engine == "vllm")
    assert found == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "labels", "prefix", "pick"),
    [
        ({"label": "good"}, LABELS, "bcd", lambda logits: logits[:, 2]),
        ({"label": 1, "output": "probability"}, LABELS, "bcd", lambda x: x.softmax(-1)[:, 1]),
        ({"input": "response", "output": "probability"}, ["x"], "", lambda x: x.sigmoid()[:, 0]),
    ],
)
def test_the_choice_of_label_output_and_input(tmp_path, model, options, labels, prefix, pick):
    folder = make_classifier(tmp_path / "rm", labels=labels)
    expected = pick(alone(folder, lambda t, response: t(prefix + response, return_tensors="pt")))
    found = scores(job_for(tmp_path, model, folder, **options))
    assert found == pytest.approx(expected.tolist(), abs=1e-5)


def test_calls_have_16_rows_sorted_by_length_and_are_halved_on_out_of_memory(
    tmp_path, model, monkeypatch
):
    job = job_for(tmp_path, model, make_classifier(tmp_path / "rm"), input="response")
    stages = Stages(job, "generate.rollouts_per_prompt=10")
    # In this process, as a child would take seconds to import torch. The next test has a real one.
    server = Server()
    server.load(stages.job.model_dump(), str(stages.inputs.folder), 0)
    calls = []

    def cramped(self, method, rollouts):
        if method == "score":
            calls.append([len(rollout["response"]) for rollout in rollouts])
            if len(rollouts) > 8:
                raise MemoryError
        return getattr(server, method)(rollouts)

    monkeypatch.setattr(RewardProcess, "call", cramped)
    responses = ["c" * (n * 7 % 40) for n in range(40)]
    rows = stages.reward(with_responses(stages.generate(), responses))
    assert [len(lengths) for lengths in calls] == [16, 8, 8, 8, 8, 8]
    assert [length for lengths in calls[1:] for length in lengths] == list(range(39, -1, -1))
    function = load_model_reward(stages.inputs, 0).function
    expected = [function([{"data": {"prompt": "x"}, "response": r}]).item() for r in responses]
    assert rows["reward"].to_pylist() == pytest.approx(expected, abs=1e-4)
    assert stages.report.oom_splits == 1


def test_rows_of_unlike_length_get_passes_of_their_own_and_no_cache_is_kept(
    tmp_path, model, monkeypatch
):
    folder = make_classifier(tmp_path / "rm")
    expected = alone(folder, lambda t, response: t(response, return_tensors="pt"))[:, 0].tolist()
    forward = LlamaModel.forward
    passes = []

    def spy(self, input_ids, **arguments):
        output = forward(self, input_ids, **arguments)
        passes.append((tuple(input_ids.shape), output.past_key_values))
        return output

    monkeypatch.setattr(LlamaModel, "forward", spy)
    monkeypatch.setattr(model_reward, "MOST_PADDING", 2)
    found = scores(job_for(tmp_path, model, folder, input="response"))
    assert found == pytest.approx(expected, abs=1e-5)
    # The rows have 2, 13, 1, 4 and 6 tokens.
    assert passes == [((1, 13), None), ((2, 6), None), ((2, 2), None)]


@pytest.mark.parametrize(("failure", "raised"), [(None, RuntimeError), ("ECC.", SystemExit)])
def test_its_process_ends_if_its_gpu_is_broken(tmp_path, model, monkeypatch, failure, raised):
    def fail(*arguments, **options):
        raise RuntimeError

    monkeypatch.setattr(LlamaModel, "forward", fail)
    monkeypatch.setattr(model_reward, "cuda_failure", lambda: failure)
    monkeypatch.setattr(model_reward.os, "_exit", sys.exit)
    with pytest.raises(raised):
        scores(job_for(tmp_path, model, make_classifier(tmp_path / "rm")))


def test_what_the_model_cannot_read_whole_is_counted_and_warned_of(tmp_path, model):
    folder = make_classifier(tmp_path / "rm")
    job = job_for(tmp_path, model, folder, max_tokens=8)
    finished = train(job, "train.steps=1")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    too_long = [len(tokenizer.encode("bcd" + row["response"])) > 8 for row in finished.rollouts()]
    assert 0 < sum(too_long) < 16
    assert finished.metric("reward/model/truncated_fraction") == [sum(too_long) / 16]
    assert "could not read" in finished.state.warnings["reward_truncated_model"]
    late = [{"data": {"prompt": "bcd"}, "response": "c" * 20 + end} for end in "de"]
    first, second = load_model_reward(gather(job), 0).function(late)
    assert first != second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "rewards.0.label: the model has 3 labels, .*: bad, fair, good"),
        ({"label": "Good"}, "no label 'Good'. Did you mean 'good'"),
        ({"label": 3}, "no label 3"),
        ({"label": 0, "max_tokens": 999}, "max_tokens: set it to at most the model's 128"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(tmp_path, model, options, message):
    folder = make_classifier(tmp_path / "rm", labels=LABELS)
    with pytest.raises(InputError, match=message):
        gather(job_for(tmp_path, model, folder, **options))


def test_a_score_in_bfloat16_is_not_rounded_to_it(tmp_path, model):
    folder = make_classifier(tmp_path / "rm")
    found = torch.tensor(scores(job_for(tmp_path, model, folder, dtype="bfloat16")))
    assert found.tolist() == pytest.approx(scores(job_for(tmp_path, model, folder)), abs=0.1)
    assert (found != found.bfloat16()).all()


def test_a_language_model_is_no_reward_model(tmp_path, model):
    with pytest.raises(InputError, match="LlamaForCausalLM, which has no score"):
        gather(job_for(tmp_path, model, model))
