"""The reward stage and users' reward functions, in real child processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollq.schemas.errors import InputError, RewardFailing, RollqError
from rollq.workers.plan import control
from tests.drivers import Stages, drive, gather, submit_inline, train
from tests.pipeline.rewards.scoring import score
from tests.tiny import CHAT_TEMPLATE, make_model, python_reward, write_job

pytestmark = pytest.mark.fresh_children


def test_scores_are_weighted_and_none_leaves_a_reward_out(tmp_path, model):
    code = """
        import numpy
        def length(completions): return numpy.array([len(text) for text in completions])
        async def picky(completions): return [2 if "a" in text else None for text in completions]
    """
    rewards = [python_reward("length", weight=0.5), python_reward("picky", weight=-3)]
    columns, report = score(tmp_path, model, code, rewards, ["ab", "cdef"])
    assert (columns["score_length"], columns["score_picky"]) == ([2, 4], [2, None])
    assert (columns["reward"], report.reward_failures) == ([-5, 2], {})


def test_a_rollout_that_every_reward_skips_is_unscored(tmp_path, model):
    columns, _ = score(
        tmp_path, model, "def f(**unused): return [None, 0]", [python_reward("f")], ["a", "b"]
    )
    assert columns["reward"] == [None, 0]


def test_the_function_gets_trls_arguments_and_each_value_as_written(tmp_path):
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    code = f"""
        import json, pathlib
        def spy(trainer_state, log_extra, log_metric, **arguments):
            arguments["state"] = [trainer_state.global_step, trainer_state.max_steps]
            pathlib.Path("{tmp_path}/seen.json").write_text(json.dumps(arguments))
            return [0] * 4
    """
    chat = [{"role": "user", "content": "c"}]
    rows = [
        {"prompt": "b", "answer": 4, "reward": {"a": 1}},
        {"prompt": chat, "answer": "1/2", "reward": {"b": 2}},
        {"prompt": "b", "answer": None},
        {"prompt": "b", "answer": ["a"]},
    ]
    columns, _ = score(tmp_path, model, code, [python_reward("spy")], ["e", "f", "g", "h"], rows)
    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "prompts": ["b", chat, "b", "b"],
        "prompt": ["b", chat, "b", "b"],
        "completions": ["e", [{"role": "assistant", "content": "f"}], "g", "h"],
        "completion_ids": columns["response_ids"],
        "answer": [4, "1/2", None, ["a"]],
        "reward": [{"a": 1}, {"b": 2}, None, None],
        "state": [0, 3],
    }


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("time.sleep(600)", "timeout_seconds of 1"),
        ("os.abort()", "its process died"),
        ("sys.exit(3)", "SystemExit"),
        ("1 / 0", "ZeroDivisionError: division by zero (rewards.py, line 4)"),
        ("float('nan')", "it returned nan"),
        ("float('inf')", "it returned inf"),
    ],
)
def test_a_fault_leaves_only_its_own_rollout_unscored(tmp_path, model, fault, cause):
    code = f"""
        import os, resource, sys, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def fragile(completions):
            return [{fault} if text == "bad" else 1 for text in completions]
        def steady(completions): return [10] * len(completions)
    """
    timeout = 1 if "sleep" in fault else 60
    rewards = [python_reward("fragile", timeout_seconds=timeout), python_reward("steady")]
    before = set(psutil.Process().children())
    columns, report = score(tmp_path, model, code, rewards, ["a", "bad", "c"])
    assert (columns["reward"], columns["score_steady"]) == ([11, None, 11], [10, 10, 10])
    assert report.reward_failures["fragile"].count == 1
    assert cause in report.reward_failures["fragile"].first_cause
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("result", "message"),
    [("[1]", "1 scores for 2"), ("1.0", "returned 1.0"), ("['1', '2']", "the score '1'")],
)
def test_a_result_of_the_wrong_shape_names_the_function(tmp_path, model, result, message):
    code = f"def odd(**unused): return {result}"
    with pytest.raises(RollqError, match=rf"reward 'odd' \(rewards.py:odd\).*{message}"):
        score(tmp_path, model, code, [python_reward("odd")], ["a", "b"])


def test_a_function_that_always_hangs_is_given_up_on(tmp_path, model):
    code = "import time\ndef stuck(**unused): time.sleep(600)"
    with pytest.raises(RewardFailing, match="never answered"):
        score(tmp_path, model, code, [python_reward("stuck", timeout_seconds=0.1)], ["a"] * 8)


def test_a_function_that_starts_to_hang_is_given_up_on(tmp_path, model, monkeypatch):
    monkeypatch.setattr("rollq.pipeline.rewards.scorer.TIMEOUTS_LATER", 2)
    code = """
        import time
        def stuck(completions): return [time.sleep(600) if completions == ["b"] else None]
    """
    rewards = [python_reward("stuck", timeout_seconds=1, micro_batch_size=1)]
    assert score(tmp_path, model, code, rewards, "abab")[1].reward_failures["stuck"].count == 2
    with pytest.raises(RewardFailing, match="stopped answering"):
        score(tmp_path, model, code, rewards, "abba")


def test_a_response_on_which_a_function_runs_out_of_memory_is_unscored(tmp_path, model):
    code = "def run(completions): return [len(bytes(int(text))) for text in completions]"
    columns, _ = score(tmp_path, model, code, [python_reward("run")], ["3", str(2**60), "4"])
    assert columns["reward"] == [3, None, 4]


def test_calls_are_small_and_are_halved_when_memory_runs_out(tmp_path, model):
    code = """
        def size(completions): return [len(completions)] * len(completions)
        def hungry(completions): return size(completions) if len(completions) < 5 else bytes(2**60)
    """
    columns, report = score(
        tmp_path, model, code, [python_reward("size"), python_reward("hungry")], ["a"] * 20
    )
    assert (columns["score_size"], columns["score_hungry"]) == ([16] * 16 + [4] * 4, [4] * 20)
    assert report.oom_splits == 2


def test_math_works_off_the_main_thread_and_counts_errors_apart(tmp_path, model):
    rows = [{"prompt": "a", "answer": answer} for answer in ("#### 42", "42", "####")]
    with ThreadPoolExecutor(1) as thread:
        arguments = (tmp_path, model, "", [{"type": "math"}], ["6 * 7 = 42", "41", "42"], rows)
        columns, report = thread.submit(score, *arguments).result()
    assert (columns["reward"], report.reward_failures["math"].count) == ([1, 0, None], 1)


def test_some_failures_are_counted_and_warned_of_and_many_pause_the_job(tmp_path, model):
    code = "def share_of_a(limit): return [1 / value for value in limit]"
    rows = [{"prompt": "a", "limit": limit} for limit in (0, 1, 2, 4)]
    finished = train(write_job(tmp_path / "some", model, rows, code), "train.steps=1")
    assert finished.metric("reward/unscored_fraction") == [0.25]
    assert finished.metric("reward/share_of_a/failed_fraction") == [0.25]
    assert "4 of 16 rollouts, first with ZeroDivisionError" in str(finished.state.warnings)
    failed = train(write_job(tmp_path / "all", model, rows[:1], code), expect="paused")
    assert "'share_of_a' failed on 16 of 16 rollouts, first with ZeroDivision" in failed.state.error


def test_the_job_keeps_its_own_copy_of_the_code_and_what_that_reads(tmp_path, model):
    code = """
        from pathlib import Path
        from helpers.numbers import ONE
        TWO = int(Path(__file__).with_name("two.txt").read_text())
        def f(completions): return [ONE + TWO] * len(completions)
    """
    job = write_job(tmp_path, model, code=code, rewards=[python_reward("f", include=["*.txt"])])
    (tmp_path / "helpers").mkdir()
    files = {"helpers/numbers.py": "from base import ONE", "base.py": "ONE = 1", "two.txt": "2"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    stages = Stages(job)
    for name in [*files, "rewards.py", "train.jsonl"]:
        (tmp_path / name).unlink()
    assert set(stages.reward(stages.generate())["reward"].to_pylist()) == {3}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def share_of_b(completions): ...", "has no 'share_of_a'. Did you mean 'share_of_b'"),
        ("def share_of_a(completion): ...", "takes 'completion'.*Did you mean 'completions'"),
        ("share_of_a = 1", "is not a function"),
        ("import not_installed", "No module named 'not_installed'"),
        ("def share_of_a(:", "SyntaxError.*line 1"),
    ],
)
def test_code_that_cannot_work_is_refused_at_submit(tmp_path, model, code, message):
    with pytest.raises(InputError, match=f"rewards.0.function: .*{message}"):
        gather(write_job(tmp_path, model, code=code))


VERL_ROWS = [
    {
        "prompt": "a",
        "data_source": source,
        "reward_model": {"ground_truth": answer},
        "extra_info": {"n": 3},
    }
    for source, answer in (("sums", "007"), ("words", "b"))
]


def test_verls_functions_work_unchanged_and_keep_their_details(tmp_path, model):
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
            right = solution_str == ground_truth
            return {"score": scale * extra_info["n"] * right, "acc": right, "pred": data_source}
        async def short(solution_str, ground_truth, method="strict"): return len(ground_truth)
        def batched(data_sources, solution_strs, ground_truths, extra_infos):
            return [len(source) for source in data_sources]
    """
    rewards = [
        python_reward("compute_score", kwargs={"scale": 2}),
        *map(python_reward, ("short", "batched")),
    ]
    columns, _ = score(tmp_path, model, code, rewards, ["007", "7"], VERL_ROWS)
    scores = [columns[f"score_{name}"] for name in ("compute_score", "short", "batched")]
    assert scores == [[6, 0], [3, 1], [4, 5]]
    assert json.loads(columns["details_compute_score"][1]) == {"acc": False, "pred": "words"}


