"""`rollq eval` and `rollq.evaluate`, of job files, models and the steps of stored jobs."""

import json
import shutil
from statistics import fmean

import pytest
from scipy import stats

import rollq
from rollq.api.evaluating.subject import reading_evaluation
from rollq.api.lookup import Lookup
from rollq.api.parents import find_chain
from rollq.pipeline.stages.job_stages import JobStages
from rollq.schemas.metrics import _evaluation_names
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.settings import Settings
from tests.drivers import drive, train
from tests.processes.forking import forked_rollq
from tests.tiny import PROMPTS, python_reward, write_job

CODE = """
def share_of_a(completions, **unused):
    return [completion.count("a") / 8 for completion in completions]

def has_answer(completions, answer, **unused):
    return [float(letter in completion) for completion, letter in zip(completions, answer)]
"""
ROWS = [{"prompt": prompt, "answer": "abcd"[at % 4]} for at, prompt in enumerate(PROMPTS)]
SECTIONS = {
    "rows": ROWS,
    "code": CODE,
    "rewards": [python_reward("has_answer"), python_reward("share_of_a")],
}
SAMPLING = {"every": 1, "rollouts_per_prompt": 4}


@pytest.fixture(autouse=True)
def store_url(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
    return str(tmp_path / "store")


def evaluated(subject, overrides=()):
    """Runs an evaluation as `rollq.evaluate` does inline, but without MLflow."""
    lookup = Lookup(Settings.from_environment())
    ledger = MemoryLedger()
    with reading_evaluation(lookup, subject, overrides) as evaluation:
        chain = find_chain(lookup, evaluation.job)
        state = store_job(evaluation.job, lookup.store, enqueue=ledger.create, chain=chain)
    finished = drive(ledger, lookup.store, state.id)
    record = finished.state.evaluations[0]
    job = finished.job_store.read_job(finished.state)
    assert set(record.metrics) == _evaluation_names(job)
    assert not list(lookup.store.local_folder.glob(f"jobs/{state.id}/**/model/*.safetensors"))
    return record.metrics, finished.job_store.read_rollouts(record).to_pylist()


def assert_as_in_training(subject, finished, step):
    (record,) = [e for e in finished.job_store.read_evaluations(finished.state) if e.step == step]
    expected = {name: value for name, value in record.metrics.items() if name != "eval/seconds"}
    metrics, rollouts = evaluated(subject)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    in_training = finished.job_store.read_rollouts(record).to_pylist()
    assert [row["response_ids"] for row in rollouts] == [r["response_ids"] for r in in_training]


def test_each_kept_step_does_as_it_did_in_training_once_the_users_files_are_gone(
    tmp_path, model, store_url
):
    own_model = shutil.copytree(model, tmp_path / "job/model")
    data = {
        "train": [{"name": "one", "path": "train.jsonl"}, {"name": "two", "path": "train.jsonl"}]
    }
    data["eval_split"] = 6
    job = write_job(tmp_path / "job", own_model, **SECTIONS, data=data, eval=SAMPLING)
    finished = train(job, "checkpoint.keep_every=2", store_url=store_url)
    shutil.rmtree(tmp_path / "job")
    job_id = finished.state.id

    assert (
        len(
            {
                e.metrics["eval/reward_mean"]
                for e in finished.job_store.read_evaluations(finished.state)
            }
        )
        == 4
    )
    assert_as_in_training(job_id[:-3], finished, step=3)
    assert_as_in_training(f"{job_id}@2", finished, step=2)
    assert_as_in_training(f"{job_id}@best", finished, step=finished.state.best_step)
    assert_as_in_training(f"{job_id}@0", finished, step=0)
    with pytest.raises(rollq.InputError, match=r"has not kept version 9. It has: .*2, 3"):
        evaluated(f"{job_id}@9")


def test_the_held_out_loss_of_an_adapter_is_that_of_its_training(tmp_path, model, store_url):
    rows = [{"prompt": prompt, "response": "a" * (1 + at)} for at, prompt in enumerate(PROMPTS)]
    sections = {"rewards": None, "generate": None, "algorithm": "sft", "lora": {"rank": 2}}
    job = write_job(tmp_path, model, rows, data={"eval": "train.jsonl"}, **sections)
    finished = train(job, store_url=store_url)
    assert_as_in_training(finished.state.id, finished, step=3)

    sampling = ["algorithm=grpo", "rewards=[{type: regex, pattern: a}]"]
    _, sampled = evaluated(finished.state.id, [*sampling, "generate.max_new_tokens=30"])
    assert {row["response"] for row in sampled} - {row["response"] for row in rows}
    with pytest.raises(rollq.InputError, match="context of 128"):
        evaluated(finished.state.id, sampling)  # The limit is not that of the data's responses.

    metrics, rollouts = evaluated(f"{finished.state.id}@0")
    # The ratio estimator's standard error, with a prompt as what is drawn.
    sums = [-sum(row["logprobs"]) for row in rollouts]
    counts = [len(row["logprobs"]) for row in rollouts]
    loss = sum(sums) / sum(counts)
    residuals = [total - loss * count for total, count in zip(sums, counts, strict=True)]
    expected = stats.t.interval(0.95, 7, loc=loss, scale=stats.sem(residuals) / fmean(counts))
    assert (metrics["eval/loss_low"], metrics["eval/loss_high"]) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_step_is_evaluated_on_other_data_with_other_columns_and_rewards(
    tmp_path, model, store_url
):
    rewards = [{"type": "exact"}, python_reward("share_of_a")]
    job = write_job(tmp_path, model, ROWS, rewards=rewards, data={"eval_split": 2})
    job_id = train(job, "train.steps=1", store_url=store_url).state.id

    def share_of_a(completions):
        return [7.0] * len(completions)

    other = [{"question": prompt, "solution": "a"} for prompt in PROMPTS[:5]]
    metrics, rollouts = evaluated(job_id, {"data.eval": other, "rewards.1": share_of_a})
    assert [json.loads(row["data"]) for row in rollouts] == other
    assert metrics["eval/share_of_a/mean"] == 7


def test_each_row_of_a_mix_passes_by_its_own_reward(tmp_path, model, store_url):
    rows = [{"prompt": text, "kind": "xy"[at % 2]} for at, text in enumerate(PROMPTS)]
    patterns = {"x": "never", "y": ".*"}
    rewards = [
        {"type": "regex", "pattern": patterns[kind], "when": {"kind": kind}} for kind in "xy"
    ]
    data = {"train": [{"name": "all", "path": "train.jsonl"}], "eval": "train.jsonl"}
    job = write_job(tmp_path, model, rows, rewards=rewards, data=data)
    finished = train(job, "train.steps=1", store_url=store_url)
    assert finished.state.evaluations[1].metrics["eval/pass_at_1"] == 0.5
    assert_as_in_training(finished.state.id, finished, step=1)


def test_an_override_of_a_stored_job_has_its_whole_effect(tmp_path, model, store_url):
    data = {"eval": [{"name": "few", "path": "train.jsonl"}]}
    job = write_job(tmp_path, model, ROWS[:2], data=data, eval={"max_new_tokens": 8})
    job_id = train(job, "train.steps=1", store_url=store_url).state.id
    _, rollouts = evaluated(job_id, {"data.eval.0.path": ROWS, "generate.max_new_tokens": 2})
    assert len(rollouts) == len(ROWS)
    assert max(len(row["response_ids"]) for row in rollouts) == 2
    with pytest.raises(rollq.InputError, match="were split at submit"):
        evaluated(job_id, ["data.eval_split=1"])


def test_a_job_file_is_evaluated_with_no_optimiser_and_no_advice_on_training(
    tmp_path, model, monkeypatch, own_home, capsys
):
    monkeypatch.delattr(JobStages, "training")
    job = write_job(tmp_path, model, **SECTIONS, mlflow={"log_model": True})
    metrics = rollq.evaluate(job, {"eval.rollouts_per_prompt": 4}, inline=True)

    (status,) = rollq.Client().jobs()
    assert (status.name, status.state, status.steps) == ("tiny-eval", "succeeded", 0)
    assert status.warnings == []
    assert "so data.train is evaluated" in capsys.readouterr().err
    by_prompt = {}
    for row in rollq.Client().rollouts(status.id, evaluation=True).to_pylist():
        by_prompt.setdefault(row["group"], []).append(len(row["response_ids"]))
    means = list(map(fmean, by_prompt.values()))
    ends = metrics["eval/response_len_mean_low"], metrics["eval/response_len_mean_high"]
    assert ends == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval(0.95))
    for name in ("reward_mean", "pass_at_1", "pass_at_4", "has_answer/mean"):
        low, value, high = (metrics[f"eval/{name}{end}"] for end in ("_low", "", "_high"))
        assert low < value <= high <= 2
    with pytest.raises(rollq.InputError, match="only evaluates"):
        rollq.resume(status.id, steps=2)


