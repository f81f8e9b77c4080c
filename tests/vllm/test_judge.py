import json
import os
import sys

import pytest

from rollq.pipeline.system.vllm_setup import CPU_ENVIRONMENT, ENVIRONMENT
from tests.drivers import train
from tests.processes.services import fetch, free_port, running, wait_until
from tests.tiny import CHAT_TEMPLATE, FOR_VLLM, make_model, write_job

pytestmark = pytest.mark.vllm


def test_a_judge_on_vllms_own_server_scores_a_job(tmp_path, model, monkeypatch):
    judge, port = (
        make_model(tmp_path / "judge", chat_template=CHAT_TEMPLATE, **FOR_VLLM),
        free_port(),
    )
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", judge]
    command += ["--served-model-name", "judge", "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 2**28]
    command += ["--gpu-memory-utilization", 0.05]
    environment = ENVIRONMENT | CPU_ENVIRONMENT
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_API_KEY": "the-right-key"}
    environment["PATH"] = os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)])  # noqa: PTH120
    # Its weights are random, so its verdict is the first digit that it happens to write.
    reward = {"type": "judge", "base_url": f"http://127.0.0.1:{port}/v1", "model": "judge"}
    reward |= {"template": "{prompt}:{response}", "score_pattern": "[0-3]", "scale": [0, 3]}
    reward |= {"api_key_env": "JUDGE", "request": {"max_tokens": 24, "temperature": 1}}
    reward["request"] |= {"stop": list("0123"), "include_stop_str_in_output": True}
    job = write_job(tmp_path, model, rewards=[reward | {"max_failed_fraction": 0.9}])
    with running(command, environment) as server:
        wait_until(
            lambda: server.poll() or fetch(f"http://127.0.0.1:{port}/health") is not None, 240
        )
        monkeypatch.setenv("JUDGE", "a-wrong-key")
        assert "HTTP 401" in train(job, expect="paused").state.error
        monkeypatch.setenv("JUDGE", "the-right-key")
        rollouts = train(job, "train.steps=2").rollouts()
    for row in rollouts:
        digits = [int(c) for c in json.loads(row["details_judge"])["rationale"] if c.isdigit()]
        assert row["reward"] == (digits[-1] / 3 if digits else None)
    assert len({row["reward"] for row in rollouts}) > 2
