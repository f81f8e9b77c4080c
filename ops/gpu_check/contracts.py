"""The second part: runs the numerical contracts, and on CUDA all tests that need a GPU.

This module is also the pytest plugin that records their results as they come.
"""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ops.gpu_check.report import Report
from ops.gpu_check.running import ROOT, Ended, Run, record

# `make test-vllm`, `test-deploy` and `test-faults` run those that are left out.
SELECTIONS = {
    "cuda": "gpu and not (vllm or deploy)",
    "cpu": "contract and not (gpu or vllm or deploy or faults)",
}
# Only files that match are collected, as others import the queue's packages. A test that is
# marked in any other file is an error of tests/conftest.py.
SIGNS_OF_A_CONTRACT = re.compile(
    r"^ *def \w+\([^)]*\bdevice\b|\bDEVICES\b|on_devices\(|mark\.(gpu|contract)\b", re.MULTILINE
)
LEFT_OUT_FOLDERS = ("deploy", "vllm")
# pytest's status if some tests failed, each of which is in the report by itself.
TESTS_FAILED = 1


def check(run: Run, report: Report) -> None:
    ended = run.python(
        "pytest",
        *("-p", __name__, "-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"),
        *("-m", SELECTIONS[run.device], f"--numprocesses={run.processes}", "--dist=worksteal"),
        *("--tb=short", "--color=no", "--continue-on-collection-errors"),
        f"--basetemp={run.scratch / 'tests'}",
        *map(str, files_to_collect()),
    )
    summarise(ended, report)


def files_to_collect() -> list[Path]:
    tests = ROOT / "tests"
    return [
        file
        for file in sorted(tests.rglob("test_*.py"))
        if file.relative_to(tests).parts[0] not in LEFT_OUT_FOLDERS and has_contracts(file)
    ]


def has_contracts(file: Path) -> bool:
    return SIGNS_OF_A_CONTRACT.search(file.read_text()) is not None


def summarise(ended: Ended, report: Report) -> None:
    """Reports how many tests passed, each failure, and why any were skipped or not reached."""
    results: dict[str, dict[str, Any]] = {}
    for event in ended.events:
        # The first failure of a test stands, whatever follows it.
        if "test" in event and results.get(event["test"], {}).get("outcome") != "failed":
            results[event["test"]] = event
    counts = Counter(result["outcome"] for result in results.values())
    selected = max((event.get("selected", 0) for event in ended.events), default=0)
    report.say(
        f"Of {selected} tests, {counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['skipped']} were skipped and {max(0, selected - len(results))} did not end."
    )
    skips = [result["message"] for result in results.values() if result["outcome"] == "skipped"]
    for reason, count in Counter(skips).items():
        report.say(f"skipped  {count}: {reason}")
    for test, result in results.items():
        if result["outcome"] == "failed":
            report.fail(test, result["message"])
    if ended.status != 0 and not (ended.status == TESTS_FAILED and counts["failed"]):
        report.fail(f"pytest {ended.how}", ended.output)
    if not any(r["is_contract"] and r["outcome"] != "skipped" for r in results.values()):
        report.fail("No contract ran.")


def pytest_xdist_node_collection_finished(ids: list[str]) -> None:
    record(selected=len(ids))


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        _record_result(report)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _record_result(report)


def pytest_runtest_logfinish() -> None:
    """Ends a process whose test has broken CUDA in it, so that the next tests get a new one."""
    from rollq.pipeline.system.gpus import cuda_failure

    if "PYTEST_XDIST_WORKER" in os.environ and cuda_failure():
        os._exit(1)


def _record_result(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:
        return  # It sends the report to the process that hands out tests, which records it.
    # That of a skip is its file, line and reason.
    is_skip = isinstance(report.longrepr, tuple | list)
    message = report.longrepr[-1].removeprefix("Skipped: ") if is_skip else report.longreprtext
    is_contract = "contract" in getattr(report, "keywords", ())
    record(test=report.nodeid, outcome=report.outcome, message=message, is_contract=is_contract)
