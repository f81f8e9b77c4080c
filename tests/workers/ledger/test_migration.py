"""A pool that release 0.1.0 left in the middle of a step, taken up by today's workers."""

import base64
import json
import shutil
from pathlib import Path

import redis
import torch
from safetensors.torch import load_file

FIXTURE = Path(__file__).parents[1] / "stored/ledger-1"


def fill_redis(url):
    server = redis.from_url(url)
    for line in (FIXTURE / "redis.jsonl").read_text().splitlines():
        words = json.loads(line)
        server.execute_command(
            *(
                base64.b64decode(word["base64"]) if isinstance(word, dict) else word
                for word in words
            )
        )
    return server


def test_a_ledger_and_store_of_format_1_go_on_from_their_committed_batches(empty_pool):
    pool = empty_pool
    shutil.copytree(FIXTURE / "jobs", pool.folder / "store/jobs")
    server = fill_redis(pool.redis_url)
    (job,) = pool.client.jobs()
    assert (job.state, job.step, pool.client.workers()) == ("running", 1, [])

    assert job.plan == "separate"

    pool.start()
    finished = pool.finish(job.id)
    assert finished.state.state == "succeeded", finished.state.error
    # Another CPU rounds differently, while one step moves a weight by about 0.001.
    expected = load_file(FIXTURE / "expected.safetensors")
    torch.testing.assert_close(finished.weights(), expected, atol=2e-5, rtol=0)
    spans = [span for step in (1, 2, 3, 4) for span in finished.job_store.read_archived(step).spans]
    by_the_release = {span.unit.key for span in spans if span.worker == "node-1"}
    assert {"2.0.logprob", "2.1.reward", "2.2.generate", "3.0.generate"} < by_the_release
    assert len(spans) == len({span.unit for span in spans}), "a unit was done twice"
    assert pool.logged_steps(finished) == [1, 2, 3, 4]
    assert not server.keys("rollq:job:*:batch:*")
    assert finished.job_store.read_state().format == 2
