"""A pytest plugin that shows, with a failure or a time-out, what the test's processes logged."""

import pytest

LINES_SHOWN = 60


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        fixtures = getattr(item, "funcargs", {})
        if "tmp_path" in fixtures:
            report.sections += _ends_of_logs(fixtures["tmp_path"])
    return report


def _ends_of_logs(folder):
    sections = []
    for log in sorted([*folder.rglob("*.log"), *folder.rglob("log")]):
        if log.is_file():
            lines = log.read_text(errors="replace").splitlines()
            sections.append((f"End of {log}", "\n".join(lines[-LINES_SHOWN:])))
    return sections