def test_a_column_routes_each_row_to_its_rewards(tmp_path, model):
    rewards = [
        {"type": "exact", "when": {"data_source": "sums"}},
        {"type": "regex", "pattern": "7", "weight": 5, "when": {"data_source": ["words", "x"]}},
    ]
    columns, report = score(tmp_path, model, "", rewards, ["007", "7"], VERL_ROWS)
    assert (columns["score_exact"], columns["score_regex"]) == ([1, None], [None, 1])
    assert (columns["reward"], report.reward_rollouts) == ([1, 5], {"exact": 1, "regex": 1})


def test_what_a_trl_function_logs_is_kept_and_averaged(tmp_path, model):
    code = """
        def share_of_a(completions, ground_truth, log_extra, log_metric):
            log_extra("answer", ground_truth)
            log_metric("pass@1", sum(map(len, ground_truth)) / len(completions))
            return [0] * len(completions)
    """
    rows = [{"prompt": "a", "Ground Truth": "x" * length} for length in (1, 2, 3, 10)]
    job = write_job(tmp_path, model, rows, code)
    finished = train(job, "train.steps=1", "rewards.0.micro_batch_size=5")
    assert finished.metric("reward/share_of_a/pass_at_1_mean") == [pytest.approx(4)]
    for row in finished.rollouts():
        assert json.loads(row["details_share_of_a"])["answer"] == rows[row["row"]]["Ground Truth"]


