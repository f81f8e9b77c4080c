"""Keeps the addresses of the MLflow UIs that this machine serves, for other commands to link to."""

import contextlib
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from rollq.workers.lifecycle.owners import is_gone
from rollq.workers.plan.state import Owner
from rollq.workers.settings import Settings


def ui_address(port: int) -> str:
    return f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def announcing_ui(settings: Settings, port: int, pid: int) -> Iterator[None]:
    """Lets `served_ui` find the UI that has just been started as that process, during the block."""
    note = _folder(settings) / str(port)
    process = Owner(host=socket.gethostname(), pid=pid, created=time.time())
    # Without the note there are only fewer links.
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(process.model_dump_json(), encoding="utf-8")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            note.unlink()


def served_ui(settings: Settings) -> str | None:
    """Returns the address of a UI that is running or starting, if there is one.

    It is the oldest, which is likely that of `rollq up` and the last to stop.
    """
    ports_by_start = {}
    for note in _folder(settings).glob("*"):
        with contextlib.suppress(OSError, ValueError):
            process = Owner.model_validate_json(note.read_bytes())
            if not is_gone(process):
                ports_by_start[process.created] = int(note.name)
    return ui_address(ports_by_start[min(ports_by_start)]) if ports_by_start else None


def _folder(settings: Settings) -> Path:
    # Several machines may share a home folder.
    return settings.home / "ui" / socket.gethostname()
