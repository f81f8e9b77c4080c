"""Reads the deployment files with the tools that they are for."""

import json
import subprocess
from pathlib import Path

from tests.processes.services import tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "ops/deploy"
SECRETS = (
    "REDIS_PASSWORD",
    "S3_SECRET",
    "POSTGRES_PASSWORD",
    "MLFLOW_PASSWORD",
    "MLFLOW_SECRET_KEY",
)
PASSWORDS = {name: f"only-for-tests-{number}" for number, name in enumerate(SECRETS)}


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def compose(environment=PASSWORDS, files=("compose.yaml",)):
    command = [tool("docker-compose"), *(f"--file={file}" for file in files)]
    command += ["--env-file", "/dev/null", "--profile", "client", "config"]
    return json.loads(output(*command, "--format", "json", cwd=DEPLOY, env=environment))
