"""The example jobs that ship in the package, one folder each."""

import shutil
from pathlib import Path

from rollq.schemas.errors import InputError, suggest

PREFIX = "example:"


def job_file(job: str | Path) -> Path:
    """The file that a command's JOB argument names."""
    if isinstance(job, str) and job.startswith(PREFIX):
        return _folder(job) / "job.yaml"
    return Path(job).expanduser()


def copy_example(example: str, target: Path) -> Path:
    """Returns the copy's job file."""
    files = [file for file in _folder(example).iterdir() if file.is_file()]
    for file in files:
        if (target / file.name).exists():
            raise InputError(f"{target / file.name} already exists. Choose another folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, target / file.name)
    except OSError as error:
        raise InputError(
            f"cannot write to {target}: {error.strerror}. Choose another folder."
        ) from None
    return target / "job.yaml"


def _folder(example: str) -> Path:
    folders = {file.parent.name: file.parent for file in Path(__file__).parent.glob("*/job.yaml")}
    name = example.removeprefix(PREFIX)
    if name not in folders:
        raise InputError(f"there is no example '{name}'. {suggest(name, folders)}")
    return folders[name]
