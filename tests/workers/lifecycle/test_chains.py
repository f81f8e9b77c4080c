"""Jobs that start from another job's model, and branches from a job's best step."""

import signal

import pytest
import torch
from safetensors.torch import load_file

import rollq
from rollq.api.lookup import Lookup
from rollq.api.parents import find_chain
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.export import export_job
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan import control
from rollq.workers.plan.chaining import Outlook, outlook_for
from rollq.workers.settings import Settings
from tests import oracle
from tests.drivers import drive, train
from tests.gate import close_gate, open_gate
from tests.processes.forking import forked_rollq
from tests.processes.services import wait_until
from tests.tiny import CHAT_TEMPLATE, PROMPTS, make_model, python_reward, write_job
from tests.workers.lifecycle.restarts import branch, run_until_it_stops, stopped_after

RULE = [{"type": "regex", "pattern": "a"}]
# Training raises the share of "a", and the evaluation's reward is for having none.
PEAKING = {
    "code": """
def contrary(completions, held_out=None, **unused):
    signs = [-1 if flag else 1 for flag in held_out]
    return [sign * text.count("a") for sign, text in zip(signs, completions)]
""",
    "rewards": [python_reward("contrary")],
    "rows": [{"prompt": prompt, "held_out": False} for prompt in PROMPTS],
    "data": {"eval": "eval.jsonl"},
    "eval": {"every": 2, "rollouts_per_prompt": 32},
    "train": {"steps": 8},
}


def peaking_early(folder, model):
    job = write_job(folder, model, **PEAKING)
    (folder / "eval.jsonl").write_text('{"prompt": "cc", "held_out": true}\n')
    return job


def test_three_jobs_that_are_submitted_at_once_run_as_if_each_were_exported(
    empty_pool, tmp_path, model
):
    pool = empty_pool
    teacher = make_model(tmp_path / "teacher", "qwen2")
    demonstrations = [{"prompt": prompt, "completion": "abc"} for prompt in PROMPTS]
    stages = {
        "warm": {
            "rows": demonstrations,
            "algorithm": {"type": "sft"},
            "generate": None,
            "rewards": None,
            "data": {"chat_template": CHAT_TEMPLATE, "eval": "train.jsonl"},
        },
        "taught": {
            "algorithm": {"type": "distill", "teacher": str(teacher)},
            "rewards": None,
            "lora": {"rank": 2},
            "train": {"steps": 6},
        },
        "rewarded": {"algorithm": {"beta": 0.1}},
    }
    files = [
        write_job(tmp_path / name, model, name=name, **stage) for name, stage in stages.items()
    ]
    ids = [pool.client.submit(files[0])]
    # Neither takes the place of a job that it waits for.
    ids.append(pool.client.submit(files[1], [f"model=job:{ids[0]}@best"], priority=5))
    ids.append(pool.client.submit(files[2], [f"model=job:{ids[1]}@2"], priority=9))
    assert [pool.client.status(job_id).waiting for job_id in ids[1:]] == [
        f"for {ids[0]}, whose model it starts from, to finish",
        f"for {ids[1]}, whose model it starts from, to reach step 2",
    ]
    pool.start()
    runs = [pool.finish(job_id) for job_id in ids]
    assert [run.state.state for run in runs] == ["succeeded"] * 3

    for parent, run, file, step in zip(runs, runs[1:], files[1:], (3, 2), strict=False):
        tags = pool.mlflow.get_run(run.state.tracking.run_id).data.tags
        assert tags["rollq.parent"] == f"{parent.state.id}@{step}"
        assert tags["mlflow.runName"] == run.state.id
        assert tags["mlflow.parentRunId"] == parent.state.tracking.run_id
        export_job(parent.job_store, parent.state, file.parent / "start", step=step)
        by_hand = train(file, f"model={file.parent}/start/model")
        assert run.rollouts() == by_hand.rollouts()
        torch.testing.assert_close(run.weights(), by_hand.weights(), atol=0, rtol=0)

    # The last job stands alone, and so does a branch of it.
    for job_id in ids[:2]:
        pool.client.remove(job_id)
    further = pool.client.submit(overrides=["train.steps=4"], branch_from=f"{ids[2]}@3")
    pool.client.resume(ids[2], 4)
    assert pool.finish(further).checksum == pool.finish(ids[2]).checksum


