"""A stand-in for SandboxFusion's `POST /run_code`. It isolates nothing."""

import subprocess
import sys
import tempfile
from pathlib import Path

from rollq.schemas.sections.sandbox import SandboxConfig


def run_code(request):
    assert request["language"] == "python"
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(request["code"])
        run = subprocess.run(
            [sys.executable, "-S", script],
            input=request["stdin"],
            capture_output=True,
            text=True,
            cwd=folder,
            timeout=60,
        )
    return reply("Finished", return_code=run.returncode, stdout=run.stdout, stderr=run.stderr)


def reply(status, return_code=None, stdout="", stderr=""):
    run = {"status": status, "return_code": return_code, "stdout": stdout, "stderr": stderr}
    overall = "Success" if return_code == 0 else "Failed"
    return {"status": overall, "message": "", "run_result": run | {"execution_time": 0.01}}


def at(url, **settings):
    return SandboxConfig(type="sandbox_fusion", url=url, **settings)
