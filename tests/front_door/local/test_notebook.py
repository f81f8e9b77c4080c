"""The example notebook, in a real Jupyter kernel and beside the TRL code that it is a port of."""

import base64
import difflib
import re
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

import rollq
from rollq.examples import copy_example
from tests.tiny import CHAT_TEMPLATE, make_byte_model

WITH_TRL = Path(__file__).with_name("trl_notebook.txt")
MARKUP = "<img src=x onerror=alert(1)>"
LAST_CELLS = [
    "status",
    # The link of a run that has ended still answers.
    "import httpx, tenacity\n"
    "patient = tenacity.retry(stop=tenacity.stop_after_delay(200), wait=tenacity.wait_fixed(1))\n"
    "print(patient(httpx.get)(rollq.Client().link(status.id), trust_env=False).status_code)",
    f"def broken(completions): raise ValueError({MARKUP!r})\n"
    "paused = rollq.run(job, {'rewards': [broken]}, inline=True, trials=False)",
]


@pytest.fixture
def notebook(tmp_path):
    return nbformat.read(copy_example("notebook", tmp_path / "copy"), as_version=4)


def code_of(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def html_of(cell):
    return "".join(output.get("data", {}).get("text/html", "") for output in cell.outputs)


def test_the_port_from_trl_changes_at_most_15_lines(notebook):
    ported = "\n".join(cell.source for cell in code_of(notebook))
    up_to_training = ported[: ported.index("rollq.run(job)")] + "rollq.run(job)"
    before, after = (
        list(filter(None, text.splitlines())) for text in (WITH_TRL.read_text(), up_to_training)
    )
    edits = difflib.SequenceMatcher(None, before, after).get_opcodes()
    changed = sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")
    assert 0 < changed <= 15


@pytest.mark.timeout(900)
def test_it_trains_and_evaluates_in_a_kernel_and_writes_no_file(tmp_path, notebook, own_home):
    model = make_byte_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for cell in code_of(notebook):
        cell.source = re.sub(r'MODEL = ".*"', f'MODEL = "{model}"', cell.source)
        cell.source = cell.source.replace('"steps": 20', '"steps": 2')
    notebook.cells += map(nbformat.v4.new_code_cell, LAST_CELLS)
    folder = tmp_path / "empty"
    folder.mkdir()
    execute(notebook, folder)

    *_, trained, table, evaluated, result, linked, failed = code_of(notebook)
    job, evaluation, _paused = rollq.Client().jobs()
    assert (job.state, job.step, evaluation.state) == ("succeeded", 2, "succeeded")
    assert job.metrics["update/grad_norm"] > 0
    assert job.metrics["reward/brevity_reward/mean"] < 0
    assert list(own_home.glob(f"logs/{job.id}/worker-reward.log"))
    assert list(folder.iterdir()) == []

    (panel,) = [out for out in trained.outputs if "<progress" in str(out.get("data"))]
    html = panel.data["text/html"]
    assert "step 2 of 2" in html
    assert f"runs/{job.mlflow_run_id}/model-metrics" in html
    picture = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))
    assert {"reward/mean", "eval/reward_mean", "step"} <= set(picture.itertext())
    assert "eval/reward_mean" in html_of(table)
    low = evaluation.evaluation["eval/reward_mean_low"]
    assert f"{low:.3f} to" in html_of(evaluated)
    assert f"<b>{job.id}</b>" in html_of(result)
    assert linked.outputs[0].text == "200\n"
    assert "&lt;img src=x onerror=alert(1)&gt;" in html_of(failed)
    assert MARKUP not in html_of(failed)


def execute(notebook, folder):
    """Runs every cell in a kernel of this Python, whose sockets are files."""
    # Short, as the path of a socket must be.
    with tempfile.TemporaryDirectory() as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        manager._kernel_spec = KernelSpec(argv=command)
        # The default for a cell's last outputs is 4 s, which a busy machine may miss.
        limits = {"timeout": 600, "startup_timeout": 240, "iopub_timeout": 120}
        try:
            NotebookClient(notebook, km=manager, **limits).execute(cwd=str(folder))
        finally:
            manager.shutdown_kernel()
