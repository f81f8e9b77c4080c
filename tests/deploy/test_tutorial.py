"""The tutorial as it is written, from a wheel and on its real model, but for two steps."""

import re

import pytest

from rollq import Client
from tests.deploy.files import ROOT
from tests.deploy.new_user import assert_trained_for_two_steps, has_used_workers, new_user


@pytest.mark.deploy
@pytest.mark.timeout(1800)
def test_the_tutorial_goes_from_its_files_to_a_model_that_answers(tmp_path, monkeypatch):
    text = (ROOT / "docs/tutorial.md").read_text().partition("## 7. Next")[0]
    files = re.findall(r"as `([\w.]+)`[:.].*?```\w+\n(.*?)```", text, re.DOTALL)
    assert [name for name, _ in files] == ["messages.csv", "rewards.py", "job.yaml", "try_it.py"]
    for name, content in files:
        (tmp_path / name).write_text(content.replace("steps: 15", "steps: 2"))
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path / "home"))
    printed = ""
    with new_user(tmp_path, from_wheel=True, with_redis=True) as run:
        for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
            if line.startswith("rollq rm"):  # It takes the logs with it.
                assert has_used_workers(tmp_path)
            words = [Client().jobs()[0].id if word == "ID" else word for word in line.split()]
            printed += run(*words)
    for expected in ("succeeded", "step 2, group", "95% INTERVAL", "'role': 'assistant'"):
        assert expected in printed
    assert_trained_for_two_steps(tmp_path / "result")
    assert "Response length" in (tmp_path / "result/report.html").read_text()
    assert [job.name for job in Client().jobs()] == ["orders-eval"]
