import re

import pytest

from ops.reference import DOCS, up_to_date
from rollq.schemas import metrics
from rollq.schemas.job import Job
from rollq.schemas.job_errors import sections_in
from rollq.schemas.job_file import load_job

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_links_resolve_and_job_files_load(page, tmp_path):
    text = page.read_text()
    assert text == up_to_date(page), "run `make docs`"
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for job in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "job.yaml").write_text(job)
        assert load_job(tmp_path / "job.yaml").rewards


def test_the_job_files_that_ship_load():
    files = [*DOCS.glob("*.yaml"), *DOCS.parent.glob("rollq/examples/*/job.yaml")]
    names = {"gsm8k", "arithmetic", "sentiment-ppo", "sentiment-dpo"}
    assert {load_job(file).name for file in files} == names


def test_the_keys_and_metrics_that_others_are_mapped_to_exist():
    job = load_job(DOCS / "gsm8k.yaml", ["lora={}", "rewards.0={type: python, function: 'a:b'}"])
    known = {key for name, part in job for key in (name, *_keys(name, part))}
    known |= {name for value in vars(metrics).values() if isinstance(value, dict) for name in value}
    cells = re.findall(r"^\| (`.*?)[|:]", (DOCS / "switching.md").read_text(), re.MULTILINE)
    named = set(re.findall("`(.*?)`", "".join(cells)))
    assert (len(named) > 50, named - known) == (True, set())


def _keys(name, part):
    name, part = (f"{name}.0", part[0]) if name == "rewards" else (name, part)
    return [f"{name}.{key}" for key in getattr(type(part), "model_fields", ())]


def test_every_key_and_metric_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    sections = [s for field in Job.model_fields.values() for s in sections_in(field.annotation)]
    names = {key for section in sections for key in section.model_fields}
    names |= {
        name
        for value in vars(metrics).values()
        if isinstance(value, dict)
        for name in value
        if "/" in name
    }
    assert not {name for name in names if f"`{name}`" not in text}
