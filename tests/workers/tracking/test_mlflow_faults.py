"""A job's run is whole in the end, whatever MLflow refuses, loses or holds up."""

import json
import secrets
import shutil
import sys
import threading

import pytest
from mlflow import MlflowClient

import rollq
from rollq.cli.doctor.tracking import try_mlflow
from rollq.cli.sync import sync
from rollq.schemas.errors import RollqError
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import control
from rollq.workers.plan.outbox.delays import delays
from rollq.workers.plan.outbox.tracking import Tracking, Webhook, lanes_with_work
from rollq.workers.settings import Settings, cache_folder
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.experiments import find_or_create_experiment
from rollq.workers.tracking.outbox import Outbox
from tests.drivers import Finished, drive, train
from tests.processes.mlflow_proxy import AWAY, TOO_LARGE, MlflowProxy
from tests.processes.services import wait_until
from tests.tiny import write_job
from tests.workers.tracking.servers import forked_mlflow

TABLES = ["samples/step-000001.json", "samples/step-000002.json"]


@pytest.fixture(scope="module")
def mlflow_port(tmp_path_factory, empty_mlflow_database):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_mlflow_database, folder)
    with forked_mlflow(folder) as port:
        yield port


@pytest.fixture
def proxy(mlflow_port, monkeypatch, isolated):
    with MlflowProxy(mlflow_port) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        monkeypatch.setenv("ROLLQ_LEASE_SECONDS", "1")
        proxy.client = MlflowClient(f"http://127.0.0.1:{mlflow_port}")
        yield proxy


@pytest.fixture(scope="module")
def stores():
    """The stores of jobs that are trained and not logged, by their overrides."""
    return {}


@pytest.fixture
def trained(tmp_path, model, monkeypatch, stores, proxy):
    """Gives a copy of a job of two steps, of which MLflow has nothing."""

    def copy(*overrides):
        if overrides not in stores:
            job_file = write_job(tmp_path / "first", model, train={"steps": 2})
            stores[overrides] = tmp_path / "first/store/jobs" / train(job_file, *overrides).state.id
        job_id = f"tiny-{secrets.token_hex(4)}"
        shutil.copytree(stores[overrides], tmp_path / "store/jobs" / job_id)
        monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
        return Trained(job_id, proxy.client)

    return copy


class Trained:
    def __init__(self, job_id, client):
        self.id = job_id
        self.client = client
        self.store = Store(Settings.from_environment().store_url)
        self.job_store = JobStore(self.store, job_id)
        state = self.job_store.read_state().model_copy(update={"id": job_id})
        self.job_store.write_state(state)
        self.ledger = MemoryLedger()
        self.ledger.create(state)

    def outbox(self):
        return Outbox(self.ledger, self.store, Settings.from_environment(), "w")

    def drain_until(self, outbox, condition):
        """Does as a worker does."""
        wait_until(lambda: outbox.drain(self.id) or condition(self.ledger.read(self.id)))

    def log(self):
        outbox = self.outbox()
        self.drain_until(outbox, lambda state: state.is_logged)
        outbox.close()

    @property
    def state(self):
        return self.job_store.read_state()

    @property
    def run(self):
        return self.client.get_run(self.state.tracking.run_id)

    def points(self, name="update/loss"):
        history = self.client.get_metric_history(self.state.tracking.run_id, name)
        return sorted((point.step, point.value) for point in history)

    def files(self, folder):
        return [file.path for file in self.client.list_artifacts(self.run.info.run_id, folder)]

    def assert_has_every_point(self):
        losses = Finished(self.state, self.job_store).metric("update/loss")
        assert self.points() == list(enumerate(losses, start=1))
        assert self.run.info.status == "FINISHED"


def test_a_refused_artifact_is_a_warning_in_its_own_words_and_sync_uploads_it(trained, proxy):
    job = trained()
    proxy.rule = lambda request: TOO_LARGE if "step-000001" in request.path else None
    job.log()
    job.assert_has_every_point()
    assert job.files("samples") == TABLES[1:]
    warning = job.run.data.tags["rollq.warning.tables_not_logged"]
    assert "413 Request Entity Too Large" in warning
    assert f"`rollq sync {job.id}`" in warning
    assert warning in rollq.Client().status(job.id).warnings
    with pytest.raises(RollqError, match="Too Large"):
        sync(job.id)

    proxy.stop_refusing()
    sync(job.id)
    assert job.files("samples") == TABLES
    assert "rollq.warning.tables_not_logged" not in job.run.data.tags
    assert warning not in rollq.Client().status(job.id).warnings
    job.assert_has_every_point()


