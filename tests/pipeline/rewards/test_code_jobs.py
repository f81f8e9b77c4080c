"""A job with the `code` reward: what submitting checks of it, and which workers may score it."""

import json
import re

import pytest

from rollq.cli.doctor import examine
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.preflight.dry_run.advice import on_rewards
from rollq.pipeline.preflight.dry_run.trials import try_reward
from rollq.pipeline.system.sandbox import availability
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from rollq.workers.plan.adverts import Advert
from rollq.workers.settings import Settings
from tests.drivers import gather
from tests.pipeline.data.reading import Read
from tests.pipeline.rewards.code_rows import (
    FUNCTION,
    HUMANEVAL,
    MBPP,
    OPEN_R1,
    VERL_PRINTS,
    humaneval,
    verl,
)
from tests.pipeline.rewards.scoring import score
from tests.tiny import write_job

CODE = [{"type": "code"}]
# The tiny model's tokenizer has these letters.
ROW = MBPP | {"text": "add"}


def read(folder, *rows, **data):
    return Read(folder, {"a.jsonl": "\n".join(map(json.dumps, rows))}, CODE, **data)


@pytest.fixture
def no_bubblewrap(monkeypatch):
    monkeypatch.setattr(availability, "find_bwrap", lambda: None)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (HUMANEVAL, "prompt"),
        (MBPP, "text"),
        (VERL_PRINTS, "prompt"),
        (OPEN_R1, "problem_statement"),
    ],
)
def test_each_layout_needs_no_setting(tmp_path, row, column):
    found = read(tmp_path, row)
    assert (found.job.data.prompt_column, found.notes) == (column, {})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "3"}, "has no tests. Give it `test` and `entry_point`"),
        ({"test_list": []}, "has no tests"),
        ({"test_list": ["assert add(1,"]}, "has invalid Python in 'test_list'"),
        ({"test_list": ["assert 1 == 1"]}, "has a 'test_list' that calls no function"),
        ({"test_list": [1]}, "has a 'test_list' that is not like"),
        (HUMANEVAL | {"test": "assert add(1, 2)"}, "has no `def check(candidate)`"),
        (HUMANEVAL | {"entry_point": "a b"}, "has 'a b' as 'entry_point'"),
        (humaneval("assert True"), "has a `check` in 'test' that checks nothing"),
        (verl([], []), "has no test in 'reward_model.ground_truth'"),
        (verl(["1"], []), "lacks one output for each input"),
        (verl(["1"], [None]), "has null in"),
        (verl(["one"], ["1"], "add"), "has a test of add in"),
        ({"verification_info": {"language": "cpp", "test_cases": []}}, "is for cpp"),
        ({"verification_info": {"language": "python"}}, "has no list of {input, output}"),
    ],
)
def test_a_row_without_usable_tests_is_refused_with_its_place(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"rewards.0: a.jsonl.* line 2 {re.escape(message)}"):
        read(tmp_path, HUMANEVAL, row | {"prompt": "add"})


def test_a_prompt_that_does_not_name_the_function_is_noted_with_a_template_that_does(tmp_path):
    row = MBPP | {"text": "Sum two numbers.", "test_list": str(MBPP["test_list"])}
    assert "its tests call add" in read(tmp_path, row).notes["function_not_in_prompt"]
    row = MBPP | {"text": "Sum two numbers."}
    template = json.loads(re.search('".*"', read(tmp_path, row).notes["function_not_in_prompt"])[0])
    found = read(tmp_path, row, prompt_template=template)
    assert (found.prompts, found.notes) == (["Sum two numbers.\nassert add(1, 2) == 3"], {})


def test_the_stage_gives_scores_and_details(tmp_path, model):
    rewards = [{"type": "code", "scoring": "share"}]
    responses = [FUNCTION, FUNCTION.replace("a + b", "3"), "No idea!"]
    columns, _ = score(tmp_path, model, "", rewards, responses, [ROW] * 3)
    assert columns["reward"] == [1, 0.25, 0]
    tests = json.loads(json.loads(columns["details_code"][1])["tests"])
    assert tests == ["passed", *["wrong answer"] * 3]


@pytest.mark.parametrize(("solution", "first_score"), [(FUNCTION, 1), ("add = max", 0)])
def test_check_tries_the_reference_solution(tmp_path, model, solution, first_score):
    inputs = gather(write_job(tmp_path, model, [ROW | {"code": solution}], rewards=CODE))
    tried = try_reward(inputs, 0, Tokenizer(inputs.job, inputs.model_folder), call=True)
    assert [trial.score for trial in tried.trials] == [first_score, 0]
    is_warned = ["does not pass its tests" in warning for warning in on_rewards([tried])]
    assert is_warned == ([] if first_score else [True])


def test_without_bubblewrap_a_job_is_refused_unless_it_names_another_sandbox(
    tmp_path, model, no_bubblewrap
):
    job = write_job(tmp_path, model, [ROW], rewards=CODE)
    with pytest.raises(InputError, match=r"rewards\.0: .*`make install`.*sandbox\.type"):
        availability.check_sandbox(load_job(job))
    availability.check_sandbox(load_job(job, ["sandbox.type=none"]))
    availability.check_sandbox(load_job(job, ["rewards.0.type=length"]))


def test_a_job_waits_with_the_fix_until_a_worker_has_a_sandbox(
    tmp_path, model, empty_pool, no_bubblewrap
):
    pool = empty_pool
    job = write_job(tmp_path, model, [ROW], rewards=CODE, train={"steps": 1})
    job_id = pool.client.submit(job)
    lacking = Advert(worker="lacking", stages=["generate", "reward", "logprob", "update"])
    pool.ledger.roster.advertise(lacking)
    waiting = pool.client.status(job_id).waiting
    assert re.match("no worker serves reward with sandbox: .*`make install`", waiting)
    findings = examine(Settings.from_environment(pool.redis_url, str(tmp_path / "store")))
    own, of_reward, _ = [one.text for one in findings if one[:2] == ("warning", "sandbox")]
    assert "bubblewrap is not installed" in own
    assert "No worker that serves reward has a sandbox" in of_reward

    pool.ledger.roster.withdraw("lacking")
    pool.start()
    assert {rollout["reward"] for rollout in pool.finish(job_id).rollouts()} == {0}
