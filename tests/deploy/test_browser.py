"""What the link that `rollq run` prints shows in a browser, while the job is running."""

import re

import pytest
from playwright.sync_api import expect

import rollq
from rollq.schemas.job import STAGES
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import local_folder
from tests.front_door.background import started_by_fork
from tests.gate import close_gate
from tests.processes.browser import chart_sections, click_in_view, open_page, report_in, share_seen
from tests.processes.services import wait_until

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>c</b>"


@pytest.mark.deploy
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("own_home")
def test_the_link_has_each_stages_charts_and_is_two_clicks_from_a_histogram(tmp_path, gated_job):
    close_gate(gated_job)
    gated_job.with_name("markup.txt").write_text(MARKUP)
    expect.set_options(timeout=90_000)
    with started_by_fork(tmp_path, "run", gated_job, "data.train=markup.txt") as run:
        link = run.wait_for(r"charts: (\S+)")[1]
        run.wait_for("step 2/4")
        wait_until(_has_logged_both_steps, 300)
        with open_page(link, 1280, 800) as page:
            _check_charts(page)
            _check_histogram(page)
            page.set_viewport_size({"width": 1600, "height": 1000})
            page.goto(link)
            _check_charts(page)
            _check_histogram(page)

            groups = report_in(page).locator("#groups")
            expect(groups.get_by_text(MARKUP).first).to_be_visible()
            assert share_seen(groups) == 0, "what needs scrolling must not count as seen"
            expect(report_in(page).locator("img")).to_have_count(0)

            page.get_by_role("tab", name="Overview").click()
            address = page.get_by_role("link", name="Open the report").evaluate("a => a.href")
            page.goto(address)
            expect(report_in(page).locator("#response_length")).to_be_visible()

            # Within that tab, MLflow takes no notice of another address.
            page.get_by_role("tab", name="Overview").click()
            page.goto(link.replace("model-metrics", "artifacts/samples/step-000001.json"))
            for name in ("last_user_turn", "response", "reference_answer"):
                expect(page.get_by_role("columnheader", name=name)).to_be_visible()
            expect(page.get_by_role("cell").get_by_text(MARKUP).first).to_be_visible()
            assert page.title() != "ran"


def _has_logged_both_steps():
    (job,) = rollq.Client().jobs()
    folder = local_folder(Settings.from_environment()) / f"artifacts/{job.mlflow_run_id}/artifacts"
    report = folder / "report.html"
    has_table = (folder / "samples/step-000002.json").exists()
    return has_table and report.exists() and "step 2 of 4" in report.read_text()


def _check_charts(page):
    for stage in STAGES:
        expect(chart_sections(page).filter(has_text=re.compile(f"^{stage}")).first).to_be_attached()


def _check_histogram(page):
    click_in_view(page.get_by_role("tab", name="Artifacts"))
    click_in_view(page.get_by_text("report.html", exact=True))
    histogram = report_in(page).locator("#response_length")
    expect(histogram).to_be_visible()
    expect(histogram.locator(".label")).to_have_text(["response length (tokens)", "rollouts"])
    for axis in ("across", "up"):
        assert histogram.locator(f".tick.{axis}").count() >= 2
    # The page may still be laying itself out.
    wait_until(lambda: share_seen(histogram) > 0.999)
    assert histogram.bounding_box()["width"] >= 300
    for part in histogram.locator("text, rect").all():
        assert share_seen(part) > 0.999, part.evaluate("part => part.outerHTML")
