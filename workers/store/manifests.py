"""Makes and checks the checksums of a folder."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, cast

import xxhash

from rollq.pipeline.system.parallel import in_parallel
from rollq.workers.plan.records import Manifest


class Damage(NamedTuple):
    """A file that is not what its manifest says."""

    name: str
    problem: str


def manifest_of(path: str, folder: Path) -> Manifest:
    """Makes the manifest of a folder on this disk, whose place in the job's store is `path`."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    names = [file.relative_to(folder).as_posix() for file in files]
    checksums = in_parallel(checksum_of, files)
    return Manifest(folder=path, files=dict(zip(names, checksums, strict=True)))


def find_damage(manifest: Manifest, folder: Path) -> Damage | None:
    """Finds the first file in the folder that is missing or differs from the manifest."""
    checksums = in_parallel(checksum_of, [folder / name for name in manifest.files])
    for (name, expected), checksum in zip(manifest.files.items(), checksums, strict=True):
        if checksum != expected:
            return Damage(name, "corrupt: its checksum differs" if checksum else "missing")
    return None


def size_of(folder: Path) -> int:
    """Adds up the bytes of all files in a folder."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def checksum_of(file: Path) -> str:
    """Hashes a file. The checksum of a missing file is empty."""
    try:
        with file.open("rb") as stream:
            return str(hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128)).hexdigest())
    except (FileNotFoundError, IsADirectoryError):
        return ""
