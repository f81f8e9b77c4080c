"""The promise that a program written against a release keeps working, and the guard of it."""

import abc
import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
import typer

from ops import surface
from rollq.schemas.json_schema import job_schema


@pytest.fixture(scope="module")
def current():
    return surface.current_entries()


def test_nothing_that_is_listed_is_lost(current):
    lost = surface.lost_entries(surface.read_listing(), current)
    assert not lost, (
        "Programs may rely on these entries of tests/released/surface.txt. Keep them working, "
        "beside whatever replaces them:\n" + "\n".join(lost)
    )


def test_everything_public_is_listed(current):
    unlisted = sorted(current - surface.read_listing())
    assert not unlisted, (
        "If these are meant to be public, run `make docs` (or `python ops/surface.py`) and commit "
        "tests/released/surface.txt:\n" + "\n".join(unlisted)
    )


def test_the_listing_is_sorted_and_names_no_internal_module():
    lines = surface.LISTING.read_text(encoding="utf-8").splitlines()
    assert lines == sorted(set(lines))
    assert [line for line in lines if "rollq." in line or " at 0x" in line] == []


def test_every_command_with_json_has_its_keys_listed(current):
    flag = " --json takes no value"
    with_flag = {entry.removesuffix(flag) for entry in current if entry.endswith(flag)}
    with_keys = {entry.partition(":")[0] for entry in current if entry.startswith("json ")}
    expected = {command.replace("command", "json", 1) for command in with_flag}
    assert with_keys == expected, "add the command's output to `json_entries` in ops/surface.py"


def test_every_variable_in_the_source_is_among_the_settings(current):
    root = Path(__file__).parents[2]
    for folder in ("rollq", "workers", "pipeline", "schemas"):
        for file in (root / folder).rglob("*.py"):
            assert set(surface.variable_entries(file.read_text(encoding="utf-8"))) <= current, file


def test_updating_the_listing_only_adds(tmp_path):
    listing = tmp_path / "surface.txt"
    listing.write_text("example gone\nexample kept\n")
    surface.add_to_listing({"example kept", "example added"}, listing)
    assert listing.read_text() == "example added\nexample gone\nexample kept\n"


def lost_between(before, after):
    return surface.lost_entries(set(before), set(after))


def assert_loses(lost, entry):
    """Checks that a change loses this entry, or none at all if `entry` is None."""
    if entry is None:
        assert lost == []
    else:
        assert entry in lost


@pytest.mark.parametrize(
    ("changed", "entry"),
    [
        (lambda job, steps=1, more=0, *, out=None, force=False: None, None),
        (lambda job=None, steps=1, out=None: None, None),
        (lambda job, steps=1: None, "python f(out) may be given by name"),
        (lambda file, steps=1, *, out=None: None, "python f(job) may be given by name"),
        (lambda job, more=0, steps=1, *, out=None: None, "python f(steps) is at position 2"),
        (lambda job, *, steps=1, out=None: None, "python f(steps) is at position 2"),
        (lambda job, steps=2, *, out=None: None, "python f(steps) defaults to 1"),
        (lambda job, steps=1, *, out=None, force: None, "python f requires only: job"),
    ],
    ids=["added", "relaxed", "removed", "renamed", "moved", "keyword", "default", "required"],
)
def test_a_change_of_a_signature_loses_an_entry_if_it_breaks_callers(changed, entry):
    before = surface.python_entries({"f": lambda job, steps=1, *, out=None: None})
    assert_loses(lost_between(before, surface.python_entries({"f": changed})), entry)


class Released(ValueError, abc.ABC):
    def __init__(self):
        self.count = 0

    def reset(self): ...


class Extended(Released):
    def more(self): ...


class Demanding(Released):
    @abc.abstractmethod
    def more(self): ...


class Emptied(Exception):
    def __init__(self):
        self._count = 0


@pytest.mark.parametrize(
    ("changed", "entry"),
    [
        (Extended, None),
        (Demanding, "python C subclass requires only: nothing"),
        (Emptied, "python C.count is an attribute"),
        (Emptied, "python C.reset is a method"),
        (Emptied, "python C is a subclass of ValueError"),
    ],
)
def test_a_change_of_a_class_loses_an_entry_if_it_breaks_its_users(changed, entry):
    before = surface.python_entries({"C": Released})
    assert_loses(lost_between(before, surface.python_entries({"C": changed})), entry)


def released(job: str, folder: str, wait: bool = False): ...
def with_an_option(job: str, folder: str, wait: bool = False, steps: int = 1): ...
def swapped(folder: str, job: str, wait: bool = False): ...
def with_a_value(job: str, folder: str, wait: int = 0): ...
def demanding(job: str, folder: str, out: Annotated[str, typer.Option()], wait: bool = False): ...


def entries_of_command(function):
    app = typer.Typer()
    app.command()(function)
    return surface.command_entries(typer.main.get_command(app), "c")


@pytest.mark.parametrize(
    ("changed", "entry"),
    [
        (with_an_option, None),
        (swapped, "command c argument 1 is JOB"),
        (with_a_value, "command c --wait takes no value"),
        (demanding, "command c requires only: argument 1, argument 2"),
    ],
)
def test_a_change_of_a_command_loses_an_entry_if_it_breaks_scripts(changed, entry):
    assert_loses(lost_between(entries_of_command(released), entries_of_command(changed)), entry)


@pytest.mark.parametrize(
    ("section", "change", "entry"),
    [
        ("TrainConfig", lambda s: s["properties"].update(more={"type": "integer"}), None),
        ("TrainConfig", lambda s: s["properties"]["schedule"]["enum"].append("more"), None),
        ("TrainConfig", lambda s: s["properties"]["steps"].update(type="number"), None),
        ("JudgeReward", lambda s: s["required"].remove("model"), None),
        ("TrainConfig", lambda s: s["properties"].pop("steps"), "job train.steps accepts integer"),
        ("TrainConfig", lambda s: s.update(required=["steps"]), "job train requires only: nothing"),
        (
            "TrainConfig",
            lambda s: s["properties"]["schedule"]["enum"].remove("cosine"),
            "job train.schedule may be cosine",
        ),
        (
            "GrpoConfig",
            lambda s: s["properties"]["type"]["enum"].remove("dapo"),
            "job algorithm(type=dapo).beta accepts number",
        ),
        (
            "ExactReward",
            lambda s: s["properties"].pop("weight"),
            "job rewards[](type=exact).weight accepts number",
        ),
    ],
)
def test_a_change_of_a_section_loses_an_entry_if_it_breaks_job_files(section, change, entry):
    schema = json.loads(job_schema())
    before = set(surface.job_entries(schema))
    change(schema["$defs"][section])
    assert_loses(lost_between(before, surface.job_entries(schema)), entry)


def test_a_nested_key_or_a_value_that_leaves_the_json_is_lost():
    def entries_with(*fields):
        trial = dataclasses.make_dataclass("Trial", fields)
        result = dataclasses.make_dataclass("Result", [("trials", list[trial] | None)])
        return surface.output_entries("json c: ", result)

    before = entries_with(("score", float), ("state", Literal["done", "failed"]))
    after = entries_with(("value", float), ("state", Literal["done"]))
    expected = ["json c: .trials[].score", "json c: .trials[].state may be failed"]
    assert lost_between(before, after) == expected
