"""Whose fault it is when a reward's process, or the worker that calls it, gets into trouble."""

import json
from multiprocessing.connection import Connection

import pyarrow as pa
import pytest

from rollq.pipeline.rewards.outcomes import MAX_DETAILS_LENGTH
from rollq.pipeline.stages.unscored import check_for_scores
from rollq.schemas.errors import InputError, RewardFailing, RollqError
from rollq.schemas.job_file import load_job
from tests.drivers import Stages, gather, train
from tests.pipeline.rewards.scoring import score
from tests.tiny import REWARDS, python_reward, write_job


def failing_once(flag, fault):
    """Returns a line of code that runs `fault` if the file `flag` exists, and removes that."""
    return f"import os; os.path.exists('{flag}') and (os.remove('{flag}'), {fault})\n"


def test_one_memory_error_on_a_reply_is_one_counted_failure(tmp_path, model, monkeypatch):
    receive = Connection._recv

    def cramped(self, size, *arguments):
        # With the reply's length read, and the rest of it still in the pipe.
        if size > 10_000:
            raise MemoryError
        return receive(self, size, *arguments)

    monkeypatch.setattr(Connection, "_recv", cramped)
    code = """
        def f(completions):
            return [{"score": len(c), "log": "x" * 15_000 * (c == "huge")} for c in completions]
    """
    responses = ["a", "huge", "ccc", "dd", "eeeee"]
    columns, report = score(tmp_path, model, code, [python_reward("f")], responses)
    assert columns["reward"] == [1, None, 3, 2, 5]
    assert report.reward_failures["f"].model_dump() == {"count": 1, "first_cause": "MemoryError"}


@pytest.mark.parametrize(
    "signature", ["f(completions): return [{}]", "f(solution_str): return {}"], ids=["trl", "verl"]
)
def test_details_have_a_size_limit_and_say_how_many_are_left_out(tmp_path, model, signature):
    result = "{'score': 1, **{f'key{n}': 'x' * 10**5 for n in range(1000)}}"
    code = f"def {signature.format(result)}"
    columns, _ = score(tmp_path, model, code, [python_reward("f")], ["a"])
    assert columns["reward"] == [1]
    assert len(columns["details_f"][0]) < MAX_DETAILS_LENGTH
    kept = dict.fromkeys(["key0", "key1", "key2"], "x" * 20_000)
    assert json.loads(columns["details_f"][0]) == kept | {"details_left_out": 997}


def test_scores_whose_sum_would_overflow_are_failures(tmp_path, model):
    code = "def f(completions): return [1e308, 1]"
    columns, report = score(tmp_path, model, code, [python_reward("f")] * 2, ["a", "b"])
    assert (columns["reward"], report.reward_failures["f"].count) == ([None, 2], 1)


@pytest.mark.parametrize(
    ("fault", "cause"), [("os.kill(os.getpid(), 9)", "status -9"), ("bytes(2**60)", "MemoryError")]
)
def test_a_reward_that_is_cut_short_while_it_loads_is_not_blamed(tmp_path, model, fault, cause):
    flag = tmp_path / "flag"
    job = write_job(tmp_path, model, code=failing_once(flag, fault) + REWARDS)
    stages = Stages(job)
    batch = stages.generate()
    flag.touch()
    with pytest.raises(Exception, match=f"'share_of_a'.* cut short: .*{cause}") as caught:
        stages.reward(batch)
    assert not isinstance(caught.value, RollqError)
    assert "Fix the code" not in str(caught.value)
    assert stages.reward(batch)["reward"].null_count == 0
    flag.touch()
    with pytest.raises(InputError, match=f"rewards.0.function: .*{cause}"):
        gather(job)


def test_a_job_whose_reward_is_killed_while_it_loads_finishes(tmp_path, model):
    # The first load is that of submit, which sets the trap for the worker's.
    code = failing_once(tmp_path / "flag", "os.kill(os.getpid(), 9)")
    code += f"if not os.path.exists('{tmp_path}/set'):\n"
    code += f"    open('{tmp_path}/set', 'w'), open('{tmp_path}/flag', 'w')\n"
    finished = train(write_job(tmp_path, model, code=code + REWARDS), "train.steps=1")
    assert not (tmp_path / "flag").exists()
    assert finished.metric("reward/unscored_fraction") == [0]


def test_a_lone_rollout_whose_process_is_killed_is_tried_again(tmp_path, model):
    (tmp_path / "flag").touch()
    kill = failing_once(tmp_path / "flag", "os.kill(os.getpid(), 9)")
    code = f"def f(completions):\n    {kill}    return [7]"
    columns, report = score(tmp_path, model, code, [python_reward("f")], ["a"])
    assert (columns["reward"], report.reward_failures) == ([7], {})
    assert not (tmp_path / "flag").exists()


@pytest.mark.parametrize(
    ("rewards", "unscored_before", "override", "pauses"),
    [
        ([None, None], [1, 1, 0], "train.steps=9", True),
        ([None, None], [], "train.steps=1", True),
        ([None, None], [1, 0.5, 1], "train.steps=9", False),
        ([None, None], [1], "train.steps=9", False),
        ([None, 0.0], [1, 1], "train.steps=9", False),
        ([None, None], [1, 1], "rewards.0.max_failed_fraction=1", False),
    ],
)
def test_three_steps_without_a_score_pause(
    tmp_path, model, rewards, unscored_before, override, pauses
):
    job = load_job(write_job(tmp_path, model), [override])
    earlier = [{"reward/unscored_fraction": share} for share in unscored_before]
    try:
        check_for_scores(pa.table({"reward": pa.array(rewards, pa.float64())}), earlier, job)
        message = ""
    except RewardFailing as error:
        message = str(error)
    assert message.startswith("no rollout has a score") == pauses


def test_a_job_with_no_scores_pauses_at_a_checkpoint(tmp_path, model):
    code = "def f(completions): return [None] * len(completions)"
    job = write_job(tmp_path, model, code=code, rewards=[python_reward("f")])
    state = train(job, "train.steps=9", expect="paused").state
    assert state.error.startswith("In step 3, no rollout has a score, nor had any in the 2 before")
    assert list(state.checkpoints) == [2]
