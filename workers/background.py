"""A thread that repeats a chore until it is stopped."""

import logging
import threading
from collections.abc import Callable

from rollq.schemas.errors import RollqError

logger = logging.getLogger(__name__)


class Repeating:
    """A thread that starts at once, and runs a chore with a wait of `seconds` after each run.

    An error in the chore is logged, and does not end the thread.
    """

    def __init__(self, chore: Callable[[], object], seconds: float) -> None:
        self._chore = chore
        self._seconds = seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def stop(self, wait_seconds: float | None = None) -> None:
        """Ends the thread, and waits for a run that is under way, by default for ever."""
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
