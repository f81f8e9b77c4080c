"""Distillation as a whole job: from a model that workers load, and from a server."""

import contextlib
import json

import pytest
import torch

from rollq.pipeline.system import cgroups
from rollq.pipeline.teachers import model as teacher_model
from rollq.schemas.errors import InputError, ServiceAway
from rollq.schemas.job_file import load_job
from tests import oracle
from tests.drivers import Stages, gather, train
from tests.processes.forking import forked
from tests.processes.ports import free_port
from tests.processes.scripted_server import scripted_server
from tests.processes.services import worker_arguments
from tests.tiny import SPECIAL, VOCABULARY, make_classifier, make_model, make_tokenizer, write_job

SWAPPED = [*SPECIAL, "b", "a", *VOCABULARY[len(SPECIAL) + 2 :]]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and size than the policy, with a larger embedding."""
    folder = tmp_path_factory.mktemp("teacher")
    return make_model(folder, "qwen2", hidden_size=48, vocab_size=len(VOCABULARY) + 5)


def distilling(tmp_path, model, teacher, **sections):
    algorithm = {"type": "distill", "teacher": teacher}
    return write_job(tmp_path, model, **{"algorithm": algorithm, "rewards": None} | sections)


def assert_scored_by(rollouts, folder, temperature=1.0, atol=1e-4):
    own = oracle.load(folder)
    for row in rollouts:
        expected = oracle.logprobs(own, row["prompt_ids"], row["response_ids"], temperature)
        assert row["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=atol)


def mean_kl(rollouts):
    pairs = (zip(row["logprobs"], row["teacher_logprobs"], strict=True) for row in rollouts)
    return oracle.mean(own - teachers for row in pairs for own, teachers in row)


def test_the_held_out_kl_falls_and_picks_the_best_step(tmp_path, model, teacher):
    # Another CPU's rounding acts as another seed. With responses that so small a model can learn,
    # and a rate that decays, the KL ends well under half on any.
    sections = {
        "data": {"eval": "train.jsonl"},
        "eval": {"every": 20, "rollouts_per_prompt": 16, "temperature": 1.2},
        "generate": {"temperature": 0.8, "rollouts_per_prompt": 1, "max_new_tokens": 3},
        "train": {"steps": 60, "prompts_per_step": 64, "schedule": "linear"},
    }
    run = train(distilling(tmp_path, model, str(teacher), **sections))
    assert_scored_by(run.rollouts(2), teacher, temperature=0.8)
    assert run.metric("logprob/teacher_kl")[1] == pytest.approx(mean_kl(run.rollouts(2)))
    assert not [name for name in run.records[0].metrics if name.startswith("reward/mean")]

    evaluations = run.job_store.read_evaluations(run.state)
    held_out = run.job_store.read_rollouts(evaluations[-1]).to_pylist()
    assert_scored_by(held_out, teacher, temperature=1.2)
    kls = {record.step: record.metrics["eval/teacher_kl"] for record in evaluations}
    assert kls[60] == pytest.approx(mean_kl(held_out))
    assert kls[60] < kls[0] / 2
    assert run.state.best_step == min([20, 40, 60], key=kls.get)


@pytest.mark.parametrize("overrides", [(), ("lora.rank=2", "algorithm.beta=0.1")])
def test_a_policy_learns_nothing_from_itself_at_any_temperature(tmp_path, model, overrides):
    job = distilling(tmp_path, model, str(model), generate={"temperature": 0.5})
    run = train(job, "train.steps=1", *overrides)
    assert run.metric("logprob/teacher_kl") == pytest.approx([0], abs=1e-6)
    assert run.metric("update/grad_norm") == pytest.approx([0], abs=1e-5)


def test_a_teacher_may_have_a_precision_of_its_own(tmp_path, model, teacher):
    stages = Stages(distilling(tmp_path, model, {"path": str(teacher), "dtype": "bfloat16"}))
    rollouts = stages.logprob(stages.reward(stages.generate())).to_pylist()
    assert_scored_by(rollouts, teacher, atol=0.15)
    with pytest.raises(AssertionError):
        assert_scored_by(rollouts, teacher)


def test_padding_that_only_the_policy_can_sample_is_unlikely_to_the_teacher(tmp_path, model):
    padded = make_model(tmp_path / "padded", vocab_size=2 * len(VOCABULARY))
    rollouts = train(distilling(tmp_path, padded, str(model)), "train.steps=1").rollouts()
    pairs = [
        (token >= len(VOCABULARY), logprob == -30)
        for row in rollouts
        for token, logprob in zip(row["response_ids"], row["teacher_logprobs"], strict=True)
    ]
    assert set(pairs) == {(True, True), (False, False)}


def test_a_teacher_that_cannot_score_the_policy_is_refused_at_submit(tmp_path, model):
    def refused(folder, message):
        with pytest.raises(InputError, match=message):
            gather(distilling(tmp_path, model, str(folder)))

    swapped = make_model(tmp_path / "swapped")
    make_tokenizer(tokens=SWAPPED).save_pretrained(swapped)
    refused(swapped, r"another vocabulary. Id 4 is 'a' to the policy, and 'b' to the teacher")
    refused(make_model(tmp_path / "short", max_position_embeddings=10), "reads at most 10 tokens")
    refused(make_classifier(tmp_path / "classifier"), "algorithm.teacher: .* not a causal")
    refused(tmp_path / "absent", "algorithm.teacher: .* is not a folder")
    quantised = make_model(tmp_path / "quantised")
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq"}
    (quantised / "config.json").write_text(json.dumps(config))
    refused(quantised, "algorithm.teacher: .* is quantised")


def have_little_memory():
    small = cgroups.host_memory()._replace(total=1000)
    teacher_model.host_memory = lambda: small


@pytest.mark.faults
def test_a_worker_that_cannot_hold_the_teacher_leaves_it_to_one_that_can(
    empty_pool, tmp_path, model, teacher
):
    pool = empty_pool
    job = distilling(tmp_path, model, str(teacher), generate={"prompts_per_batch": 1})
    words = worker_arguments("logprob")
    pool.enter_context(forked(words, pool.log.name, pool.environment, prepare=have_little_memory))
    pool.start("generate,reward,update")
    failed = pool.finish(pool.client.submit(job))
    assert "the teacher's weights take" in failed.state.error
    pool.start("logprob")
    pool.wait_for_workers()
    pool.client.resume(failed.state.id)
    assert pool.finish(failed.state.id).checksum == train(job).checksum


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generate.temperature=0.7", "generate.temperature: .* scores only at 1"),
        ("algorithm.teacher.modle=a", "algorithm.teacher.modle: unknown key. Did you mean 'model'"),
        ("algorithm.sampling_rounds=2", "sampling_rounds: it works on rewards"),
        ("data.skip_solved=0.9", "skip_solved: only rewards can tell"),
        ("algorithm.teacher=null", "algorithm.teacher: expected keys with values"),
        ("algorithm=grpo", "rewards: missing. Add a list"),
    ],
)
def test_settings_that_do_not_go_with_a_teacher_are_refused(tmp_path, model, override, message):
    job = distilling(tmp_path, model, {"base_url": "http://127.0.0.1:1/v1", "model": "a"})
    with pytest.raises(InputError, match=message):
        load_job(job, [override])


class LikeVllm:
    """The three routes of vLLM's server that a teacher is asked on. tests/vllm has the real one."""

    def __init__(self, folder):
        self.model = oracle.load(folder)
        self.tokenizer = make_tokenizer()
        self.status = 200

    def __call__(self, body):
        if self.status != 200:
            return self.status, {"error": "no"}, {}
        if "tokens" in body:
            return {"prompt": self.tokenizer.decode(body["tokens"])}
        if body["prompt"] == "":
            return {"max_model_len": 128}
        first, *rest = body["prompt"]
        with torch.no_grad():
            logprobs = oracle.logprobs(self.model, [first], rest).tolist()
        entries = [{token: {"logprob": value}} for token, value in zip(rest, logprobs, strict=True)]
        return {"choices": [{"prompt_logprobs": [None, *entries]}]}


