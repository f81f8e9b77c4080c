"""Finds out whether driver, CUDA, kernels and vLLM work on the GPUs that this process sees.

The probes run in a child that exits, so this process needs no torch and keeps no memory on a GPU.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollq.pipeline.system.child import Child, ChildFailure, ChildTimeout
from rollq.pipeline.system.gpus import find_driver, visible_gpus
from rollq.schemas.errors import InputError
from rollq.schemas.findings import Finding

PROBES = "rollq.pipeline.preflight.gpu_probes"
# Each is a method of the child, and the part of its finding. The others need the first.
PARTS = ("cuda", "kernels", "vllm")
# The first import of torch or vLLM from a network file system can take minutes.
PROBE_SECONDS = 300.0
USE_THE_CPU = 'To use the CPU, set CUDA_VISIBLE_DEVICES="".'


def examine_gpus(parts: Sequence[str] = PARTS) -> Iterator[Finding]:
    """Yields a finding about the driver, and one for each of the parts if a GPU is visible."""
    gpus = visible_gpus()
    driver = find_driver()
    if driver.problem:
        yield Finding("warning", "driver", f"{driver.problem} Until then, jobs may use the CPU.")
    if gpus:
        seen = f"It shows GPU {','.join(gpu.name for gpu in gpus)}."
        version = f"NVIDIA {driver.version}, for CUDA up to {driver.cuda_version}."
        yield Finding("ok", "driver", f"{version} {seen}" if driver.version else seen)
        yield from run_probes(parts, "cuda", PROBE_SECONDS)


def refuse_unusable_gpus(parts: Sequence[str] = ("cuda",)) -> list[Finding]:
    """Raises InputError if torch cannot use a visible GPU, and else returns the parts' findings.

    Without this the job would train on the CPU, a hundred times slower, and say nothing.
    """
    findings = list(examine_gpus(parts))
    problem = cuda_problem(findings)
    if problem:
        raise InputError(f"the driver shows a GPU that torch cannot use. {problem} {USE_THE_CPU}")
    return findings


def cuda_problem(findings: Sequence[Finding]) -> str | None:
    """Returns the text of the finding that torch cannot compute on a GPU, if there is one."""
    for finding in findings:
        if (finding.level, finding.part) == ("problem", "cuda"):
            return finding.text
    return None


def run_probes(parts: Sequence[str], device: str, seconds: float) -> Iterator[Finding]:
    """Yields a finding for each part, on a type of device. A probe may crash, or take too long."""
    child = None
    try:
        for part in parts:
            child = child or Child(PROBES, Path(os.devnull), os.environ)
            finding = _probe(child, part, device, seconds)
            yield finding
            if cuda_problem([finding]):
                return
            if finding.level != "ok":
                # A kernel that failed may have left CUDA unusable in that process.
                child.close()
                child = None
    finally:
        if child:
            child.close()


def _probe(child: Child, part: str, device: str, seconds: float) -> Finding:
    try:
        level, text = child.call(part, seconds, device_type=device)
    except MemoryError:
        return Finding("warning", part, "It was not checked, as the GPU's memory is full.")
    except ChildTimeout:
        text = f"Its check did not end in {seconds:.0f} s. See whether `nvidia-smi` hangs too."
        return Finding("problem", part, text)
    except ChildFailure as failure:
        text = f"Its check failed: {failure}. Install rollq and its packages again."
        return Finding("problem", part, text)
    return Finding(level, part, text)
