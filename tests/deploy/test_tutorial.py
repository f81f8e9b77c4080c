"""The tutorial as it is written, on its real model, but for two steps."""

import os
import re
import sys
from pathlib import Path

import pytest

from rollq import Client
from tests.deploy.files import ROOT, output


@pytest.mark.deploy
@pytest.mark.timeout(1200)
def test_the_tutorial_goes_from_its_files_to_a_model_that_answers(tmp_path, monkeypatch):
    text = (ROOT / "docs/tutorial.md").read_text().partition("## 7. Next")[0]
    files = re.findall(r"as `([\w.]+)`[:.].*?```\w+\n(.*?)```", text, re.DOTALL)
    assert [name for name, _ in files] == ["messages.csv", "rewards.py", "job.yaml", "try_it.py"]
    for name, content in files:
        (tmp_path / name).write_text(content.replace("steps: 15", "steps: 2"))
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    printed = ""
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        words = [Client().jobs()[0].id if word == "ID" else word for word in line.split()]
        printed += output(*words, cwd=tmp_path)
    for expected in ("succeeded", "step 2, group", "'role': 'assistant'"):
        assert expected in printed
    assert Client().jobs() == []
