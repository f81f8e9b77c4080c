"""The database in ROLLQ_HOME outlives an upgrade of MLflow."""

import contextlib
import sqlite3

import pytest
import sqlalchemy
from alembic import command
from mlflow.store.db.utils import _get_alembic_config, _get_latest_schema_revision

from rollq.schemas.errors import RollqError
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect, create_local_database


def ask(database, statement):
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def database(own_home):
    """A database with an experiment, which another version of MLflow was the last to use."""
    file = own_home / "mlflow/mlflow.db"
    ask(file, "INSERT INTO experiments (name, lifecycle_stage) VALUES ('old', 'active')")
    ask(file, "PRAGMA user_version = 0")
    return file


def test_an_older_database_is_migrated_with_a_backup(database):
    url = f"sqlite:///{database}"
    config = _get_alembic_config(url)
    with sqlalchemy.create_engine(url).begin() as connection:
        config.attributes["connection"] = connection
        command.downgrade(config, "-1")
    revision = "SELECT version_num FROM alembic_version"
    old = ask(database, revision)
    assert old != [(_get_latest_schema_revision(),)]

    assert connect(Settings.from_environment()).get_experiment_by_name("old")
    assert ask(database, revision) == [(_get_latest_schema_revision(),)]
    (backup,) = database.parent.glob("*.backup")
    assert ask(backup, revision) == old
    assert ("old",) in ask(backup, "SELECT name FROM experiments")


def test_an_upgrade_that_changes_no_table_leaves_no_backup(database):
    create_local_database(Settings.from_environment())
    assert [file.name for file in database.parent.glob("*.db*")] == ["mlflow.db"]


def test_a_newer_database_is_left_as_it_is_and_the_error_names_the_fix(database):
    ask(database, "UPDATE alembic_version SET version_num = 'future'")
    before = database.read_bytes()
    with pytest.raises(RollqError, match=r"'future'.*Install the MLflow that wrote it"):
        connect(Settings.from_environment())
    assert database.read_bytes() == before
