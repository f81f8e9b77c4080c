"""`rollq --version` and `rollq.__version__`."""

import subprocess
import sys
import tomllib
from pathlib import Path

import rollq

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
VERSION = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]["version"]


def test_the_package_has_the_version_of_pyproject():
    assert rollq.__version__ == VERSION, "run `make install` after changing the version"


def test_the_command_prints_the_version_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rollq", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"rollq {VERSION}\n"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "mlflow", "celery", "pyarrow", "redis"}
