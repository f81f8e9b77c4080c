"""What the links of a sweep show in a browser: that of its submit, and that of `rollq compare`."""

import re

import pytest
from playwright.sync_api import expect

from rollq import Client
from rollq.api.lookup import Lookup
from rollq.api.results import quick_mlflow
from rollq.api.syncing import sync
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect
from tests.drivers import drive
from tests.front_door.background import started_by_fork
from tests.processes.browser import open_page, share_seen
from tests.processes.forking import forked_rollq
from tests.processes.services import fetch, wait_until
from tests.tiny import write_job

SWEEP = ["--sweep", "train.learning_rate=1e-3,1e-2", "--sweep", "algorithm.beta=0,0.5"]


@pytest.mark.deploy
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("own_home")
def test_the_best_of_four_runs_is_on_screen_with_its_settings_and_no_click(
    tmp_path, model, redis_url, monkeypatch
):
    monkeypatch.setenv("ROLLQ_REDIS_URL", redis_url)
    monkeypatch.setenv("ROLLQ_USER", "tester")
    monkeypatch.setattr(quick_mlflow, "PATIENCE_SECONDS", 120)
    expect.set_options(timeout=90_000)
    held_out = {"data": {"eval": "train.jsonl"}, "eval": {"every": 2, "rollouts_per_prompt": 4}}
    job = write_job(tmp_path, model, **held_out)
    settings = Settings.from_environment()
    lookup = Lookup(settings)
    with started_by_fork(tmp_path, "ui") as ui:
        job_ids = forked_rollq("submit", job, "train.steps=4", *SWEEP).stdout.split()
        base = ui.wait_for(r"(http\S+)/#/")[1]
        wait_until(lambda: fetch(f"{base}/health"))
        at_submit = Client().link(*job_ids)
        for job_id in job_ids:
            drive(RedisLedger(redis_url), lookup.store, job_id)
            sync(lookup, job_id)

        rows = Client().compare()
        runs = [connect(settings).get_run(Client().status(row["id"]).mlflow_run_id) for row in rows]
        # Neither the order of the submit nor its reverse would pass.
        assert rows[0]["id"] in job_ids[1:-1]
        assert {(run.info.user_id, run.data.tags["mlflow.user"]) for run in runs} == {
            ("tester", "tester")
        }
        assert len({run.data.tags["mlflow.runColor"] for run in runs}) == 4
        connect(settings).create_run(runs[0].info.experiment_id, run_name="lr= of no sweep")

        for link in (at_submit, Client().link(rows[0]["sweep"])):
            with open_page(link, 1280, 800) as page:
                _check_page(page, rows)
                page.screenshot(path=tmp_path / "sweep.png")


def _check_page(page, rows):
    names = page.get_by_role("link", name="lr=")
    expect(names).to_have_count(4)
    by_settings = {(row["algorithm.beta"], row["train.learning_rate"]): row for row in rows}
    listed = [re.match(r"beta=(\S+) lr=(\S+)", text).groups() for text in names.all_inner_texts()]
    ranks = [by_settings[float(beta), float(rate)]["rank"] for beta, rate in listed]
    assert ranks == [row["rank"] for row in rows]
    cards = page.get_by_test_id("experiment-view-compare-runs-card")
    bars = cards.first.locator(".bartext")
    expect(bars).to_have_count(4)
    top_down = sorted(bars.all(), key=lambda bar: bar.bounding_box()["y"])
    values = [float(bar.text_content()) for bar in top_down]
    assert values == pytest.approx([row["value"] for row in rows], abs=0.006)
    expect(cards.nth(1).locator(".scatterlayer .point")).to_have_count(4 * 3)
    for element in (*names.all(), cards.first, cards.nth(1)):
        wait_until(lambda element=element: share_seen(element) > 0.99)  # It may still be moving.