def test_a_chain_fails_with_the_reason_and_can_be_resumed(empty_pool, gated_job, tmp_path, model):
    pool, client = empty_pool, empty_pool.client
    later = write_job(tmp_path / "later", model, rewards=RULE, train={"steps": 1})
    close_gate(gated_job)
    first = client.submit(gated_job, trials=False)
    second = client.submit(later, [f"model=job:{first}"])
    third = client.submit(later, [f"model=job:{second}"])
    worker = pool.start("generate,logprob,update")
    pool.start("reward")
    pool.reach(first, 2)
    client.pause(first)
    pool.wait_for_reason(second, "It is paused")
    with pytest.raises(InputError, match=f"{second} has yet to copy its model from {first}"):
        client.remove(first)

    pool.ledger.change(first, control.end, "failed", "The reward broke.")
    error = pool.finish(third).state.error
    assert f"{second} failed: " in error
    assert f"{first} failed: The reward broke. `rollq resume {first}`" in error
    with pytest.raises(InputError, match=f"model: {first} failed: The reward broke.*from step 2"):
        client.submit(later, [f"model=job:{first}"])

    open_gate(gated_job)
    worker.send_signal(signal.SIGKILL)
    for job_id in (first, second, third):
        client.resume(job_id)
    pool.start()
    wait_until(lambda: client.status(third).has_ended)
    assert [client.status(job_id).parent for job_id in (second, third)] == [
        f"{first}@4",
        f"{second}@1",
    ]
    assert client.status(third).state == "succeeded"


def test_run_and_check_take_a_finished_jobs_model_and_refuse_a_removed_one(
    own_home, tmp_path, model
):
    job = write_job(tmp_path, model, rewards=RULE, train={"steps": 2})
    first = rollq.run(job, inline=True, ui=False)
    assert "The job can run." in forked_rollq("check", job, f"model=job:{first.id}").stderr
    second = rollq.run(job, [f"model=job:{first.id}"], inline=True, ui=False)
    assert (second.state, second.parent) == ("succeeded", f"{first.id}@2")
    client = rollq.Client()
    client.export(first.id, tmp_path / "out")
    own = oracle.load(tmp_path / "out/model")
    for row in client.rollouts(second.id, 1).to_pylist():
        expected = oracle.logprobs(own, row["prompt_ids"], row["response_ids"])
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)

    client.remove(first.id)
    refusals = {
        first.id: "there is no job .* If it was removed, name the folder",
        f"{second.id}@1": "has not kept step 1. job:.*@STEP can start from step 2",
        f"{second.id}@3": "ends at step 2",
        f"{second.id}@best": "has no evaluation, and so no best step",
        f"{second.id}@last": "write job:ID, job:ID@STEP or job:ID@best",
    }
    for source, message in refusals.items():
        with pytest.raises(InputError, match=f"model: .*{message}"):
            rollq.run(job, [f"model=job:{source}"], inline=True, ui=False)


def test_a_job_keeps_what_others_wait_for_when_it_is_extended(empty_pool, tmp_path, model):
    pool = empty_pool
    job = write_job(tmp_path, model, rewards=RULE, train={"steps": 2}, checkpoint={"every": 1})
    worker = pool.start()
    first = pool.finish(pool.client.submit(job)).state.id
    worker.send_signal(signal.SIGKILL)
    later = [pool.client.submit(job, [f"model=job:{first}{step}"]) for step in ("", "@1")]
    pool.client.resume(first, 6)
    pool.start()
    states = [pool.finish(job_id).state for job_id in later]
    assert pool.client.status(first).checkpoints == [5, 6]
    assert [(state.state, state.parent) for state in states] == [
        ("succeeded", f"{first}@2"),
        ("succeeded", f"{first}@1"),
    ]


def test_a_job_of_a_rollq_run_keeps_a_step_and_is_not_waited_for_once_killed(
    own_home, tmp_path, model
):
    lookup = Lookup(Settings.from_environment())
    stop = [{"metric": "reward/mean", "above": -1, "action": "pause"}]
    job = write_job(tmp_path, model, rewards=RULE, stop=stop, train={"steps": 5})
    paused = rollq.run(job, inline=True, ui=False)

    def waiting_for(source):
        chained = load_job(job, [f"model=job:{source}", "stop=[]"])
        ledger = MemoryLedger()
        chain = find_chain(lookup, chained)
        state = store_job(chained, lookup.store, chain=chain, enqueue=ledger.create)
        return ledger, lookup.store, state.id

    for_a_step, for_the_end = waiting_for(f"{paused.id}@3"), waiting_for(paused.id)
    job_store = lookup.job_store(paused.id)
    state = job_store.read_state()
    gone = state.owner.model_copy(update={"created": 0.0})
    job_store.write_state(state.model_copy(update={"state": "running", "owner": gone}))
    assert "that it belonged to was killed" in drive(*for_the_end, expect="failed").state.error
    rollq.resume(paused.id, inline=True, ui=False)
    assert drive(*for_a_step).state.parent == f"{paused.id}@3"


