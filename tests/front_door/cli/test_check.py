"""`rollq check`: what it shows of a job, and what it warns of."""

import json
import sys

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import rollq
from rollq.api.status import status_of
from rollq.cli import app
from rollq.pipeline.preflight.dry_run.advice import on_settings
from rollq.pipeline.preflight.dry_run.survey import survey
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from tests import oracle
from tests.drivers import submit_inline
from tests.shapes import LONG, keep_only_names, write_shape
from tests.tiny import CHAT_TEMPLATE, make_byte_model, make_model, python_reward, write_job

ROWS = [{"question": "c" * n, "answer": f"So:\n#### {n},000"} for n in range(1, 101)]
SOUND = ["train.learning_rate=1e-6"]


def check(job, *arguments):
    return CliRunner().invoke(app, ["check", str(job), *SOUND, *arguments])


def test_it_shows_lengths_answers_scores_and_memory_without_the_weights(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    weights = sum(parameter.numel() for parameter in oracle.load(model).parameters())
    keep_only_names(model)
    monkeypatch.delattr(AutoModelForCausalLM.__mro__[1], "from_pretrained")
    job = write_job(tmp_path, model, ROWS, rewards=[{"type": "math"}])
    found = json.loads(check(job, "--json").stdout)
    assert (found["train"]["rows"], found["train"]["first"]) == (100, "<s>1:c</s>2:")
    assert found["train"]["tokens"] == {"min": 7, "p50": 56, "p90": 96, "p99": 105, "max": 106}
    (math,) = found["rewards"]
    assert math["parsed_gold"] == "1000"
    assert [trial["score"] for trial in math["trials"]] == [1, 0]
    assert found["weights"] == weights
    assert found["warnings"] == []
    assert found["memory_bytes"]["update"] > 16 * weights
    assert found["memory_bytes"]["reward"] == 0


def test_it_places_a_job_on_the_gpus_that_it_is_told_of(tmp_path):
    job = write_shape(tmp_path, "Qwen3-8B")
    found = json.loads(
        check(job, LONG, "--gpus=4", "--gpu-memory=80", "--json", "--no-trials").stdout
    )
    fit = found["fit"]
    assert (found["dtype"], fit["engine"], fit["fits"]) == ("bfloat16", "vllm", True)
    assert (fit["micro_batch_tokens"], fit["activation_checkpointing"]) == (16384, True)
    assert [worker["gpus"] for worker in fit["workers"]] == [[0, 1, 2], [3]]
    assert found["memory_bytes"]["update"] == fit["workers"][0]["peak_bytes"]


def test_a_job_that_does_not_fit_those_gpus_is_bad_input_with_what_would(tmp_path):
    result = check(write_shape(tmp_path, "Qwen3-8B"), "--gpu-memory=80", "--no-trials")
    assert isinstance(result.exception, InputError)
    assert "would fit with lora.rank=16, or with " in " ".join(result.stdout.split())


@pytest.mark.parametrize("size", ["0", "nan", "80000"])
def test_a_gpus_memory_is_in_gb(tmp_path, model, size):
    result = check(write_job(tmp_path, model), f"--gpu-memory={size}")
    assert "--gpu-memory: give GB" in str(result.exception)


def test_the_datas_text_stays_text(tmp_path):
    model = make_byte_model(tmp_path / "model")
    rows = [{"prompt": "a[bold]\x1b[2J\u202e[/x]", "answer": "[red]\x1b]0;title\x07"}]
    shown = check(write_job(tmp_path, model, rows, rewards=[{"type": "exact"}])).stdout
    assert r"| a[bold]\x1b[2J\u202e[/x]" in shown
    assert "\x1b" not in shown
    assert "[red]" in shown


def test_a_reward_that_fails_every_trial_is_bad_input(tmp_path, model):
    job = write_job(tmp_path, model, code="def f(**unused): 1 / 0", rewards=[python_reward("f")])
    result = check(job)
    assert "ZeroDivisionError: division by zero (rewards.py, line 1)" in result.stdout
    assert isinstance(result.exception, InputError)
    assert check(job, "--no-trials").exit_code == 0


def test_it_warns_of_data_that_cannot_teach(tmp_path):
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    rows = [{"prompt": "<s>1:cdefg</s>", "answer": answer} for answer in ("1", "a\n####")]
    rewards = [{"type": "math"}, {"type": "exact", "extract": "<a>(.*)</a>"}]
    job = write_job(tmp_path, model, rows, rewards=rewards, data={"max_prompt_tokens": 8})
    warnings = "\n".join(survey(load_job(job, [*SOUND, "train.steps=50"])).warnings)
    assert "100.0% of the prompts will be cut" in warnings
    assert "get the chat template a second time" in warnings
    assert "each row is used 100 times" in warnings
    assert "'math' cannot read 1 of up to 200 golds, the first at train.jsonl, line 2" in warnings
    assert "'exact' scores the gold no higher than no answer" in warnings


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("train.learning_rate=0", "train.learning_rate"),
        ("train.learning_rate=1e-3", "train.learning_rate"),
        ("lora.rank=4", "train.learning_rate"),
        ("train.warmup_steps=9", "train.warmup_steps"),
        ("generate.top_k=1", "generate.top_k"),
        ("generate.temperature=0.05", "generate.temperature"),
        ("rewards.0.weight=0", "rewards"),
        ("rewards=[{type: length}]", "rewards"),
        ("rewards=[{type: format}]", "generate.max_new_tokens"),
        ("algorithm.beta=2", "algorithm.beta"),
    ],
)
def test_it_warns_of_settings_that_cannot_learn(tmp_path, model, overrides, key):
    job = load_job(write_job(tmp_path, model), [*SOUND, *overrides.split(";")])
    assert [warning.partition(":")[0] for warning in on_settings(job)] == [key]


