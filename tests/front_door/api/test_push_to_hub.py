"""`export --push-to-hub`, against a stand-in for the hub."""

import socket
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from rollq import Client, InputError, RollqError
from rollq.api.results import exporting
from rollq.cli import app
from rollq.workers.lifecycle import hub as hub_module
from tests.drivers import train
from tests.processes.stand_in_hub import READ_ONLY_TOKEN, TOKEN, Repo, StandInHub
from tests.tiny import CHAT_TEMPLATE, make_model, write_job

PROMPT = torch.tensor([[0, 5, 6, 7]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return SimpleNamespace(folder=tmp_path_factory.mktemp("pushed"), id=None)


@pytest.fixture
def job_id(trained, monkeypatch):
    folder = trained.folder
    if trained.id is None:  # Here, where a test's children are forked.
        model = make_model(folder / "base", chat_template=CHAT_TEMPLATE)
        (model / "keys.json").write_text('{"key": "private"}')
        job = write_job(folder, model, lora={}, checkpoint={"keep_every": 1})
        trained.id = train(job, "train.steps=2").state.id
    monkeypatch.setenv("ROLLQ_STORE", str(folder / "store"))
    return trained.id


@pytest.fixture
def hub(job_id, tmp_path, monkeypatch):
    with StandInHub() as server:
        # The library reads HF_ENDPOINT and HF_HUB_OFFLINE when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


def download(repo, folder):
    folder.mkdir()
    for name, content in repo.files.items():
        (folder / name).write_bytes(content)
    return folder


def logits(kind, folder):
    return kind.from_pretrained(folder, local_files_only=True)(PROMPT).logits


def test_a_pushed_model_is_private_loads_and_has_its_card_and_nothing_else(
    hub, job_id, trained, tmp_path
):
    command = ["export", job_id[:6], "--step", "1", "--push-to-hub", "letters"]
    shown = CliRunner().invoke(app, command, catch_exceptions=False).stderr
    assert f"step 1 is on the hub, as private: {hub.url}/tester/letters" in shown
    repo = hub.repos["tester/letters"]
    assert repo.private
    assert set(repo.files) == {
        *("README.md", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    assert b"Step 1 of" in repo.files["README.md"]
    assert not any(str(trained.folder).encode() in content for content in repo.files.values())

    pushed = download(repo, tmp_path / "pushed")
    Client().export(job_id, tmp_path / "out", step=1)
    assert AutoTokenizer.from_pretrained(pushed).chat_template == CHAT_TEMPLATE
    found = logits(AutoModelForCausalLM, pushed)
    assert torch.equal(found, logits(AutoModelForCausalLM, tmp_path / "out/model"))
    assert not torch.equal(found, logits(AutoModelForCausalLM, trained.folder / "base"))


def test_an_adapter_replaces_the_model_of_a_repository_and_leaves_the_rest(
    hub, job_id, tmp_path, caplog
):
    others = {"LICENSE": b"", "old/model.safetensors": b""}
    earlier = {"config.json": b"", "model-00001-of-00002.safetensors": b""}
    repo = hub.repos["tester/open"] = Repo(private=False, files=others | earlier)
    Client().export(job_id, push_to_hub="tester/open", adapter_only=True, public=True)
    assert "which is not on the hub" in caplog.text
    assert not earlier.keys() & repo.files.keys()
    assert [repo.files.pop(name) for name in others] == [b"", b""]

    Client().export(job_id, tmp_path / "out", push_to_hub="merged", public=True)
    assert not hub.repos["tester/merged"].private
    adapted = logits(AutoPeftModelForCausalLM, download(repo, tmp_path / "pushed"))
    merged = logits(AutoModelForCausalLM, tmp_path / "out/model")
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("token", "options", "message"),
    [
        ("", {}, "there is no token .* `hf auth login`"),
        ("hf_wrong", {}, "does not accept the token"),
        (READ_ONLY_TOKEN, {}, "may not write to new .*rights to create"),
        (READ_ONLY_TOKEN, {"push_to_hub": "tester/closed"}, "may not write .*read access"),
        (TOKEN, {"push_to_hub": "others/new"}, "may not write to others/new"),
        (TOKEN, {"push_to_hub": "a/b/c"}, "no name for a repository"),
        (TOKEN, {"push_to_hub": "tester/open"}, "is public. To publish there give --public"),
        (TOKEN, {"push_to_hub": "tester/closed", "public": True}, "is private"),
        (TOKEN, {"step": 99}, "has not kept version 99"),
        (TOKEN, {"push_to_hub": None}, "name a folder"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_export(
    hub, job_id, monkeypatch, token, options, message
):
    hub.repos = {"tester/open": Repo(private=False), "tester/closed": Repo(private=True)}
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.delattr(exporting, "export_job")
    with pytest.raises(InputError, match=message):
        Client().export(job_id, **{"push_to_hub": "new"} | options)
    assert [repo.files for repo in hub.repos.values()] == [{}, {}]


def test_no_repository_is_created_for_an_adapter_that_the_job_lacks(
    hub, model, tmp_path, monkeypatch
):
    whole = train(write_job(tmp_path, model), "train.steps=1").state.id
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
    with pytest.raises(InputError, match="has no adapter"):
        Client().export(whole, push_to_hub="new", adapter_only=True)
    assert hub.repos == {}


def test_a_hub_that_is_silent_or_gone_is_found_before_the_export(hub, job_id, monkeypatch):
    monkeypatch.setattr(hub_module, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.delattr(exporting, "export_job")
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for server in (silent, refusing):
            url = f"http://127.0.0.1:{server.getsockname()[1]}"
            monkeypatch.setattr(constants, "ENDPOINT", url)
            with pytest.raises(RollqError, match=f"the hub at {url} did not take new"):
                Client().export(job_id, push_to_hub="new")


def test_an_upload_that_fails_keeps_the_export_and_says_how_to_go_on(hub, job_id, tmp_path):
    hub.failures["/commit/"] = 400
    with pytest.raises(RollqError, match=r"Failing as told.* is complete in") as failure:
        Client().export(job_id, tmp_path / "out", push_to_hub="letters")
    hub.failures.clear()
    again = str(failure.value).partition("To push again: rollq ")[2]
    CliRunner().invoke(app, again.split(), catch_exceptions=False)
    weights = (tmp_path / "out/model/model.safetensors").read_bytes()
    assert hub.repos["tester/letters"].files["model.safetensors"] == weights
