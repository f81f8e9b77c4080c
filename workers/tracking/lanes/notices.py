"""Sends a job's notices to its webhook, in order."""

from rollq.workers.plan.outbox import notices
from rollq.workers.tracking.turn import Turn
from rollq.workers.tracking.webhook import Refused, Unreachable, post


def send_notices(turn: Turn) -> None:
    """Sends what is new. A notice that fails is tried again later, or is given up."""
    turn.mark(notices.collect)
    state = turn.read()
    webhook = state.tracking.webhook
    assert webhook
    for notice in webhook.unsent:
        try:
            post(webhook.url_env, state, notice)
        except Refused as error:
            turn.mark(notices.mark_refused, notice.id, str(error))
        except Unreachable as error:
            turn.mark(notices.mark_failed, str(error), turn.patience)
            if turn.read().tracking.has_error:
                raise
            return
        else:
            turn.mark(notices.mark_sent, notice.id)
