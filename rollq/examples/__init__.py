"""The example jobs that ship in the package, one folder each."""

from pathlib import Path

from rollq.schemas.errors import InputError, suggest
from rollq.schemas.json_schema import MODELINE, SCHEMA_FILE, job_schema

PREFIX = "example:"
# Each example has one file that ends in one of these.
MAIN_FILES = ("job.yaml", ".ipynb")


def job_file(job: str | Path) -> Path:
    """Returns the file that a command's JOB argument names: a path, or `example:NAME`."""
    if isinstance(job, str) and job.startswith(PREFIX):
        file = _folder(job) / "job.yaml"
        if not file.exists():
            name = file.parent.name
            raise InputError(f"{job} is for Jupyter. `rollq init {name} DIR` copies it.")
        return file
    return Path(job).expanduser()


def copy_example(example: str, target: Path) -> Path:
    """Copies an example into a folder, and returns its new job file or notebook."""
    sources = [file for file in _folder(example).iterdir() if file.is_file()]
    contents = {file.name: file.read_bytes() for file in sources}
    if "job.yaml" in contents:
        # With these an editor completes and checks the job's keys.
        contents["job.yaml"] = MODELINE.encode() + contents["job.yaml"]
        contents[SCHEMA_FILE] = job_schema().encode()
    for name in contents:
        if (target / name).exists():
            raise InputError(f"{target / name} already exists. Choose another folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (target / name).write_bytes(content)
    except OSError as error:
        raise InputError(
            f"cannot write to {target}: {error.strerror}. Choose another folder."
        ) from None
    return target / next(name for name in contents if name.endswith(MAIN_FILES))


def _folder(example: str) -> Path:
    """Returns the folder of the example `NAME` or `example:NAME`."""
    files = [file for file in Path(__file__).parent.glob("*/*") if file.name.endswith(MAIN_FILES)]
    folders = {file.parent.name: file.parent for file in files}
    name = example.removeprefix(PREFIX)
    if name not in folders:
        raise InputError(f"there is no example '{name}'. {suggest(name, folders)}")
    return folders[name]
