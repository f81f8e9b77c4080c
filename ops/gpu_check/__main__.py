"""Checks rollq on this machine's GPU, and writes one report. It is behind `make gpu-check`.

It runs from a checkout, with the packages of requirements.txt beside this file. This process
imports no others, and each part runs in a child, so whatever crashes is in the report.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from ops.gpu_check import contracts, set_up, speed
from ops.gpu_check.report import Report
from ops.gpu_check.running import Run

EXIT_FAILED = 1
EXIT_REFUSED = 2
# They share the GPU. Each takes about 1 GB of it, and 2 GB of host memory.
MOST_PROCESSES = 6
# Each part, and the share of the whole time by which it must have ended.
PARTS = (
    ("Set-up", set_up.check, 0.15),
    ("Contracts", contracts.check, 0.65),
    ("Benchmark", speed.check, 1.0),
)


def main() -> int:
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="rollq-gpu-check-") as scratch:
        run = Run("cpu" if options.cpu else "cuda", Path(scratch), processes=options.processes)
        report = Report(options.report, run)
        try:
            _run_parts(run, report, 60 * options.minutes)
        except set_up.NoGpu:
            print("There is no GPU to check. --cpu runs it on the CPU, tiny.", file=sys.stderr)
            return EXIT_REFUSED
        except KeyboardInterrupt:
            report.fail("The check was interrupted.")
    report.finish()
    return EXIT_FAILED if report.failures else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m ops.gpu_check", description=__doc__.split("\n")[0])
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, at a tiny size")
    parser.add_argument(
        "--report", type=Path, default=Path("gpu-check.txt"), help="the file (gpu-check.txt)"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for it all (9.5)")
    parser.add_argument(
        "--processes",
        type=int,
        default=min(MOST_PROCESSES, len(os.sched_getaffinity(0))),
        help=f"how many processes run the contracts (one a core, up to {MOST_PROCESSES})",
    )
    options = parser.parse_args()
    if options.processes < 1:
        parser.error("--processes must be 1 or more")
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if options.report.is_dir() or not options.report.parent.is_dir():
        parser.error("--report must name a file in a folder that exists")
    return options


def _run_parts(run: Run, report: Report, seconds: float) -> None:
    started = time.monotonic()
    for title, check, share in PARTS:
        run.deadline = started + share * seconds
        with report.part(title):
            try:
                check(run, report)
            except set_up.CannotRun as error:
                report.fail(f"Nothing else was run: {error}")
                return
            except set_up.NoGpu:
                raise
            except Exception:
                report.fail(f"The part {title} crashed.", traceback.format_exc())


if __name__ == "__main__":
    sys.exit(main())