def test_an_s3_root_without_boto3_stops_no_metric(trained, proxy, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", proxy.url)
    proxy.client.create_experiment("on s3", "s3://bucket/runs")
    job = trained("mlflow.experiment=on s3")
    job.log()
    job.assert_has_every_point()
    assert "boto3" in job.state.warnings["tables_not_logged"]


def test_later_metrics_do_not_wait_for_an_upload_that_hangs(trained, proxy):
    job = trained()
    hanging = threading.Event()
    released = threading.Event()

    def hang(request):
        if request.is_upload:
            hanging.set()
            released.wait()

    proxy.rule = hang
    outbox = job.outbox()
    try:
        job.drain_until(outbox, lambda state: hanging.is_set())
        job.ledger.change(job.id, control.resume, 3)
        drive(job.ledger, job.store, job.id)
        job.drain_until(outbox, lambda state: state.tracking.changes == state.changes)
        job.assert_has_every_point()
        assert len(job.points()) == 3
        assert job.files("") == []
        # Not even by a time-out.
        assert delays(job.ledger.read(job.id)) == []
    finally:
        released.set()
    job.drain_until(outbox, lambda state: state.is_logged)
    outbox.close()
    assert len(job.files("samples")) == 3


def test_a_run_that_was_deleted_is_replaced_by_one_with_the_whole_history(trained, proxy):
    job = trained()
    job.log()
    first = job.run.info.run_id
    proxy.client.delete_run(first)
    job.ledger.change(job.id, control.resume, 3)
    drive(job.ledger, job.store, job.id)
    job.log()
    assert job.run.info.run_id != first
    assert job.run.data.params["train.prompts_per_step"] == "4"
    job.assert_has_every_point()
    assert len(job.points()) == len(job.files("samples")) == 3


def test_a_run_that_is_deleted_during_an_upload_is_replaced_and_blames_no_artifact(trained, proxy):
    job = trained()
    deleted = []

    def delete_once(request):
        if "step-000001" in request.path and not deleted:
            deleted.append(job.ledger.read(job.id).tracking.run_id)
            proxy.client.delete_run(deleted[0])

    proxy.rule = delete_once
    job.log()
    assert deleted != [job.run.info.run_id]
    job.assert_has_every_point()
    assert job.files("samples") == TABLES
    assert not any(kind.endswith("not_logged") for kind in job.state.warnings)


def test_no_point_is_logged_twice_if_the_ledger_goes_back_and_a_step_ends_again(trained):
    job = trained()
    job.log()
    run_id = job.run.info.run_id

    def go_back(state, now):
        state.tracking = Tracking()
        state.records[2].ended_at += 5

    job.ledger.change(job.id, go_back)
    job.log()
    assert job.run.info.run_id == run_id
    job.assert_has_every_point()


def test_a_worker_with_another_mlflow_does_not_take_the_run_away(trained, proxy, own_home):
    job = trained()
    job.log()
    run_id = job.run.info.run_id
    job.ledger.change(job.id, control.set_priority, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        job.outbox().finish(job.id)
    assert job.state.tracking.run_id == run_id
    assert f"its run is in {proxy.url}, and not in {own_home}" in job.state.tracking.error


def test_sync_moves_a_job_only_to_a_server_that_is_named(trained, proxy, own_home, monkeypatch):
    job = trained()
    job.log()
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(RollqError, match=f"is logged to {proxy.url}. Set MLFLOW_TRACKING_URI"):
        sync(job.id)
    assert job.state.tracking.server == proxy.url
    other = f"sqlite:///{own_home}/mlflow/mlflow.db"
    monkeypatch.chdir(own_home)  # MLflow keeps the artifacts of a named database in ./mlruns.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", other)
    sync(job.id)
    job.client = MlflowClient(other)
    job.assert_has_every_point()


def test_sync_does_not_end_a_job_that_runs_in_another_redis(trained, redis_url, monkeypatch):
    job = trained()
    job.job_store.write_state(job.state.model_copy(update={"state": "running", "steps": 9}))
    monkeypatch.setenv("ROLLQ_REDIS_URL", redis_url)
    with pytest.raises(RollqError, match="may be running in another"):
        sync(job.id)
    assert job.state.state == "running"


def test_sync_logs_a_job_of_the_queue_and_leaves_its_notices_to_the_workers(
    trained, redis_url, monkeypatch
):
    job = trained()
    state = job.state
    state.tracking.webhook = Webhook(url_env="ROLLQ_SET_ONLY_ON_WORKERS")
    ledger = RedisLedger(redis_url)
    ledger.create(state)
    monkeypatch.setenv("ROLLQ_REDIS_URL", redis_url)
    sync(job.id)
    job.assert_has_every_point()
    assert lanes_with_work(ledger.read(job.id)) == ["notices"]


def test_after_one_503_the_model_is_registered_once_and_only_then_is_the_run_finished(
    trained, proxy
):
    job = trained("mlflow.register_as=retried")
    statuses = []
    staged = []

    def fail_once(request):
        if request.is_upload and "safetensors" in request.path:
            statuses.append(job.run.info.status)
            staged.extend(cache_folder().rglob("logged"))
            return AWAY if len(statuses) == 1 else None
        # As Unity Catalog does.
        is_by_run = "model-versions/search" in request.path and "run_id" in request.path
        return (400, "Only filters by name are supported") if is_by_run else None

    proxy.rule = fail_once
    job.log()
    assert (statuses, len(staged)) == (["RUNNING", "RUNNING"], 2)
    (version,) = proxy.client.search_model_versions("name = 'retried'")
    assert version.run_id == job.run.info.run_id
    job.assert_has_every_point()
    assert "model_not_logged" not in job.state.warnings


def test_a_run_that_ends_while_mlflow_is_away_names_the_command_that_logs_it(
    tmp_path, model, proxy, monkeypatch, capsys
):
    monkeypatch.setenv("ROLLQ_STORE", str(tmp_path / "store"))
    proxy.rule = lambda request: AWAY
    status = rollq.run(write_job(tmp_path, model), ["train.steps=1"], inline=True, ui=False)
    assert status.state == "succeeded"
    assert f"`rollq sync {status.id}` logs the rest" in capsys.readouterr().err
    with pytest.raises(RollqError, match=r"not removed.*503.*--force"):
        rollq.Client().remove(status.id)
    with monkeypatch.context() as another_terminal:
        another_terminal.delenv("MLFLOW_TRACKING_URI")
        with pytest.raises(RollqError, match="not removed"):
            rollq.Client().remove(status.id)

    proxy.stop_refusing()
    sync(status.id)
    job = Trained(status.id, proxy.client)
    job.assert_has_every_point()
    assert job.files("samples") == TABLES[:1]


def test_rm_with_no_worker_logs_the_job_first_unless_it_is_forced(trained, proxy):
    def runs_of(job):
        experiment = find_or_create_experiment(Settings.from_environment(), "tiny")
        return proxy.client.search_runs([experiment], f"tags.`rollq.job_id` = '{job.id}'")

    logged, forced = trained(), trained()
    rollq.Client().remove(logged.id)
    rollq.Client().remove(forced.id, force=True)
    assert rollq.Client().jobs() == []
    (run,) = runs_of(logged)
    assert run.info.status == "FINISHED"
    assert len(proxy.client.get_metric_history(run.info.run_id, "update/loss")) == 2
    assert not runs_of(forced)


def test_rm_waits_for_the_workers_to_log_a_job_that_has_just_ended(
    empty_pool, tmp_path, model, proxy, monkeypatch
):
    pool = empty_pool
    pool.environment["MLFLOW_TRACKING_URI"] = proxy.url
    asked_to_remove = threading.Event()
    proxy.rule = lambda request: asked_to_remove.wait() and None
    pool.start()
    job_id = pool.client.submit(write_job(tmp_path, model), ["name=removed"])
    try:
        assert pool.client.wait(job_id, timeout=120).mlflow_run_id is None
    finally:
        asked_to_remove.set()
    pool.client.remove(job_id)
    experiment = proxy.client.get_experiment_by_name("removed").experiment_id
    (run,) = proxy.client.search_runs([experiment])
    assert run.info.status == "FINISHED"
    points = proxy.client.get_metric_history(run.info.run_id, "update/loss")
    assert sorted(point.step for point in points) == [1, 2, 3]
    assert len(proxy.client.list_artifacts(run.info.run_id, "samples")) == 3
    assert not (tmp_path / "store/jobs" / job_id).exists()


@pytest.mark.parametrize(
    ("name", "path"), [("a/b", "/Users/me@example.com/a-b"), ("/Shared/rl", "/Shared/rl")]
)
def test_on_databricks_an_experiment_gets_an_absolute_path(proxy, monkeypatch, name, path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setenv("DATABRICKS_HOST", proxy.url)
    monkeypatch.setenv("DATABRICKS_TOKEN", "dummy-token")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    user = 200, json.dumps({"userName": "me@example.com"})
    proxy.rule = lambda request: user if request.path.endswith("/scim/v2/Me") else None
    experiment_id = find_or_create_experiment(Settings.from_environment(), name)
    assert proxy.client.get_experiment(experiment_id).name == path


@pytest.mark.parametrize(
    ("limit", "level", "words"),
    [
        (10**7, "ok", "It takes metrics and artifacts"),
        (10**6, "warning", "client_max_body_size"),
        (0, "problem", "Ask the owner of the bucket."),
    ],
)
def test_doctor_tries_a_write_and_shows_the_whole_refusal(proxy, limit, level, words):
    refusal = 413, "This is too large. " * 30 + "Ask the owner of the bucket."
    proxy.rule = lambda r: refusal if r.is_upload and len(r.body) > limit else None
    finding = try_mlflow(Settings.from_environment())
    assert finding.level == level
    assert words in finding.text
    assert not proxy.client.search_experiments(filter_string="name LIKE 'rollq doctor%'")


def test_doctor_only_warns_a_user_who_may_not_create_experiments(proxy):
    proxy.rule = lambda request: (403, "Not you") if "experiments/create" in request.path else None
    finding = try_mlflow(Settings.from_environment())
    assert (finding.level, "name an existing one" in finding.text) == ("warning", True)
