"""Makes and checks the checksums of a folder."""

import hashlib
from pathlib import Path
from typing import Any, cast

import xxhash

from rollq.pipeline.system.parallel import in_parallel
from rollq.workers.plan.state import Manifest


def manifest_of(path: str, folder: Path) -> Manifest:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    names = [file.relative_to(folder).as_posix() for file in files]
    return Manifest(folder=path, files=dict(zip(names, in_parallel(_checksum, files), strict=True)))


def find_damage(manifest: Manifest, folder: Path) -> tuple[str, str] | None:
    """The first file that is not what the manifest says, and what is wrong with it."""
    found = in_parallel(_checksum, [folder / name for name in manifest.files])
    for (name, expected), checksum in zip(manifest.files.items(), found, strict=True):
        if checksum != expected:
            return name, "corrupt: its checksum differs" if checksum else "missing"
    return None


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _checksum(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return str(hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128)).hexdigest())
    except (FileNotFoundError, IsADirectoryError):
        return ""
