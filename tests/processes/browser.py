"""Headless Chromium, kept to this machine, and where MLflow's page has its charts and a report."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.processes.services import wait_until

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def open_page(url, width=1500, height=1000):
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        page.goto(url)
        yield page
        browser.close()


def chart_sections(page):
    return page.get_by_test_id("experiment-view-compare-runs-section-header")


def report_in(page):
    """Returns the frame in which MLflow shows an HTML artifact."""
    return page.frame_locator("iframe.mlflow-html-iframe")


def share_seen(element):
    """Returns how much of an element is on the screen, from 0 to 1.

    The browser clips it by every ancestor that scrolls or hides, every frame and the viewport.
    """
    return element.evaluate(
        """element => new Promise(resolve => {
            new IntersectionObserver(([seen]) => resolve(seen.intersectionRatio)).observe(element)
        })"""
    )


def click_in_view(element):
    """Clicks on what is on the screen. Playwright's own click would scroll to it."""
    element.wait_for()
    # MLflow itself hides the edge of a tab.
    wait_until(lambda: share_seen(element) > 0.9)
    element.click()
