"""Models from the hub, on workers that reach it and on those that do not. All is on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from rollq.pipeline.engines import vllm_model
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.weights import loading
from rollq.schemas.errors import InputError, ServiceAway
from rollq.schemas.job_file import load_job
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.export import export_job
from tests.drivers import Stages, drive, gather, submit_inline, train
from tests.pipeline.training.trainers import REWARDS, ranks_for
from tests.processes.loopback_server import LoopbackServer
from tests.processes.services import wait_until
from tests.tiny import make_classifier, write_job

COMMIT = "0" * 40
ON_THE_HUB = {"path": "tiny/llama", "revision": COMMIT}
REWARD_MODEL = {"type": "model", "model": "tiny/rm", "revision": COMMIT, "input": "response"}
AWAY = r"weights of tiny/\w+ are not on this machine.*HF_HUB_OFFLINE is set.*store_weights"


@pytest.fixture
def cache(tmp_path, model, monkeypatch):
    """The hub's cache of an offline machine, with a policy and a reward model. No child has it."""
    shutil.copytree(model, tmp_path / "cache/models--tiny--llama/snapshots" / COMMIT)
    make_classifier(tmp_path / "cache/models--tiny--rm/snapshots" / COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def hub_job(folder, rewards=REWARDS, **model):
    job = write_job(folder, "", rewards=rewards, train={"steps": 1})
    job.write_text(json.dumps(json.loads(job.read_text()) | {"model": ON_THE_HUB | model}))
    return job


@pytest.mark.parametrize("lacks", ["the weights", "everything"])
def test_a_worker_without_the_hub_waits_with_the_true_cause(tmp_path, cache, lacks):
    stages = Stages(hub_job(tmp_path))
    weights = next(cache.glob("*llama/**/model.safetensors"))
    moved = weights if lacks == "the weights" else cache
    moved.rename(tmp_path / "aside")
    empty_model = loading.empty_model(stages.inputs.model_folder)
    with pytest.raises(ServiceAway, match=AWAY):
        stages.generate()
    with pytest.raises(ServiceAway, match=AWAY):
        stages.job_stages.training()
    with pytest.raises(ServiceAway, match=AWAY):
        vllm_model.start_policy(stages.inputs, empty_model, None, sequences=1)
    (tmp_path / "aside").rename(moved)
    assert len(stages.generate()) == 16


def test_so_do_a_reward_models_process_and_ranks(tmp_path, cache):
    stages = Stages(hub_job(tmp_path, [REWARD_MODEL]))
    with pytest.raises(ServiceAway, match=f"reward 'model': the {AWAY}"):
        stages.reward(stages.generate())
    with ranks_for(stages) as trainer, pytest.raises(ServiceAway, match=AWAY):
        trainer.save_checkpoint(tmp_path)


def test_with_its_weights_in_the_store_a_job_needs_no_hub(tmp_path, cache):
    rewards = [REWARD_MODEL | {"store_weights": True}]
    from_the_hub = train(hub_job(tmp_path, rewards))
    submitted = submit_inline(hub_job(tmp_path, rewards, store_weights=True))
    shutil.rmtree(cache)
    finished = drive(*submitted)
    assert finished.checksum == from_the_hub.checksum
    export_job(finished.job_store, finished.state, tmp_path / "out")
    assert f"tiny/llama@{COMMIT}" in next((tmp_path / "out").rglob("README.md")).read_text()


def test_on_offline_workers_a_job_waits_and_one_with_its_weights_runs(tmp_path, cache, empty_pool):
    empty_pool.start()
    client = empty_pool.client
    waiting = client.submit(hub_job(tmp_path))
    empty_pool.wait_for_reason(waiting, "cannot reach the Hugging Face hub (HF_HUB_OFFLINE is set)")
    stored = client.submit(hub_job(tmp_path, store_weights=True), priority=1)
    wait_until(lambda: empty_pool.ledger.read(stored).has_ended)
    assert empty_pool.ledger.read(stored).state == "succeeded"
    assert empty_pool.ledger.read(waiting).is_active


def test_a_branch_has_stored_weights_only_if_its_parent_has(tmp_path, cache):
    def branch(store_weights, *overrides):
        parent = train(hub_job(tmp_path, store_weights=store_weights))
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        job = load_job(hub_job(tmp_path), ["train.steps=2", *overrides])
        start = Branch(parent.job_store, parent.state, 1, new_files=True)
        return Inputs(start.gather(job, folder), folder)

    assert (Path(branch(True).model_source) / "model.safetensors").exists()
    with pytest.raises(InputError, match=r"model\.store_weights: a branch copies"):
        branch(False, "model.store_weights=true")


def test_weights_in_torchs_format_train_but_are_not_stored(tmp_path, cache):
    weights = next(cache.glob("*llama/**/model.safetensors"))
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert len(Stages(hub_job(tmp_path)).generate()) == 16
    with pytest.raises(InputError, match=r"model: store_weights needs model\.safetensors"):
        gather(hub_job(tmp_path, store_weights=True))


INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
SHARDS = {"one.safetensors": "1", "two.safetensors": "2"}
REPOSITORIES = {
    "sharded": {"config.json": "{}", "model.safetensors.index.json": INDEX, **SHARDS, "x.pt": "x"},
    "pickled": {"config.json": "{}", "pytorch_model.bin": "p"},
}
DOWNLOAD = """
import json, sys, time
time.sleep = lambda seconds: None  # The hub's client would back off for 23 s.
from rollq.pipeline.models.weights.hub import download_weights
for name in sys.argv[2:]:
    try:
        print(json.dumps(sorted(f.name for f in download_weights(name, sys.argv[1]).iterdir())))
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


class Hub(BaseHTTPRequestHandler):
    """Lists and gives the files of REPOSITORIES. It hangs up on `cut`, and refuses any other."""

    def do_GET(self):
        parts = self.path.partition("?")[0].split("/")
        name = parts[parts.index("tiny") + 1] if "tiny" in parts else ""
        files = REPOSITORIES.get(name, {})
        if name == "cut":
            return
        if files and "tree" in parts:
            listing = [
                {"type": "file", "path": path, "size": len(text), "oid": digest(text)}
                for path, text in files.items()
            ]
            text = json.dumps(listing)
        else:
            text = files.get(parts[-1], "")
        self.send_response(200 if files else 401)
        headers = {"X-Repo-Commit": COMMIT, "ETag": digest(text), "Content-Length": len(text)}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    do_HEAD = do_GET

    def log_message(self, *unused):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


def test_a_hub_gives_what_is_needed_refuses_or_is_away(tmp_path):
    with LoopbackServer(Hub) as server:
        # A process of its own, as the hub's client reads its address when it is imported.
        settings = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        names = [f"tiny/{name}" for name in ("sharded", "pickled", "gated", "cut")]
        command = [sys.executable, "-c", DOWNLOAD, COMMIT, *names]
        output = subprocess.check_output(command, env=settings, text=True, timeout=240)
    sharded, pickled, gated, cut = map(json.loads, output.splitlines())
    assert sharded == ["config.json", "model.safetensors.index.json", *SHARDS]
    assert pickled == ["config.json", "pytorch_model.bin"]
    assert gated.startswith("RollqError: the Hugging Face hub refuses tiny/gated")
    assert cut.startswith("ServiceAway: the weights of tiny/cut")
    assert "Server disconnected" in cut
