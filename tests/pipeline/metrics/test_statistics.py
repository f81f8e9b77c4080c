import statistics

import numpy as np
import pytest

from rollq.schemas.metrics import PER_LOADING_STAGE, PER_STAGE, PER_VERSION, catalogue
from tests.drivers import train
from tests.tiny import write_job


def test_statistics_are_those_of_the_stored_rollouts(tmp_path, model):
    finished = train(write_job(tmp_path, model, algorithm={"beta": 0.1}))
    rows, metrics = finished.rollouts(step=3), finished.records[2].metrics
    assert set(metrics) == set(catalogue(finished.job_store.read_job(finished.state)))

    def flat(column):
        return np.concatenate([row[column] for row in rows])

    rewards = np.array([row["reward"] for row in rows])
    group_stds = [rewards[[row["group"] == g for row in rows]].std(ddof=1) for g in range(4)]
    log_ratio = flat("ref_logprobs") - flat("logprobs")
    expected = {
        "generate/empty_fraction": np.mean([not row["response"].strip() for row in rows]),
        "generate/truncated_fraction": np.mean([row["finish_reason"] == "length" for row in rows]),
        "reward/mean": rewards.mean(),
        "reward/share_of_a/std": rewards.std(ddof=1),
        "reward/group_std": np.mean(group_stds),
        "reward/zero_std_fraction": np.mean(np.array(group_stds) == 0),
        "logprob/entropy": flat("entropy").mean(),
        "logprob/kl": (np.exp(log_ratio) - log_ratio - 1).mean(),
        "logprob/sampler_gap_max": abs(flat("logprobs") - flat("sampler_logprobs")).max(),
        "update/tokens_per_second": len(flat("response_ids")) / metrics["update/seconds"],
    }
    for part in ("prompt", "response"):
        lengths = np.array([len(row[f"{part}_ids"]) for row in rows])
        summaries = {
            "mean": lengths.mean(),
            "std": lengths.std(ddof=1),
            "min": min(lengths),
            "max": max(lengths),
        }
        twentieths = statistics.quantiles(lengths.tolist(), n=20, method="inclusive")
        summaries |= {"p5": twentieths[0], "p50": twentieths[9], "p95": twentieths[18]}
        expected |= {f"generate/{part}_len_{name}": value for name, value in summaries.items()}
    assert metrics["logprob/kl"] > 0
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_one_batch_and_three_uneven_ones_give_the_same_metrics(tmp_path, model):
    job = write_job(tmp_path, model, train={"prompts_per_step": 7, "steps": 1})
    whole, split = train(job), train(job, "generate.prompts_per_batch=3")
    assert (whole.state.batches_per_step, split.state.batches_per_step) == (1, 3)
    costs = tuple(
        name.removeprefix("STAGE") for name in (*PER_STAGE, *PER_LOADING_STAGE, *PER_VERSION)
    )
    for name, value in whole.records[0].metrics.items():
        if not name.endswith(costs):
            tolerance = 0 if name.startswith(("generate", "reward")) else 1e-5
            assert split.records[0].metrics[name] == pytest.approx(value, abs=tolerance), name


def test_reward_is_correlated_with_length_within_groups(tmp_path, model):
    finished = train(write_job(tmp_path, model), "train.steps=1", "generate.max_new_tokens=24")
    pairs = np.array([(row["reward"], len(row["response_ids"])) for row in finished.rollouts()])
    by_group = pairs.reshape(4, 4, 2)
    centred = (by_group - by_group.mean(1, keepdims=True)).reshape(16, 2)
    expected = np.corrcoef(centred.T)[0, 1]
    assert abs(expected) > 0.1
    assert finished.metric("reward/length_correlation") == [pytest.approx(expected)]