def test_the_command_evaluates_a_model_on_the_queues_workers(
    tmp_path, model, empty_pool, monkeypatch
):
    for name, value in empty_pool.environment.items():
        monkeypatch.setenv(name, value)
    file = write_job(tmp_path, model, ROWS).with_name("train.jsonl")
    empty_pool.start()
    arguments = ["eval", model, f"data.eval={file}", "rewards=[{type: regex, pattern: a}]"]
    arguments.append("generate.max_new_tokens=8")
    as_json = forked_rollq(*arguments, "--json")
    as_table = forked_rollq(*arguments)

    assert (as_json.returncode, as_table.returncode) == (0, 0), as_json.stderr
    metrics = json.loads(as_json.stdout)
    first, _second = empty_pool.client.jobs()
    responses = empty_pool.client.rollouts(first.id, evaluation=True)["response"].to_pylist()
    assert 0 < metrics["eval/pass_at_1"] == fmean("a" in text for text in responses)
    value, low, high = (metrics[f"eval/pass_at_1{end}"] for end in ("", "_low", "_high"))
    lines = [" ".join(line.split()) for line in as_table.stdout.splitlines()]
    assert f"eval/pass_at_1 {value:.3f} {low:.3f} to {high:.3f}" in lines
    finished = empty_pool.finish(first.id)
    assert empty_pool.logged_steps(finished, "eval/pass_at_1_low") == [0]
    assert finished.state.warnings == {}


@pytest.mark.parametrize(
    ("subject", "overrides", "message"),
    [
        ("a/model", [], "data.eval: missing. Name the prompts"),
        ("a/model", ["data.eval=x.jsonl"], "rewards"),
        ("a/model", ["data.train=x.jsonl"], "Write data.eval"),
        ("a/model", ["generate.rollouts_per_prompt=8"], "Write eval.rollouts_per_prompt"),
        ("tiny-0123abcd", ["data.eval=x.jsonl"], "there is no job 'tiny-0123abcd'"),
        ("tiny@last", [], "write ID, ID@STEP or ID@best"),
        ("example:calculator", [], "has to be trained first"),
        ("none.yaml", [], "cannot read the job file"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_with_the_fix(subject, overrides, message):
    with pytest.raises(rollq.InputError, match=message):
        rollq.evaluate(subject, overrides)
