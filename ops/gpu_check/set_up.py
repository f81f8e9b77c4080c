"""The first part: versions, driver and card, and what `rollq doctor` checks on a GPU worker."""

import contextlib
import platform
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

from ops.gpu_check.report import Report
from ops.gpu_check.running import ROOT, Run, record

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
# They are not needed, but their versions explain failures.
ALSO_LISTED = ("numpy", "safetensors", "triton", "vllm")


class NoGpu(Exception):
    """The driver shows no GPU."""


class CannotRun(Exception):
    """No other part could run."""


def check(run: Run, report: Report) -> None:
    report.say(f"rollq {_own_version()}")
    report.say(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    needed = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    versions = {name: _version_of(name) for name in sorted([*needed, *ALSO_LISTED])}
    report.say(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    missing = [name for name in needed if not versions[name]]
    if missing:
        raise CannotRun(f"packages are missing. Run `pip install {' '.join(missing)}`.")
    _warn_of_unsupported(versions, report)

    # vLLM is not needed, but if it is there its kernels are tried.
    ended = run.python(__name__, run.device, str(run.seconds_left), blocked=False)
    if ended.status == 0 and not ended.events:
        raise NoGpu
    for finding in ended.events:
        text = f"{finding['part']}: {finding['text']}"
        if finding["level"] == "ok":
            report.say(f"ok       {text}")
        elif finding["level"] == "warning":
            report.warn(text)
        elif finding["part"] == "cuda":
            raise CannotRun(finding["text"])
        else:
            report.fail(text)
    if ended.status != 0:
        report.fail(f"The check of the set-up {ended.how}", ended.output)


def _warn_of_unsupported(versions: dict[str, str | None], report: Report) -> None:
    """Names each version that rollq would not be installed with, as it may explain a failure."""
    from packaging.requirements import Requirement  # It comes with pytest.

    for needed in map(Requirement, _project()["dependencies"]):
        version = versions.get(needed.name)
        if version and not needed.specifier.contains(version, prereleases=True):
            report.warn(f"rollq needs {needed}, and this machine has {version}.")


def _project() -> Any:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _own_version() -> str:
    """Returns the checkout's version, and its commit if git knows that."""
    version: str = _project()["version"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
        return f"{version}, commit {commit.strip()}"
    return version


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _record_findings(device: str, seconds: float) -> None:
    from rollq.pipeline.preflight.gpu_findings import examine_gpus, run_probes

    on_cpu = device == "cpu"
    findings = run_probes(["cuda", "kernels"], device, seconds) if on_cpu else examine_gpus()
    for finding in findings:
        record(**finding._asdict())


if __name__ == "__main__":
    _record_findings(sys.argv[1], float(sys.argv[2]))
