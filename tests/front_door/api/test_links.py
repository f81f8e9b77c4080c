"""Which page a link opens, whatever has become of MLflow. A browser checks the page itself."""

import socket
from urllib.parse import parse_qs

from rollq import Client
from rollq.api.results import quick_mlflow
from rollq.api.results.served_ui import announcing_ui
from rollq.workers.plan.outbox.tracking import Tracking
from rollq.workers.settings import Settings
from tests.processes.forking import forked_rollq
from tests.processes.services import running


def logged(run_id, experiment_id="7", server=None):
    return Tracking(server=server, experiment_id=experiment_id, run_id=run_id)


def test_a_link_is_to_the_oldest_living_ui_or_to_the_server_that_has_the_run(queue):
    here = queue.add_copy("here", tracking=logged("r1"))
    far = queue.add_copy("far", tracking=logged("r2", server="http://127.0.0.1:2"))
    on_a_worker = queue.add_copy("worker", tracking=logged("r3", server="/elsewhere/mlflow"))
    assert queue.client.link(here) is None
    settings = Settings.from_environment()
    with (
        running(["sleep", 600]) as ui,
        announcing_ui(settings, 9, ui.pid),
        announcing_ui(settings, 8, ui.pid),
    ):
        shown = forked_rollq("status", "he").stdout
        others = [queue.client.link(far), queue.client.link(on_a_worker)]
        ui.kill()
        ui.wait()
        assert queue.client.link(here) is None
    link = "http://127.0.0.1:9/#/experiments/7/runs/r1/model-metrics"
    assert f"charts     {link}" in shown
    assert others[0].startswith("http://127.0.0.1:2/#/experiments/7/runs/r2/")
    assert others[1] is None


def test_an_experiment_on_the_workers_server_gets_no_folder_of_this_machine(queue, monkeypatch):
    created = []

    def answer(self, method, action, **request):
        if action == "create":
            created.append(request["json"])
        return {"error_code": "RESOURCE_DOES_NOT_EXIST"}

    monkeypatch.setattr(quick_mlflow.QuickMlflow, "_call", answer)
    started = queue.add_copy("started", tracking=logged("r1", server="http://127.0.0.1:2"))
    queue.client.link(started, queue.add_copy("queued", tracking=Tracking()))
    assert created == [{"name": "tiny", "artifact_location": None}]


def test_submit_prints_the_id_alone_and_beside_it_a_link(queue, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        submitted = forked_rollq("submit", queue.job_file, "--no-trials")
    assert submitted.stdout.strip() in queue.stored_ids() - {queue.id}
    assert f"charts: {address}/#/experiments" in submitted.stderr


def test_a_silent_mlflow_only_makes_a_link_plainer(queue, monkeypatch):
    monkeypatch.setattr(quick_mlflow, "PATIENCE_SECONDS", 0.2)
    queue.add_copy("a", sweep="both", tracking=logged("r1"), ranking_metric="eval/loss")
    queue.add_copy("b", sweep="both", ranking_metric="eval/loss")
    queue.add_copy("c", tracking=logged("r2", experiment_id="8"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:password@{host}/")
        links = [Client().link(*ids) for ids in (["b"], ["both"], ["a", "c"])]
    pages, _, queries = zip(*(link.partition("?") for link in links), strict=True)
    assert [page.removeprefix(f"http://{host}/#/") for page in pages] == [
        "experiments",
        "experiments/7/runs",
        "compare-experiments/s",
    ]
    _, of_sweep, of_two = map(parse_qs, queries)
    assert of_sweep["searchFilter"] == ["tags.`rollq.sweep` = 'both'"]
    assert of_sweep["orderByAsc"] == ["true"]
    assert of_two["searchFilter"] == ["attributes.run_id IN ('r1', 'r2')"]
    assert of_two["experiments"] == ['["7","8"]']
