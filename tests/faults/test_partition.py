import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.network import Network


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_hosts_that_share_only_redis_s3_and_mlflow_outlast_a_partition(tmp_path):
    try:
        Network().close()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs root and iproute2, to make network namespaces")
    command = [sys.executable, "-m", "tests.faults.partition", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()[-1:]) == (0, ["survived"]), result.stderr