def test_a_step_that_a_stop_rule_cuts_off_is_not_waited_for(tmp_path, model):
    stop = [{"metric": "reward/mean", "above": -1}]
    state = run_until_it_stops(write_job(tmp_path, model, rewards=RULE, stop=stop)).state
    assert outlook_for(state, None) == Outlook(step=1)
    assert "ends at step 1" in outlook_for(state, 2).problem


@pytest.mark.parametrize(
    "overrides", [(), ("lora.rank=2",), ("model.dtype=bfloat16", "algorithm=ppo")]
)
def test_a_branch_from_a_best_step_without_a_checkpoint_has_its_weights(tmp_path, model, overrides):
    parent = drive(*run_until_it_stops(peaking_early(tmp_path, model), *overrides))
    best = parent.state.best_step
    assert best not in parent.state.checkpoints
    settings = [f"train.steps={best + 1}", "train.learning_rate=0"]
    child = drive(*branch(parent, tmp_path, "best", *settings))
    assert child.state.parent == f"{parent.state.id}@{best}"
    torch.testing.assert_close(child.weights(), parent.weights(best), atol=0, rtol=0)
    responses = [[row["response_ids"] for row in run.rollouts(best + 1)] for run in (child, parent)]
    assert responses[0] == responses[1]

    warning = child.state.warnings["weights_only"]
    is_reduced = "model.dtype=bfloat16" in overrides
    assert "These start afresh: AdamW's moments" in warning
    assert ("master weights" in warning, "the critic" in warning) == (is_reduced, is_reduced)
    if is_reduced:
        with child.job_store.open(child.state.checkpoints[best].manifest) as folder:
            master = load_file(folder / "shard-00000.safetensors")["weight/model.norm.weight"]
        assert (master != master.bfloat16()).all()


def test_a_branch_from_a_best_step_with_a_checkpoint_loses_nothing(tmp_path, model):
    parent = drive(*run_until_it_stops(peaking_early(tmp_path, model), "checkpoint.keep_every=2"))
    child = drive(*branch(parent, tmp_path, "best"))
    assert child.state.first_step < 8
    assert child.checksum == parent.checksum
    assert "weights_only" not in child.state.warnings


def test_a_branch_from_the_best_step_says_what_it_needs(tmp_path, model):
    stale = run_until_it_stops(peaking_early(tmp_path, model), "train.staleness=1")
    with pytest.raises(InputError, match=r"older versions were not kept\. Set it to at most 0"):
        branch(stale, tmp_path, "best")
    drive(*branch(stale, tmp_path, "best", "train.staleness=0"))
    unevaluated = stopped_after(1, (control.pause,), write_job(tmp_path, model, rewards=RULE))
    with pytest.raises(InputError, match="no evaluation of a trained step, so none is the best"):
        branch(unevaluated, tmp_path, "best")


@pytest.mark.faults
def test_ranks_fine_tune_and_evaluate_another_jobs_model(empty_pool, tmp_path, model):
    pool = empty_pool
    rows = [{"prompt": prompt, "completion": "abc"} for prompt in PROMPTS]
    sections = {"algorithm": {"type": "sft"}, "rewards": None, "generate": None}
    job = write_job(tmp_path, model, rows, data={"eval": "train.jsonl"}, **sections)
    first = pool.client.submit(job)
    second = pool.client.submit(job, [f"model=job:{first}"])
    pool.start("update", "--ranks", "2")
    pool.start("generate,reward")

    def losses(run):
        evaluations = run.job_store.read_evaluations(run.state)
        return [record.metrics["eval/loss"] for record in evaluations]

    at_start, at_end = losses(pool.finish(first))
    assert [at_start, at_end] == pytest.approx(losses(train(job)), abs=1e-4)
    taken_over, last = losses(pool.finish(second))
    assert taken_over == pytest.approx(at_end, abs=1e-6)
    assert last < at_end < at_start
