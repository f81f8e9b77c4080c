"""Every key, metric, column, command, argument and option has help that stands alone."""

import re

import pytest
import typer

from ops.surface import ALL_COLUMNS
from rollq.cli import app
from rollq.schemas import metrics
from rollq.schemas.job import Job
from rollq.schemas.job_errors import sections_in
from rollq.schemas.rollouts import COLUMNS

# Openings that only make sense after the help of a neighbour, or that never name their subject.
LEANS_ON_A_NEIGHBOUR = re.compile(
    r"(Likewise|The same|Those|Or|Of|It|Its|Such as|By default)\b|.*\b(of the same|likewise)\."
)


def help_of_keys(section=Job, prefix=""):
    for key, field in section.fields_by_key().items():
        yield f"{prefix}{key} in {section.__name__}", field.description
        for inner in sections_in(field.annotation):
            yield from help_of_keys(inner, f"{prefix}{key}.")


def help_of_commands(command=None, name="rollq"):
    command = command or typer.main.get_command(app)
    yield name, command.help
    for parameter in command.params:
        yield f"{name} {parameter.opts[0]}", parameter.help
    for word, inner in getattr(command, "commands", {}).items():
        yield from help_of_commands(inner, f"{name} {word}")


def help_of_metrics():
    for name, table in vars(metrics).items():
        if name.isupper() and isinstance(table, dict):
            yield from table.items()


def stands_alone(text):
    return bool(text) and len(text.split()) >= 4 and not LEANS_ON_A_NEIGHBOUR.match(text)


@pytest.mark.parametrize(
    "find_help",
    [help_of_keys, help_of_commands, help_of_metrics, COLUMNS.items],
    ids=["keys", "commands", "metrics", "columns"],
)
def test_everything_has_help_that_stands_alone(find_help):
    texts = dict(find_help())
    assert len(texts) > 20
    assert {name: text for name, text in texts.items() if not stands_alone(text)} == {}


@pytest.mark.parametrize(
    "text", [None, "Likewise.", "Those of the evaluation.", "Sample std of the same."]
)
def test_help_that_is_missing_or_leans_on_a_neighbour_is_noticed(text):
    assert not stands_alone(text)


def test_the_columns_that_have_help_are_those_that_jobs_have():
    assert set(COLUMNS) == set(ALL_COLUMNS)
