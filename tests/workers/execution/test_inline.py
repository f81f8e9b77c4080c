"""Whole jobs in one process: learning, sharing models, retries and the store."""

from statistics import fmean

import pytest
import torch

from rollq.pipeline.models.weights import loading
from rollq.pipeline.stages.fused import FusedLogprob
from rollq.pipeline.stages.logprob import LogprobStage
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job_file import load_job
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import submit_inline, train, undisturbed
from tests.tiny import write_job


@pytest.fixture
def loads(monkeypatch):
    """The class of each model that has been loaded as a policy so far."""
    classes = []
    policy_for = loading.policy_for
    monkeypatch.setattr(
        loading,
        "policy_for",
        lambda model, *rest: classes.append(type(model)) or policy_for(model, *rest),
    )
    return classes


def test_grpo_learns_a_toy_task(tmp_path, model):
    rewards = train(write_job(tmp_path, model), "train.steps=25").metric("reward/mean")
    assert rewards[0] < 0.25
    assert fmean(rewards[-5:]) > 0.6


@pytest.mark.parametrize(
    ("overrides", "count"), [((), 1), (("algorithm.beta=0.1",), 2), (("model.dtype=bfloat16",), 2)]
)
def test_stages_in_one_process_load_nothing_twice(tmp_path, model, loads, overrides, count):
    train(write_job(tmp_path, model), *overrides)
    assert len(loads) == count


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_samples_and_trains_with_the_latest_weights(tmp_path, model, device):
    overrides = ["model.dtype=bfloat16"] if device == "cpu" else []
    finished = train(write_job(tmp_path, model), "train.steps=6", *overrides)
    assert {weight.dtype for weight in finished.weights().values()} == {torch.bfloat16}
    # One step of this job moves a log-prob by more than 1.
    assert max(finished.metric("update/first_ratio_gap")) < 0.3
    assert max(finished.metric("logprob/sampler_gap_mean")) < 0.03
    assert finished.metric("update/skipped") == [0] * 6


def test_a_worker_that_serves_two_jobs_in_turn_loads_each_once(tmp_path, model, loads):
    job = write_job(tmp_path, model)
    ledger = MemoryLedger()
    store = Store(str(tmp_path / "store"))
    loaded = load_job(job, ["generate.prompts_per_batch=1"])
    ids = [store_job(loaded, store, enqueue=ledger.create).id for _ in range(2)]
    assert all(Runner(ledger, store, job_id).take(job_id, "transformers") for job_id in ids)
    sampler = Runner(ledger, store, "sampler")
    for batch in range(4):
        for job_id in ids:
            sampler.run(job_id, Unit("generate", 1, batch))
            assert ledger.read(job_id).units[Unit("generate", 1, batch)].output
    assert len(loads) == 2


def test_a_stale_step_is_sampled_and_recomputed_by_its_own_version(tmp_path, model):
    finished = train(write_job(tmp_path, model), "train.staleness=1", "train.steps=5")
    assert [finished.rollouts(step)[0]["version"] for step in range(1, 6)] == [0, 0, 1, 2, 3]
    assert max(finished.metric("logprob/sampler_gap_max")) < 1e-4
    assert min(finished.metric("update/first_ratio_gap")[1:]) > 0.01


def test_an_update_that_fails_after_changing_the_weights_counts_once(tmp_path, model, monkeypatch):
    job = write_job(tmp_path, model)
    write_rollouts = JobStore.write_rollouts
    faults = {3}
    expected = undisturbed(job)

    def flaky(self, step, *rest):
        if step in faults:
            faults.clear()
            raise OSError("the disk hiccuped")
        return write_rollouts(self, step, *rest)

    monkeypatch.setattr(JobStore, "write_rollouts", flaky)
    retried = train(job)
    assert retried.metric("update/retries") == [0, 0, 1]
    assert retried.checksum == expected.checksum


@pytest.mark.parametrize(
    ("recompute", "stage"), [("separate", LogprobStage), ("auto", FusedLogprob)]
)
def test_a_stage_that_keeps_raising_fails_the_job(tmp_path, model, monkeypatch, recompute, stage):
    monkeypatch.setattr(stage, "__call__", lambda *unused: {}["boom"])
    job = write_job(tmp_path, model, train={"recompute": recompute})
    error = train(job, expect="failed").state.error
    assert error == "Step 1 stopped in logprob after 5 attempts: KeyError: 'boom'"


def test_a_finished_job_keeps_its_steps_and_only_its_last_version(tmp_path, model):
    finished = train(write_job(tmp_path, model), "train.steps=4")
    root = tmp_path / "store/jobs" / finished.state.id
    assert [folder.name[:6] for folder in (root / "versions").iterdir()] == ["000004"]
    assert len(list(root.glob("steps/*.json"))) == len(list(root.glob("rollouts/*/*"))) == 4
    assert finished.job_store.read_state().state == "succeeded"


def test_a_store_behind_a_url_gives_the_same_weights(tmp_path, model):
    job = write_job(tmp_path, model, train={"staleness": 1, "steps": 4})
    assert train(job, store_url=f"memory://{tmp_path.name}").checksum == undisturbed(job).checksum


def test_corrupt_or_newer_data_is_refused_by_name(tmp_path, model):
    finished = train(write_job(tmp_path, model), "train.steps=1")
    root = tmp_path / "store/jobs" / finished.state.id
    weights = next(root.glob("versions/*/model.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(RollqError, match=r"model\.safetensors in the store is corrupt"):
        finished.weights()
    (root / "state.json").write_text('{"format": 99}')
    with pytest.raises(RollqError, match=r"state\.json in the store has format 99"):
        finished.job_store.read_state()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=none.jsonl", "data.train: cannot read"),
        ("data.prompt_column=promt", "data.prompt_column: .* Did you mean 'prompt'"),
        ("rewards.0={type: math}", "rewards.0.answer_column: .* no column 'answer'"),
        ("rewards.0.function=none.py:f", "rewards.0.function: there is no file"),
        ("rewards.0.include=['../*']", "matches no file"),
        ("model=./none", "model: .* is not a folder"),
        (
            "model=nobody/nothing",
            "model: 'nobody/nothing' is not a folder, and the Hugging Face hub",
        ),
        ("model.revision=main", "model.revision: only a hub model has one"),
        ("generate.max_new_tokens=128", "generate.max_new_tokens: .* context of 128"),
        ("data.prompt_format=chat", "need a chat template"),
    ],
)
def test_a_refused_job_leaves_nothing_in_the_store(tmp_path, model, monkeypatch, override, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=message):
        submit_inline(write_job(tmp_path, model), override)
    assert not list(tmp_path.glob("store/jobs/*"))
