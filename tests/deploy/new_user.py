"""rollq as a user installs it: into an environment of its own, outside the checkout."""

import contextlib
import json
import os
from pathlib import Path

from filelock import FileLock

from tests.deploy.files import ROOT, output
from tests.processes.services import tool

# It has only rollq's declared dependencies, from `make`.
ENVIRONMENT = ROOT / ".venv-user"
UNSET = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "PYTHONPATH")


@contextlib.contextmanager
def new_user(folder, *, from_wheel, with_redis):
    """Installs rollq, and yields what runs a program of that environment in the folder.

    The folder has files that are named like rollq's packages, and PATH has at most Redis.
    """
    assert (ENVIRONMENT / "installed").exists(), "run the tests through `make`"
    for name in ("pipeline", "schemas", "workers"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong file was imported')")
    (folder / "path").mkdir()
    if with_redis:
        (folder / "path/redis-server").symlink_to(Path(tool("redis-server")).resolve())
    variables = {name: value for name, value in os.environ.items() if name not in UNSET}
    variables |= {"PATH": str(folder / "path"), "ROLLQ_HOME": str(folder / "home")}

    def run(program, *arguments):
        return output(ENVIRONMENT / "bin" / program, *arguments, cwd=folder, env=variables)

    with FileLock(ENVIRONMENT / "lock"):  # Each test installs rollq into it in its own way.
        _install(folder, from_wheel)
        yield run


def assert_trained_for_two_steps(export):
    steps = map(json.loads, (export / "metrics.jsonl").read_text().splitlines())
    norms = [step["update/grad_norm"] for step in steps if "update/grad_norm" in step]
    assert [norm > 0 for norm in norms] == [True, True], norms
    assert (export / "model/model.safetensors").stat().st_size > 5e8


def has_used_workers(folder):
    return any(folder.glob("home/logs/*/worker-policy.log"))


def _install(folder, from_wheel):
    """Installs the last commit, so that nothing that git lacks can help."""
    pip = ENVIRONMENT / "bin/pip"
    target = f"git+{ROOT.as_uri()}"
    if from_wheel:
        output(pip, "wheel", "--no-deps", "--wheel-dir", folder, target)
        (target,) = folder.glob("rollq-*.whl")
    output(pip, "uninstall", "--yes", "rollq")
    output(pip, "install", "--constraint", ROOT / "constraints.txt", target)
