"""Starts the MLflow UI that the link of a `rollq run` leads to."""

import atexit
import contextlib
from typing import NamedTuple

from rollq.api.following.notebook import in_notebook
from rollq.local.stack import Stack
from rollq.schemas.errors import RollqError
from rollq.workers.settings import Settings


class LocalUi(NamedTuple):
    """A UI that has been started, and the stack that stops it."""

    url: str
    stack: Stack
    outlives_the_run: bool = False

    def can_be_linked(self) -> bool:
        """Tells whether it answers, or will although the run may end first. Raises if it died."""
        return self.stack.ui_is_up() or self.outlives_the_run


_of_this_kernel: dict[Settings, LocalUi] = {}


def start_ui_for_run(settings: Settings, stack: Stack) -> LocalUi:
    """Starts a UI in the run's stack. A notebook has one for good, as its links stay in view."""
    if not in_notebook():
        return LocalUi(stack.start_ui(), stack)
    earlier = _of_this_kernel.get(settings)
    if earlier:
        with contextlib.suppress(RollqError):
            earlier.stack.ui_is_up()  # Raises if it has stopped.
            return earlier
        earlier.stack.close()
    own_stack = Stack(settings)
    atexit.register(own_stack.close)
    ui = _of_this_kernel[settings] = LocalUi(own_stack.start_ui(), own_stack, outlives_the_run=True)
    return ui
