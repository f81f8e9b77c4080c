"""The example jobs that ship in the package, one folder each."""

from pathlib import Path

from rollq.schemas.errors import InputError, suggest
from rollq.schemas.json_schema import MODELINE, SCHEMA_FILE, job_schema

PREFIX = "example:"


def job_file(job: str | Path) -> Path:
    """Returns the file that a command's JOB argument names: a path, or `example:NAME`."""
    if isinstance(job, str) and job.startswith(PREFIX):
        return _folder(job) / "job.yaml"
    return Path(job).expanduser()


def copy_example(example: str, target: Path) -> Path:
    """Copies an example and the schema for editors into a folder, and returns the new job file."""
    files = [file for file in _folder(example).iterdir() if file.is_file()]
    for name in (*(file.name for file in files), SCHEMA_FILE):
        if (target / name).exists():
            raise InputError(f"{target / name} already exists. Choose another folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        for file in files:
            first_line = MODELINE.encode() if file.name == "job.yaml" else b""
            (target / file.name).write_bytes(first_line + file.read_bytes())
        (target / SCHEMA_FILE).write_text(job_schema(), encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write to {target}: {error.strerror}. Choose another folder."
        ) from None
    return target / "job.yaml"


def _folder(example: str) -> Path:
    """Returns the folder of the example `NAME` or `example:NAME`."""
    folders = {file.parent.name: file.parent for file in Path(__file__).parent.glob("*/job.yaml")}
    name = example.removeprefix(PREFIX)
    if name not in folders:
        raise InputError(f"there is no example '{name}'. {suggest(name, folders)}")
    return folders[name]
