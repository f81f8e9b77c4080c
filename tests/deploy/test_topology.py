import subprocess
import sys

import pytest

from tests.deploy.files import ROOT, output

APART = ["unshare", "--net", "--mount"]


@pytest.mark.deploy
@pytest.mark.timeout(900)
def test_the_services_of_the_compose_file_finish_a_job(tmp_path):
    if subprocess.run([*APART, "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, to make namespaces")
    printed = output(*APART, sys.executable, "-m", "tests.deploy.topology", tmp_path, cwd=ROOT)
    assert printed.split()[-1] == "finished"
