"""Sizes that would kill a worker are refused at submit, and do not keep a stored job shut."""

import pytest

from rollq.pipeline.preflight.check_sizes import check_sizes
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import load_job
from rollq.schemas.limits import MAX_BY_KEY, MAX_STEP_ROLLOUTS
from rollq.workers.plan.units import MAX_BATCHES
from tests.drivers import gather
from tests.pipeline.training.trainers import REWARDS
from tests.tiny import write_job


@pytest.fixture
def job(tmp_path, model):
    return write_job(tmp_path, model, rewards=REWARDS, data={"eval": "train.jsonl"})


@pytest.mark.parametrize("key", MAX_BY_KEY)
def test_a_key_of_a_billion_is_refused_but_a_stored_job_with_it_opens(job, key):
    overrides = [f"{key}={10**9}", "generate.engine=vllm"]
    with pytest.raises(InputError, match=f"^{key}: .* at most {MAX_BY_KEY[key]:,}"):
        gather(job, *overrides)
    stored = load_job(job, overrides)
    assert Job.model_validate_json(stored.model_dump_json()) == stored


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.prompts_per_step=9000 generate.rollouts_per_prompt=9000", "step of 81,000,000"),
        ("train.prompts_per_step=50000 algorithm.sampling_rounds=100", "rounds: .* of 20,000,000"),
        ("train.prompts_per_step=50000 generate.prompts_per_batch=50000", "batch of 200,000"),
    ],
)
def test_keys_that_are_too_large_together_are_refused(job, overrides, message):
    with pytest.raises(InputError, match=message):
        gather(job, *overrides.split())


def test_an_evaluation_counts_the_prompts_that_there_are(tmp_path, model):
    rows = [{"prompt": "a"}] * 100
    job = write_job(tmp_path, model, rows, rewards=REWARDS, data={"eval": "train.jsonl"})
    assert gather(job, f"eval.prompts={10**9}").job.eval.prompts == 100
    with pytest.raises(InputError, match="an evaluation of 5,000,000 rollouts"):
        gather(job, "eval.rollouts_per_prompt=50000")


def test_the_largest_step_has_fewer_batches_than_the_ledger_can_number(job):
    sizes = [f"train.prompts_per_step={MAX_STEP_ROLLOUTS}", "generate.rollouts_per_prompt=1"]
    largest = load_job(job, [*sizes, "generate.prompts_per_batch=1", "algorithm=ppo"])
    check_sizes(largest)
    assert largest.batches_per_step < MAX_BATCHES