def test_it_scores_the_users_own_responses_and_says_what_it_read(tmp_path, model):
    job = write_job(tmp_path, model, ROWS, rewards=[{"type": "math"}, python_reward("share_of_a")])
    responses = ["--response", r"<think>\boxed{1000}</think>aa 7", "--response", "1,000"]
    found = json.loads(check(job, "--json", "--no-trials", *responses).stdout)["rewards"]
    assert [[trial["score"] for trial in reward["responses"]] for reward in found] == [
        [0, 1],
        [0.25, 0],
    ]
    assert [reward["trials"] for reward in found] == [[], []]
    assert (
        "1        for your response '1,000'\n           extracted: '1,000'"
        in check(job, *responses).stdout
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("generate.engine=vllm", "vLLM is not installed"),
        ("notify={url_env: NO_SUCH}", "NO_SUCH"),
        ("rewards=[{type: http, url: 'http://127.0.0.1:1', api_key_env: NO_KEY}]", "NO_KEY"),
    ],
)
def test_it_refuses_what_run_would(tmp_path, model, monkeypatch, setting, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    job = write_job(tmp_path, model)
    with pytest.raises(InputError, match=message) as by_run:
        rollq.run(job, [setting])
    assert str(check(job, setting, "--no-trials").exception) == str(by_run.value)


def test_run_and_submit_give_its_warnings_and_status_keeps_them_in_order(
    tmp_path, model, empty_pool, capsys
):
    code = "def deaf(solution_str, ground_truth): return 0"
    rows = [{"prompt": "c" * 20, "answer": "1", "context": "d"}]
    sections = {"lora": {}, "rewards": [python_reward("deaf")], "data": {"max_prompt_tokens": 8}}
    job = write_job(tmp_path / "job", model, rows, code, **sections)
    overrides = [*SOUND, "train.steps=1", "train.warmup_steps=5"]
    warnings = json.loads(check(job, "--json", *overrides).stdout)["warnings"]
    subjects = ["'context'", "learning_rate", "warmup_steps", "will be cut", "gold no higher"]
    assert all(subject in text for subject, text in zip(subjects, warnings, strict=True))

    client = empty_pool.client
    assert client.status(client.submit(job, overrides)).warnings == warnings
    assert client.status(client.submit(job, overrides, trials=False)).warnings == warnings[:-1]
    assert rollq.run(job, overrides, inline=True, ui=False).warnings[:5] == warnings
    printed = " ".join(capsys.readouterr().err.split())
    assert all(f"warning: {text}" in printed for text in warnings)


def test_a_slow_reward_does_not_hold_up_a_submit(tmp_path, model, empty_pool, monkeypatch):
    monkeypatch.setattr("rollq.pipeline.preflight.dry_run.review.TRIAL_SECONDS", 0.1)
    code = "import time\ndef share_of_a(completions): time.sleep(600)"
    job = write_job(tmp_path / "job", model, code=code)
    client = empty_pool.client
    assert (
        client.status(client.submit(job, [*SOUND, "rewards.0.timeout_seconds=600"])).warnings == []
    )


def test_a_function_is_tried_on_the_forms_that_an_answer_usually_has(tmp_path, model):
    code = "def compute_score(solution_str, ground_truth): return solution_str == '#### 4'"
    job = write_job(
        tmp_path,
        model,
        [{"prompt": "c", "answer": 4}] * 9,
        code,
        rewards=[python_reward("compute_score")],
    )
    found = survey(load_job(job, SOUND))
    assert ([trial.score for trial in found.rewards[0].trials], found.warnings) == ([1, 0], [])


def test_a_pass_threshold_that_the_reward_cannot_reach_is_warned_of(tmp_path, model):
    rewards = [{"type": "length"}, {"type": "math"}]
    job = write_job(tmp_path, model, rewards=rewards, data={"eval_split": 2})
    (warning,) = on_settings(load_job(job, SOUND))
    assert warning.startswith("eval.pass_threshold: reward 'length' scores at most 0")
    assert list(on_settings(load_job(job, [*SOUND, "eval.pass_reward=math"]))) == []


def test_check_and_status_say_which_plan_a_job_has_and_why(tmp_path, model):
    job = write_job(tmp_path, model)
    fused = " ".join(check(job).stdout.split())
    assert (
        "Plan: fused The update's worker recomputes log-probs in the pass that it trains" in fused
    )
    ledger, _store, job_id = submit_inline(job, "train.passes=2")
    status = status_of(ledger.read(job_id))
    assert status.plan == "separate"
    assert status.plan_reason.endswith("because train.passes makes several updates a step.")
