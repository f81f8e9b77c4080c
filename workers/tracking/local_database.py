"""Creates the SQLite database in ROLLQ_HOME, and migrates it when MLflow is upgraded."""

import contextlib
import logging
import sqlite3
import zlib
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from rollq.schemas.errors import RollqError, describe

logger = logging.getLogger(__name__)

PARTIAL_DATABASE = "partial.db"


def prepare_database(database: Path) -> None:
    """Makes sure that the database exists, and has the tables that the installed MLflow expects."""
    folder = database.parent
    folder.mkdir(parents=True, exist_ok=True)
    version = metadata.version("mlflow")
    # Kept in the database, so that only the first use after an upgrade imports the migrations.
    stamp = zlib.crc32(version.encode()) >> 1
    # Two processes that create the tables at once both crash.
    with FileLock(folder / "create.lock"):
        if database.exists() and _ask(database, "PRAGMA user_version") == stamp:
            return
        # Under another name, as a process that is killed here leaves it half migrated.
        partial = folder / PARTIAL_DATABASE
        for leftover in folder.glob(f"{PARTIAL_DATABASE}*"):
            leftover.unlink()
        if database.exists():
            _upgrade(database, partial, version)
        else:
            _migrate(partial)
            partial.rename(database)
        _ask(database, f"PRAGMA user_version = {stamp}")


def _upgrade(database: Path, partial: Path, version: str) -> None:
    """Migrates a copy. If that changed its schema, it replaces the database, after a backup."""
    try:
        _copy(database, partial)
        _migrate(partial)
        old_revision = _revision(database)
        if _revision(partial) != old_revision:
            backup = database.with_name(f"{database.name}.{old_revision}.backup")
            _copy(database, backup)
            _copy(partial, database)
            logger.warning("Migrated %s to MLflow %s. Its backup is %s.", database, version, backup)
    except Exception as error:
        raise RollqError(
            f"MLflow {version} cannot migrate {database}, which is unchanged: {describe(error)}. "
            "Install the MLflow that wrote it, or move it away and fill a new one with "
            "`rollq sync ID`."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _migrate(database: Path) -> None:
    """Runs `mlflow db upgrade`, which also creates the tables of an empty database."""
    import mlflow.db

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    mlflow.db.upgrade.main([f"sqlite:///{database}"], standalone_mode=False)


def _copy(source: Path, target: Path) -> None:
    """Copies a database in one transaction, so that no other process sees half of it."""
    with (
        contextlib.closing(sqlite3.connect(source)) as reading,
        contextlib.closing(sqlite3.connect(target)) as writing,
    ):
        reading.backup(writing)


def _revision(database: Path) -> object:
    return _ask(database, "SELECT version_num FROM alembic_version")


def _ask(database: Path, statement: str) -> object:
    """Runs a statement, and returns the first value of its result, if there is one."""
    with contextlib.closing(sqlite3.connect(database)) as connection:
        row = connection.execute(statement).fetchone()
    return row[0] if row else None
