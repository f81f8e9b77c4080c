"""Checks a worker's GPUs: at its start, and again after each unit."""

import logging
from collections.abc import Sequence

from rollq.pipeline.preflight.gpu_findings import (
    PARTS,
    PROBE_SECONDS,
    cuda_problem,
    refuse_unusable_gpus,
    run_probes,
)
from rollq.pipeline.system.gpus import cuda_failure
from rollq.schemas.findings import Finding

logger = logging.getLogger(__name__)

LOG_LEVELS = {"ok": logging.INFO, "warning": logging.WARNING, "problem": logging.ERROR}


def examine_at_start() -> list[Finding]:
    """Logs and returns the findings for the advert. Raises InputError if torch cannot use a GPU."""
    findings = refuse_unusable_gpus(PARTS)
    for level, part, text in findings:
        logger.log(LOG_LEVELS[level], "%s: %s", part, text)
    return findings


def gpu_failure(at_start: Sequence[Finding], *, after_failed_unit: bool) -> str | None:
    """Returns why the worker can no longer use its GPUs, or None if it can.

    Ranks, vLLM and reward models have processes of their own, which are replaced if they fail.
    Whether that helps is tried in a new process, which takes seconds, so only after a failure.
    """
    failure = cuda_failure()
    # The driver is not asked again, as it lists no GPU once it has lost one.
    had_gpu = any(finding.part == "cuda" for finding in at_start)
    if failure is None and after_failed_unit and had_gpu:
        return cuda_problem(list(run_probes(["cuda"], "cuda", PROBE_SECONDS)))
    return failure
