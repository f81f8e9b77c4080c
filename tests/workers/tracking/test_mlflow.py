"""What a job's run in MLflow shows."""

import json
from collections import Counter
from pathlib import Path

import mlflow
import pytest
import torch
from PIL import Image

import rollq
from rollq.cli.sync import sync
from rollq.schemas.job_file import load_job
from rollq.schemas.metrics import catalogue
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking import mlflow_model
from rollq.workers.tracking.mlflow_artifacts import listed_steps, log_step_table
from rollq.workers.tracking.mlflow_run import MlflowRun
from rollq.workers.tracking.mlflow_setup import connect
from rollq.workers.tracking.run_name import run_name
from tests.drivers import Finished
from tests.report_page import Page
from tests.tiny import CHAT_TEMPLATE, make_model, python_reward, write_job


class Logged:
    """A job that was trained inline, and its run in MLflow."""

    def __init__(self, job_file, *overrides):
        self.status = rollq.run(job_file, overrides, inline=True, ui=False)
        self.settings = Settings.from_environment()
        self.client = connect(self.settings)
        self.run_id = self.status.mlflow_run_id
        self.run = self.client.get_run(self.run_id)
        self.artifacts = Path(self.run.info.artifact_uri.removeprefix("file://"))
        job_store = JobStore(Store(self.settings.store_url), self.status.id)
        self.finished = Finished(job_store.read_state(), job_store)

    def history(self, name):
        return sorted((m.step, m.value) for m in self.client.get_metric_history(self.run_id, name))

    def table(self, step):
        table = json.loads((self.artifacts / f"samples/step-{step:06}.json").read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_every_step_logs_every_metric_histogram_and_rollout_once(tmp_path, model):
    job = write_job(tmp_path, model, rewards=[python_reward("share_of_a", name="pass@1")] * 2)
    logged = Logged(job)
    finished = logged.finished
    again = MlflowRun.find(logged.settings, finished.state)
    again.log_metrics(finished.records[0])

    assert logged.run.info.status == "FINISHED"
    stepped = {name for name in logged.run.data.metrics if not name.startswith("system/")}
    assert stepped == set(catalogue(load_job(job)))
    assert {
        "generate/prompt_len_mean",
        "generate/response_len_std",
        "reward/pass_at_1_2/mean",
    } < set(logged.run.data.metrics)
    for name in stepped:
        assert logged.history(name) == list(enumerate(finished.metric(name), start=1))
    tables = json.loads(logged.run.data.tags["mlflow.loggedArtifacts"])
    assert [table["path"] for table in tables] == [f"samples/step-00000{n}.json" for n in (1, 2, 3)]
    for step in (1, 2, 3):
        rows = finished.rollouts(step)
        columns = ("prompt", "response", "reward", "score_pass_at_1")
        for column in columns:
            assert [row[column] for row in logged.table(step)] == [row[column] for row in rows]
    report = Page((logged.artifacts / "report.html").read_text())
    assert "step 3 of 3 succeeded" in report.header
    rows = finished.rollouts()
    assert report.bars("prompt_length") == Counter(len(row["prompt_ids"]) for row in rows)
    assert report.bars("response_length") == Counter(len(row["response_ids"]) for row in rows)
    assert report.bars("reward") == Counter(row["reward"] for row in rows)


def test_sync_gives_a_run_that_has_no_report_one_and_a_description(tmp_path, model):
    logged = Logged(write_job(tmp_path, model), "train.steps=1")
    (logged.artifacts / "report.html").unlink()
    logged.client.delete_tag(logged.run_id, "mlflow.note.content")
    state = logged.finished.state
    state.tracking.reported_at = None
    logged.finished.job_store.write_state(state)
    sync(state.id)
    assert "step 1 of 1" in Page((logged.artifacts / "report.html").read_text()).header
    assert logged.client.get_run(logged.run_id).data.tags == logged.run.data.tags


def test_the_description_of_a_job_that_only_evaluates_leads_to_its_report(tmp_path, model):
    logged = Logged(write_job(tmp_path, model, data={"eval": "train.jsonl"}), "train.steps=0")
    assert f"{logged.run_id}/artifacts/report.html" in logged.run.data.tags["mlflow.note.content"]
    assert "evaluation-groups" in Page((logged.artifacts / "report.html").read_text()).sections
    tables = json.loads(logged.run.data.tags["mlflow.loggedArtifacts"])
    assert tables == [{"path": "samples/eval.json", "type": "table"}]


def test_the_overlong_filter_changes_the_loss_and_no_logged_rollout_or_reward(tmp_path, model):
    job = write_job(tmp_path, model, generate={"rollouts_per_prompt": 16}, train={"steps": 1})
    off, on = Logged(job), Logged(job, "algorithm.overlong_filter=true")
    assert 0 < on.run.data.metrics["generate/truncated_fraction"] < 1
    assert on.history("update/loss") != off.history("update/loss")
    assert on.table(1) == off.table(1)
    assert len(on.table(1)) == 64
    for name in ("mean", "std", "group_std", "zero_std_fraction", "share_of_a/mean"):
        assert on.history(f"reward/{name}") == off.history(f"reward/{name}")


def test_a_10000_character_system_prompt_is_cut_as_a_param_and_whole_as_an_artifact(tmp_path):
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    logged = Logged(
        write_job(tmp_path, model, data={"system_prompt": "cd" * 5000}), "train.steps=1"
    )
    params = logged.run.data.params
    assert logged.run.info.status == "FINISHED"
    assert (params["train.steps"], params["model.dtype"]) == ("1", "float32")
    assert params["data.system_prompt"].startswith("cdcd")
    assert load_job(logged.artifacts / "job.yaml").data.system_prompt == "cd" * 5000


def test_a_run_has_the_jobs_names_a_card_a_timeline_and_a_model_that_mlflow_loads(tmp_path, model):
    tracking = {"experiment": "sweeps", "tags": {"team": "a", "try": 2}, "register_as": "tiny-rl"}
    job = write_job(tmp_path, model, name="a `b`\n<img src=x>", mlflow=tracking)
    logged = Logged(job, "train.steps=2", "seed=3")
    client, tags = logged.client, logged.run.data.tags
    assert client.get_experiment(logged.run.info.experiment_id).name == "sweeps"
    assert (logged.run.info.run_name, tags["team"], tags["try"]) == ("steps=2 seed=3", "a", "2")
    assert Image.open(logged.artifacts / "timeline.png").width == 1200
    card = (logged.artifacts / "model-card.md").read_text()
    first, last = logged.finished.metric("reward/mean")
    assert f"| `reward/mean` | {first:.4g} | {last:.4g} |" in card
    link, _, rest = tags["mlflow.note.content"].partition("\n\n")
    assert f"/runs/{logged.run_id}/artifacts/report.html" in link
    assert rest.startswith("# `a b <img src=x>`\n")
    assert str(tmp_path) not in card

    def loaded(version):
        uri = client.get_model_version_download_uri("tiny-rl", version)
        return mlflow.transformers.load_model(uri), uri

    assert rollq.resume(logged.status.id, 3, inline=True, ui=False).step == 3
    job_store = logged.finished.job_store
    state = job_store.read_state()
    mlflow_model.log_model(client, logged.run_id, job_store, state)
    assert [v.version for v in client.search_model_versions("name = 'tiny-rl'")] == [2, 1]
    for version, step in ((1, 2), (2, 3)):
        pipeline, uri = loaded(version)
        for name, weight in Finished(state, job_store).weights(step).items():
            assert torch.equal(pipeline.model.state_dict()[name], weight)
    assert mlflow.pyfunc.load_model(uri).predict("bcd", {"max_new_tokens": 3})[0].startswith("bcd")


@pytest.mark.parametrize(
    ("overrides", "own", "expected"),
    [
        ([], None, "j-1"),
        (["name=x", "mlflow.tags.a=1"], "mine", "mine"),
        (
            ["train.learning_rate=2e-5", "algorithm.type=dapo"],
            "b",
            "b learning_rate=2e-5 algorithm.type=dapo",
        ),
        (
            ["eval.temperature=0", "generate.temperature=1"],
            None,
            "eval.temperature=0 generate.temperature=1",
        ),
        (["data.train=/home/me/x.jsonl", "seed=1", "seed=2"], None, "data.train=x.jsonl seed=2"),
    ],
)
def test_overrides_name_the_run(tmp_path, model, overrides, own, expected):
    job = load_job(write_job(tmp_path, model, mlflow={"run_name": own}))
    state = JobState(
        id="j-1", name="j", steps=1, batches_per_step=1, staleness=0, overrides=overrides
    )
    assert run_name(job, state) == expected


def test_a_model_that_cannot_be_logged_is_a_warning_and_the_run_finishes(
    tmp_path, model, monkeypatch
):
    monkeypatch.setattr(mlflow_model, "log_model", lambda *unused: {}["no room"])
    monkeypatch.setenv("ROLLQ_LEASE_SECONDS", "3")
    logged = Logged(write_job(tmp_path, model, mlflow={"log_model": True}), "train.steps=1")
    assert logged.run.info.status == "FINISHED"
    assert "not logged or registered: KeyError: 'no room'" in logged.status.warnings[-1]


def test_a_deleted_experiment_does_not_stop_the_next_run(tmp_path, model):
    job = write_job(tmp_path, model, name="deleted", train={"steps": 1})
    first = Logged(job)
    first.client.delete_experiment(first.run.info.experiment_id)
    assert Logged(job).run.info.status == "FINISHED"


def test_mlflow_keeps_the_whole_list_of_a_long_runs_tables(tmp_path, model):
    job = write_job(tmp_path, model)
    logged = Logged(job, "train.steps=1")
    (record,) = logged.finished.records
    run = MlflowRun.find(logged.settings, logged.finished.state)
    late = record.model_copy(update={"step": 1000})
    job_store = logged.finished.job_store
    log_step_table(run, job_store, late, job_store.read_job(logged.finished.state))

    tag = logged.client.get_run(logged.run_id).data.tags["mlflow.loggedArtifacts"]
    assert json.loads(tag)[-1] == {"path": "samples/step-001000.json", "type": "table"}


@pytest.mark.parametrize("step", [1, 61, 120, 179, 1000, 999_999])
def test_the_list_of_tables_always_fits_its_tag(step):
    listed = listed_steps(step)
    assert (listed[0], listed[-1], len(set(listed))) == (1, step, len(listed))
    tag = json.dumps([{"path": "samples/step-000000.json", "type": "table"}] * len(listed))
    assert len(tag) < 8000
