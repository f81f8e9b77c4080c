"""A thread that repeats a chore until it is stopped."""

import logging
import threading
from collections.abc import Callable

from rollq.schemas.errors import RollqError

logger = logging.getLogger(__name__)


class Repeating:
    def __init__(self, chore: Callable[[], object], seconds: float) -> None:
        self._chore, self._seconds = chore, seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def stop(self, wait_seconds: float | None = None) -> None:
        self._stopped.set()
        self._thread.join(wait_seconds)

    def _repeat(self) -> None:
        while not self._stopped.is_set():
            try:
                self._chore()
            except RollqError as error:
                logger.warning("%s", error)
            except Exception:
                logger.exception("A background chore failed, and will run again.")
            self._stopped.wait(self._seconds)