@contextlib.contextmanager
def served(teacher):
    like_vllm = LikeVllm(teacher)
    with scripted_server(like_vllm) as server:
        yield like_vllm, {"base_url": f"{server.url}/v1", "model": "big", "retries": 0}


def test_a_server_that_fails_for_a_while_is_waited_for(tmp_path, model, teacher):
    with served(teacher) as (server, settings):
        stages = Stages(distilling(tmp_path, model, settings))
        batch = stages.reward(stages.generate())
        stages.logprob(batch)
        for server.status in (500, 502, 503):
            with pytest.raises(ServiceAway, match=f"algorithm.teacher: .*HTTP {server.status}"):
                stages.logprob(batch)
        server.status = 200
        assert_scored_by(stages.logprob(batch).to_pylist(), teacher)


def test_a_server_is_checked_at_submit_and_again_by_each_worker(tmp_path, model, teacher):
    with served(teacher) as (server, settings):
        job = distilling(tmp_path, model, settings)
        stages = Stages(job)
        server.tokenizer = make_tokenizer(tokens=SWAPPED)
        for check in (
            lambda: gather(job),
            lambda: stages.logprob(stages.reward(stages.generate())),
        ):
            with pytest.raises(InputError, match="Id 4 is 'a' to the policy, and 'b' to the"):
                check()
        server.status = 404
        with pytest.raises(InputError, match=r"HTTP 404.*Check base_url, model"):
            gather(job)


def test_a_server_that_this_machine_cannot_ask_is_left_to_the_workers(tmp_path, model):
    settings = {"base_url": f"http://127.0.0.1:{free_port()}/v1", "model": "big"}
    for changes, cause in [({}, "is away"), ({"api_key_env": "NO_SUCH_KEY"}, "is not set here")]:
        notes = gather(distilling(tmp_path, model, settings | changes)).read_findings().notes
        assert cause in notes["teacher_unchecked"]
