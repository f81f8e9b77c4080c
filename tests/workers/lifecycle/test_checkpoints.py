"""Checkpoints, replay, resuming and branching, in one process."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load_file

import rollq
from rollq.pipeline.stages.update import UpdateStage
from rollq.workers.execution.runner import Runner
from rollq.workers.plan import control
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import Finished, drive, submit_inline, train, undisturbed
from tests.tiny import write_job
from tests.workers.lifecycle.restarts import branch, resumed, run_until_it_stops, stopped_after

PPO = "algorithm={type: ppo, target_kl: 1.0, kl_horizon: 20}"


def write_job_of_two_epochs(folder, model):
    rows = [{"prompt": prompt} for prompt in ("bcd", "h", "cc", "d e")]
    sizes = {"steps": 4, "prompts_per_step": 2, "schedule": "cosine"}
    return write_job(folder, model, rows, train=sizes, checkpoint={"every": 2})


@pytest.fixture
def job(tmp_path, model):
    return write_job(tmp_path, model, train={"steps": 4})


@pytest.fixture
def updates(monkeypatch):
    """The step of every call of the update stage, replays included."""
    steps = []
    call = UpdateStage.__call__

    def spy(self, rollouts, *rest):
        steps.append(rollouts["step"][0].as_py())
        return call(self, rollouts, *rest)

    monkeypatch.setattr(UpdateStage, "__call__", spy)
    return steps


def last_checkpoint(finished):
    """Reads the tensors and the JSON text of the checkpoint of the job's last step."""
    checkpoint = finished.state.checkpoints[finished.state.step]
    with finished.job_store.open(checkpoint.manifest) as folder:
        tensors = load_file(folder / "shard-00000.safetensors")
        return tensors, (folder / "checkpoint.json").read_text()


@pytest.mark.parametrize(
    "extra", [(), ("lora.rank=2", "model.dtype=bfloat16", "train.staleness=1")]
)
def test_ppo_for_2_and_2_steps_equals_4_in_policy_critic_optimiser_and_rate(job, updates, extra):
    whole = train(job, PPO, *extra)
    updates.clear()
    halves = resumed(*run_until_it_stops(job, PPO, "train.steps=2", *extra))
    assert updates == [1, 2, 3, 4]
    tensors, state = last_checkpoint(halves)
    expected, expected_state = last_checkpoint(whole)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert tensors["exp_avg/value_head.weight"].any()
    assert (state, halves.checksum) == (expected_state, whole.checksum)
    for name in ("update/learning_rate", "update/beta"):
        assert halves.metric(name) == whole.metric(name)


@pytest.mark.parametrize(
    ("step", "stop", "expected"),
    [
        (1, [control.pause], [1, 2, 3, 4]),
        (1, [control.end, "cancelled"], [1, 1, 2, 3, 4]),
        (2, [control.end, "failed"], [1, 2, 1, 2, 3, 4]),
        (3, [control.end, "failed"], [1, 2, 3, 3, 4]),
    ],
)
def test_a_stopped_job_goes_on_with_the_same_prompts_and_replays_only_since_its_checkpoint(
    tmp_path, model, updates, step, stop, expected
):
    job = write_job_of_two_epochs(tmp_path, model)
    finished = resumed(*stopped_after(step, stop, job))
    assert updates == expected
    whole = undisturbed(job)
    assert (finished.rollouts(), finished.checksum) == (whole.rollouts(), whole.checksum)


def test_a_replay_uses_the_schedule_that_the_step_had_before_the_job_grew(job):
    def grown(stop):
        return resumed(*stopped_after(3, stop, job, "train.schedule=linear"), steps=6)

    assert grown([control.end, "failed"]).checksum == grown([control.pause]).checksum


def test_two_checkpoints_are_kept_and_every_nth(job, tmp_path):
    finished = train(job, "train.steps=9", "checkpoint={every: 1, keep_every: 3}")
    assert list(finished.state.checkpoints) == [3, 6, 8, 9]
    for kind in ("checkpoints", "versions"):
        folders = (tmp_path / "store/jobs" / finished.state.id / kind).iterdir()
        assert sorted(int(folder.name[:6]) for folder in folders) == [3, 6, 8, 9]


def test_by_default_checkpoints_go_by_time(job):
    assert list(undisturbed(job).state.checkpoints) == [4]
    assert list(train(job, "checkpoint.minutes=1e-9").state.checkpoints) == [3, 4]


def test_a_corrupt_checkpoint_is_named_and_the_one_before_is_used(job, tmp_path):
    stopped = run_until_it_stops(job, "train.steps=3", "checkpoint.every=2")
    next(tmp_path.glob("store/jobs/*/checkpoints/000003-*/shard*")).write_bytes(b"cut")
    finished = resumed(*stopped)
    warning = finished.state.warnings["checkpoint_3"]
    assert "shard-00000.safetensors in the store is corrupt" in warning
    assert finished.checksum == undisturbed(job).checksum


@pytest.mark.parametrize("name", ["inputs/data/train.arrow", "rollouts/000001-*/rollouts.parquet"])
def test_other_corrupt_data_fails_the_job_by_name_until_it_is_restored(job, tmp_path, name):
    stopped = stopped_after(1, [control.end, "cancelled"], job)
    file = next(tmp_path.glob(f"store/jobs/*/{name}"))
    content = file.read_bytes()
    file.write_bytes(content[:-1])
    assert f"{file.name} in the store is corrupt" in resumed(*stopped, expect="failed").state.error
    file.write_bytes(content)
    assert resumed(*stopped).checksum == undisturbed(job).checksum


