import re
import shlex

import pytest
import typer

from ops.reference import DOCS, metric_tables, up_to_date
from rollq.cli import app
from rollq.schemas.job import Job
from rollq.schemas.job_errors import sections_in
from rollq.schemas.job_file import load_job
from rollq.schemas.sections.section import Section
from tests.commands import parse

ROOT = DOCS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
SOURCE_FOLDERS = ("rollq", "workers", "pipeline", "schemas")


def manual():
    return "".join(page.read_text() for page in PAGES)


def source_code():
    files = [file for name in SOURCE_FOLDERS for file in (ROOT / name).rglob("*.py")]
    return "".join(file.read_text() for file in files)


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
        assert load_job(tmp_path / "job.yaml").data.train


def test_every_command_in_the_manual_is_one_that_rollq_or_make_takes():
    text = manual()
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    # A recipe keeps each job's id in a variable.
    script = re.sub(r"^\w+=\$\((.*)\)$", r"\1", script, flags=re.M).replace("job:$", "job:")
    pattern = r"(?:^(?:\w+=\S+ )?rollq|-- rollq|\" client|--rm client) (.*?)(?: &)?$"
    commands = [shlex.split(line, comments=True) for line in re.findall(pattern, script, re.M)]
    assert len(commands) > 20
    for command in commands:
        overrides = parse(command).get("overrides") or ()
        load_job(DOCS / "gsm8k.yaml", overrides)
    targets = set(re.findall(r"(?:`|^)make ([a-z-]+)", text, re.MULTILINE))
    assert targets <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_every_path_of_the_repository_that_the_manual_names_exists():
    folders = "|".join([*SOURCE_FOLDERS, "tests", "ops", "docs", r"\.ci"])
    # One that follows another name, as in /opt/rollq/, is not the repository's.
    named = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./@-]*", manual())
    paths = {path.rstrip(".") for path in named}
    assert len(paths) > 40
    assert {path for path in paths if not (ROOT / path).exists()} == set()


def test_the_architecture_names_every_package():
    text = (DOCS / "architecture.md").read_text()
    markers = [file for name in SOURCE_FOLDERS for file in ROOT.glob(f"{name}/*/__init__.py")]
    packages = {file.parent for file in markers if not file.parent.is_symlink()}
    assert len(packages) > 15
    names = {f"`{package.relative_to(ROOT)}/`" for package in packages}
    assert {name for name in names if name not in text} == set()


def test_every_command_is_in_the_reference():
    def paths(command, words):
        inner = getattr(command, "commands", {})
        return [p for name in inner for p in paths(inner[name], f"{words} {name}")] or [words]

    listed = re.findall(r"^\| `(rollq[ a-z]*[a-z])[ `]", (DOCS / "commands.md").read_text(), re.M)
    assert sorted(listed) == sorted(paths(typer.main.get_command(app), "rollq"))


def test_the_messages_that_troubleshooting_quotes_are_in_the_code():
    code = source_code()
    quoted = re.findall(r"^\| `([^`/]+ [^`]+)` \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    # Less the parts that are filled in.
    parts = [re.sub(r"node 1| update$", "", message) for message in quoted]
    assert len(parts) > 8
    assert [part for part in parts if part not in code] == []


def test_the_job_files_that_ship_load():
    files = [*DOCS.glob("*.yaml"), *ROOT.glob("rollq/examples/*/job.yaml")]
    names = {"gsm8k", "arithmetic", "calculator", "sentiment-ppo", "sentiment-dpo"}
    assert {load_job(file).name for file in files} == names


def test_the_keys_and_metrics_that_others_are_mapped_to_exist():
    sections = [
        "lora={}",
        "environment={class: 'a:b'}",
        "rewards.0={type: python, function: 'a:b'}",
    ]
    job = load_job(DOCS / "gsm8k.yaml", sections)
    known = {key for name, part in job for key in (name, *_keys(name, part))}
    known |= {name for table in metric_tables().values() for name in table}
    cells = re.findall(r"^\| (`.*?)[|:]", (DOCS / "switching.md").read_text(), re.MULTILINE)
    named = set(re.findall("`(.*?)`", "".join(cells)))
    assert len(named) > 50
    assert named - known == set()


def _keys(name, part):
    if name == "rewards":
        return _keys("rewards.0", part[0])
    return [f"{name}.{key}" for key in part.fields_by_key()] if isinstance(part, Section) else []


def test_every_key_and_metric_is_documented():
    text = manual()
    sections = [s for field in Job.model_fields.values() for s in sections_in(field.annotation)]
    names = {key for section in sections for key in section.fields_by_key()}
    names |= {name for table in metric_tables().values() for name in table}
    assert not {name for name in names if f"`{name}`" not in text}
