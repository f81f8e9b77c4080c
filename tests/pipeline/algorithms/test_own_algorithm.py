import re
from pathlib import Path

import pytest

from rollq import InputError
from tests import oracle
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


READS_EVERYTHING = """
import rollq
class Own(rollq.Algorithm):
    def prepare(self, samples):
        for sample in samples:
            sample.advantage = len(sample.row["prompt"]) + sample.scores["share_of_a"]
        return {}

    def loss(self, batch):
        return batch.sums(batch.entropy * batch.token_ids).sum()
"""


def test_it_has_the_row_the_token_ids_and_entropy_with_a_gradient(tmp_path, model):
    job = job_with(tmp_path, model, READS_EVERYTHING)
    run = train(job, "train.steps=1", "generate.temperature=0.7")
    rows = run.rollouts()
    assert [row["advantage"] for row in rows] == [len(r["prompt"]) + r["reward"] for r in rows]
    own = oracle.load(model)
    loss = oracle.mean(
        token * entropy
        for row in rows
        for token, entropy in zip(
            row["response_ids"],
            oracle.entropy(own, row["prompt_ids"], row["response_ids"], 0.7),
            strict=True,
        )
    )
    loss.backward()
    norm = sum(parameter.grad.square().sum() for parameter in own.parameters()).sqrt()
    assert run.metric("update/loss") == pytest.approx([loss.item()], rel=1e-5)
    assert run.metric("update/grad_norm") == pytest.approx([norm.item()], rel=1e-4)