def test_a_corrupt_copy_of_the_ledger_is_written_again(job, tmp_path):
    stopped = stopped_after(1, [control.pause], job)
    next(tmp_path.glob("store/jobs/*/state.json")).write_text("{")
    assert resumed(*stopped).job_store.read_state().state == "succeeded"


def test_a_worker_with_another_store_fails_no_job(job, tmp_path):
    ledger, store, job_id = submit_inline(job)
    astray = Runner(ledger, Store(str(tmp_path / "elsewhere")), "astray")
    assert not astray.take(job_id, "transformers")
    assert Runner(ledger, store, "inline").take(job_id, "transformers")
    astray.run(job_id, Unit("generate", 1))
    state = ledger.read(job_id)
    assert (state.state, state.units[Unit("generate", 1)].retries) == ("running", 0)
    assert "same ROLLQ_STORE" in state.outage


@pytest.mark.parametrize(
    ("error", "state"), [(OSError("QuotaExceeded"), "paused"), (ConnectionError(), "succeeded")]
)
def test_a_remote_store_that_is_full_pauses_and_one_that_is_away_is_waited_for(
    job, tmp_path, monkeypatch, error, state
):
    started = submit_inline(job, "unit.attempts=1", store_url=f"memory://{tmp_path.name}")
    put_file = MemoryFileSystem.put_file
    errors = [error]

    def once(*arguments):
        if errors:
            raise errors.pop()
        put_file(*arguments)

    monkeypatch.setattr(MemoryFileSystem, "put_file", once)
    drive(*started, expect=state)
    assert resumed(*started).checksum == undisturbed(job).checksum


def test_a_full_disk_pauses_the_job_and_nothing_is_lost(job, monkeypatch):
    write_rollouts = JobStore.write_rollouts

    def full(self, step, *rest):
        if step == 3:
            raise OSError(errno.EDQUOT, "over")
        return write_rollouts(self, step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(JobStore, "write_rollouts", full)
        stopped = run_until_it_stops(job)
    state = stopped.state
    assert (state.state, state.step, bool(state.units[Unit("logprob", 3)].output)) == (
        "paused",
        2,
        True,
    )
    assert "The disk is full" in state.error
    finished = resumed(*stopped)
    assert (finished.checksum, finished.metric("update/retries")) == (
        undisturbed(job).checksum,
        [0] * 4,
    )


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_branch_has_the_optimiser_data_position_and_reference_of_its_parent(
    job, tmp_path, staleness
):
    parent = train(job, PPO, "checkpoint.keep_every=2", f"train.staleness={staleness}")
    started = branch(parent, tmp_path, 2)
    rollouts = parent.rollouts()
    checksum = parent.checksum
    parent.job_store.delete()
    for name in ("train.jsonl", "rewards.py"):
        (tmp_path / name).unlink()
    child = drive(*started)
    assert child.rollouts() == [row for row in rollouts if row["step"] > 2]
    assert child.checksum == checksum


def test_a_branch_may_change_its_algorithm_rewards_and_step_size(job, tmp_path):
    parent = train(job, "train.steps=1", "data.shuffle=false")
    (tmp_path / "rewards.py").write_text("def share_of_a(prompts): return [7] * len(prompts)")
    overrides = ["algorithm=ppo", "train.prompts_per_step=2", "data.shuffle=false", "train.steps=3"]
    child = drive(*branch(parent, tmp_path, 1, *overrides, job=job))
    assert [row["row"] for row in child.rollouts()[::4]] == [4, 5, 6, 7]
    assert child.metric("reward/mean") == [7, 7]
    assert child.metric("logprob/kl")[0] > 0.01


@pytest.mark.parametrize(
    ("step", "override", "message"),
    [
        (1, "train.steps=9", "no checkpoint at step 1. It has: 2"),
        (2, "seed=1", "train.steps: a branch counts on from step 2"),
        (2, "lora.rank=2", "Leave both as they are"),
        (2, "train={steps: 9, staleness: 1}", "older versions were not kept"),
    ],
)
def test_a_branch_that_cannot_work_is_refused(job, tmp_path, step, override, message):
    with pytest.raises(rollq.InputError, match=message):
        branch(train(job, "train.steps=2"), tmp_path, step, override)
    assert len(list(tmp_path.glob("store/jobs/*"))) == 1


@pytest.mark.parametrize("fixture", sorted((Path(__file__).parents[1] / "stored").glob("format-*")))
def test_a_job_stored_by_an_earlier_release_resumes(fixture, tmp_path, monkeypatch):
    shutil.copytree(fixture, tmp_path / "store")
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
    (stored,) = rollq.Client().jobs()
    status = rollq.resume(stored.id, inline=True, ui=False, out=tmp_path / "out")
    assert (stored.step, stored.checkpoints, status.state, status.step) == (3, [2], "succeeded", 5)
    job_store = JobStore(Store(str(tmp_path / "store")), stored.id)
    weights = Finished(job_store.read_state(), job_store).weights()
    # Another CPU rounds differently, while one step moves a weight by about 0.01.
    torch.testing.assert_close(
        weights, load_file(fixture / "expected.safetensors"), atol=1e-4, rtol=0
    )
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 6