@pytest.mark.parametrize(("ending", "scores"), [("<think>", [1, 0]), ("", [0, 1])])
def test_a_think_tag_that_the_template_opens_counts_as_opened(tmp_path, ending, scores):
    model = make_model(tmp_path / "model", chat_template=f"{CHAT_TEMPLATE}{ending} ")
    responses = ["hm</think>4", "<think>hm</think>4"]
    columns, _ = score(tmp_path, model, "", [{"type": "format"}], responses)
    assert columns["reward"] == scores


def test_reward_code_gets_no_credentials_of_redis_or_the_store(tmp_path, model, monkeypatch):
    url = "redis://:hunter2-hunter2@127.0.0.1:1"
    withheld = dict.fromkeys(["ROLLQ_REDIS_URL", "MY_QUEUE", "CELERY_BROKER_URL"], url)
    withheld |= dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD"], "x")
    for name, value in (withheld | {"MY_API_KEY": "mine"}).items():
        monkeypatch.setenv(name, value)
    code = "import os\ndef f(completions): return [{'score': 0, **os.environ}]"
    columns, _ = score(tmp_path, model, code, [python_reward("f")], ["a"])
    seen = json.loads(columns["details_f"][0])
    assert (seen["MY_API_KEY"], set(seen) & set(withheld)) == ("mine", set())


def test_a_job_that_paused_for_its_reward_resumes_to_the_same_weights(tmp_path, model):
    code = f"""
        import pathlib
        def share_of_a(completions, trainer_state):
            if trainer_state.global_step == 2 and pathlib.Path("{tmp_path}/down").exists():
                raise ConnectionError("the sandbox is down")
            return [completion.count("a") / 8 for completion in completions]
    """
    job = write_job(tmp_path, model, code=code)
    undisturbed = train(job)
    (tmp_path / "down").touch()
    ledger, store, job_id = submit_inline(job)
    state = drive(ledger, store, job_id, expect="paused").state
    assert "In step 3, reward 'share_of_a' failed on 16 of 16" in state.error
    assert "the sandbox is down" in state.error
    assert list(state.checkpoints) == [2]
    (tmp_path / "down").unlink()
    ledger.change(job_id, control.resume, 3)
    assert drive(ledger, store, job_id).checksum == undisturbed.checksum
