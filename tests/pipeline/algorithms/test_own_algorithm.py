import re
from pathlib import Path

import pytest

from rollq import InputError
from tests.drivers import submit_inline, train
from tests.tiny import write_job

OPPOSITE = """
import rollq, helper
class Own(rollq.Grpo):
    def advantages(self, rewards):
        return [helper.SIGN * self.config.options["scale"] * reward for reward in rewards]
"""


def job_with(folder, model, code, helper="", name="Own", **keys):
    job = write_job(folder, model, algorithm={"type": f"own.py:{name}", **keys})
    (folder / "own.py").write_text(code)
    (folder / "helper.py").write_text(helper)
    return job


def test_each_job_gets_its_own_code_and_helpers(tmp_path, model):
    for sign in (1, -1):
        job = job_with(
            tmp_path / str(sign), model, OPPOSITE, f"SIGN = {sign}", options={"scale": 2}
        )
        rows = train(job, "train.steps=1").rollouts()
        assert any(row["reward"] for row in rows)
        assert [row["advantage"] for row in rows] == [2 * sign * row["reward"] for row in rows]


def test_the_manuals_algorithm_learns_and_logs_its_own_metric(tmp_path, model):
    page = (Path(__file__).parents[3] / "docs/algorithms.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    finished = train(job_with(tmp_path, model, code, name="BestOfGroup"), "train.steps=15")
    assert finished.metric("reward/mean")[-1] > 0.45
    assert max(finished.metric("update/logprob")) < 0


@pytest.mark.parametrize(
    ("code", "message"),
    [("def Own(): pass", "name a subclass of rollq.Grpo"), ("import nothing", "No module named")],
)
def test_what_is_no_algorithm_is_refused_at_submit(tmp_path, model, code, message):
    with pytest.raises(InputError, match=f"algorithm.type: .*{message}"):
        submit_inline(job_with(tmp_path, model, code))
