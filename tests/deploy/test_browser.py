"""What the link that `rollq run` prints shows in a browser, while the job is running."""

import pytest
from playwright.sync_api import expect

from rollq.schemas.job import STAGES
from tests.front_door.background import started_by_fork
from tests.gate import close_gate
from tests.processes.browser import chart_card, chart_sections, open_page
from tests.processes.services import wait_until

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>c</b>"


@pytest.mark.deploy
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("own_home")
def test_the_link_has_a_section_for_each_stage_a_histogram_and_the_samples(tmp_path, gated_job):
    close_gate(gated_job)
    gated_job.with_name("markup.txt").write_text(MARKUP)
    expect.set_options(timeout=90_000)
    with started_by_fork(tmp_path, "run", gated_job, "data.train=markup.txt") as run:
        link = run.wait_for(r"charts: (\S+)")[1]
        run.wait_for("step 2/4")
        with open_page(link) as page:
            sections = chart_sections(page)
            # The page fetches what is logged later only every half minute.
            wait_until(lambda: _has_histograms(page, sections), 300)
            titles = {text.partition("\n")[0] for text in sections.all_inner_texts()}
            assert titles > set(STAGES)

            sections.last.scroll_into_view_if_needed()
            card = chart_card(page, "response_length")
            card.get_by_role("slider").press("ArrowRight")
            expect(card.locator("img").first).to_have_js_property("naturalWidth", 400)

            page.goto(link.replace("model-metrics", "artifacts/samples/step-000001.json"))
            expect(page.get_by_role("columnheader", name="response")).to_be_visible()
            expect(page.get_by_role("cell").get_by_text(MARKUP).first).to_be_visible()
            assert page.title() != "ran"


def _has_histograms(page, sections):
    page.reload()
    page.wait_for_timeout(8000)
    return any(text.startswith("Model metrics\n(3)") for text in sections.all_inner_texts())
