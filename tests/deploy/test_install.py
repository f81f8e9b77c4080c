"""rollq as a user installs it: into an environment of its own, outside the checkout."""

import json
import os
from pathlib import Path

import pytest
from filelock import FileLock

from tests.deploy.files import ROOT, output
from tests.processes.services import tool

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]


@pytest.fixture
def environment():
    """The programs of an environment that has only rollq's declared dependencies, from `make`."""
    folder = ROOT / ".venv-user"
    assert (folder / "installed").exists(), "run the tests through `make`"
    with FileLock(folder / "lock"):  # Each test installs rollq into it in its own way.
        yield folder / "bin"


@pytest.mark.parametrize(("source", "with_redis"), [("wheel", True), ("git", False)])
def test_the_example_trains_beside_files_that_are_named_like_ours(
    environment, tmp_path, source, with_redis
):
    # Of the last commit, so that nothing that git lacks can help.
    pip, target = environment / "pip", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        output(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, target)
        (target,) = tmp_path.glob("rollq-*.whl")
    output(pip, "uninstall", "--yes", "rollq")
    output(pip, "install", "--constraint", ROOT / "constraints.txt", target)
    for name in ("pipeline", "schemas", "workers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong file was imported')")
    (tmp_path / "path").mkdir()
    if with_redis:
        (tmp_path / "path/redis-server").symlink_to(Path(tool("redis-server")).resolve())
    unset = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "PYTHONPATH")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    variables |= {"PATH": str(tmp_path / "path"), "ROLLQ_HOME": str(tmp_path / "home")}
    command = [environment / "rollq", "run", "example:arithmetic", "train.steps=2", "--out", "out"]
    output(*command, cwd=tmp_path, env=variables)
    steps = list(map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines()))
    assert [step["update/grad_norm"] > 0 for step in steps] == [True, True]
    assert (tmp_path / "out/model/model.safetensors").stat().st_size > 5e8
    assert bool(list(tmp_path.glob("home/logs/*/worker-policy.log"))) == with_redis
