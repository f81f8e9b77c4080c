import re
import shlex

import pytest
import typer

from ops.reference import DOCS, up_to_date
from rollq.cli import app
from rollq.schemas import metrics
from rollq.schemas.job import Job
from rollq.schemas.job_errors import sections_in
from rollq.schemas.job_file import load_job
from tests.commands import parse

PAGES = [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_links_resolve_and_job_files_load(page, tmp_path):
    text = page.read_text()
    assert text == up_to_date(page), "run `make docs`"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    for job in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "job.yaml").write_text(job)
        assert load_job(tmp_path / "job.yaml").rewards


def test_every_command_in_the_manual_is_one_that_rollq_or_make_takes():
    text = "".join(page.read_text() for page in PAGES)
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    pattern = r"(?:^(?:\w+=\S+ )?rollq|-- rollq|\" client|--rm client) (.*?)(?: &)?$"
    commands = [shlex.split(line, comments=True) for line in re.findall(pattern, script, re.M)]
    assert len(commands) > 20
    for command in commands:
        overrides = parse(command).get("overrides") or ()
        load_job(DOCS / "gsm8k.yaml", overrides)
    targets = set(re.findall(r"(?:`|^)make ([a-z-]+)", text, re.MULTILINE))
    assert targets <= set(re.findall(r"^([a-z-]+):", (DOCS.parent / "Makefile").read_text(), re.M))


def test_every_command_is_in_the_reference():
    def paths(command, words):
        inner = getattr(command, "commands", {})
        return [p for name in inner for p in paths(inner[name], f"{words} {name}")] or [words]

    listed = re.findall(r"^\| `(rollq[ a-z]*[a-z])[ `]", (DOCS / "commands.md").read_text(), re.M)
    assert sorted(listed) == sorted(paths(typer.main.get_command(app), "rollq"))


def test_the_messages_that_troubleshooting_quotes_are_in_the_code():
    folders = ("rollq", "workers", "pipeline", "schemas")
    code = "".join(f.read_text() for name in folders for f in (DOCS.parent / name).rglob("*.py"))
    quoted = re.findall(r"^\| `([^`/]+ [^`]+)` \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    # Less the parts that are filled in.
    parts = [re.sub(r"node 1| update$", "", message) for message in quoted]
    assert (len(parts) > 8, [part for part in parts if part not in code]) == (True, [])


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
