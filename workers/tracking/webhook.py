"""Posts a notice to a job's webhook, whose URL is a secret."""

import html
import logging
import os
import re
import socket

import httpx

from rollq.schemas.errors import InputError, RollqError, describe, printable
from rollq.schemas.job import Job
from rollq.schemas.redaction import MASK, MIN_LENGTH, redact
from rollq.workers.plan.outbox.tracking import Notice
from rollq.workers.plan.state import JobState
from rollq.workers.tracking.mlflow_errors import is_passing

TIMEOUT_SECONDS = 10
MAX_REPLY_BYTES = 4096
MAX_SHOWN_LENGTH = 300
HEADLINES = {
    "succeeded": "succeeded",
    "failed": "failed",
    "cancelled": "was cancelled",
    "paused": "is paused",
    "warning": "has a warning",
}


class Refused(RollqError):
    """The webhook refused a notice, and would do so again."""


class Unreachable(RollqError):
    """A notice did not get through, and may on another try or from another worker."""


def check_webhook(job: Job) -> None:
    """Checks that the URL of a job's webhook is set, for a job that runs on this machine."""
    if job.notify:
        try:
            _read_url(job.notify.url_env)
        except Unreachable as error:
            raise InputError(f"notify.url_env: {error}") from None


def post(url_env: str, state: JobState, notice: Notice) -> None:
    """Posts a notice to the URL in that variable. No error that it raises shows the URL."""
    url = _read_url(url_env)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs every URL at INFO.
    body = _body(state, notice, url)
    try:
        with httpx.stream("POST", url, json=body, timeout=TIMEOUT_SECONDS) as response:
            if response.is_success:
                return
            reply = next(response.iter_bytes(MAX_REPLY_BYTES), b"").decode(errors="replace")
    except Exception as error:
        cause = _without_url(describe(error), url)
        raise Unreachable(f"the webhook in {url_env} does not answer ({cause}).") from None
    status = response.status_code
    answer = f"the webhook in {url_env} answered {status} ({_without_url(reply, url)})."
    if is_passing(status):
        raise Unreachable(answer)
    raise Refused(f"{answer} Check its URL.")


def _read_url(url_env: str) -> str:
    url = os.environ.get(url_env, "").strip()
    if not re.fullmatch(r"https?://\S+", url):
        problem = "is no http or https URL" if url else "is not set"
        raise Unreachable(
            f"{url_env} {problem} on {socket.gethostname()}. Set it to the webhook's URL."
        )
    return url


def _body(state: JobState, notice: Notice, url: str) -> dict[str, object]:
    """Makes the JSON: `text` for a chat to show, and the same in fields for a program."""
    text = f"rollq: {state.id} {HEADLINES[notice.event]}, at step {notice.step} of {state.steps}."
    message = printable(redact(notice.message.replace(url, MASK))) if notice.message else None
    if message:
        # Escaped and in a code block, so that a chat finds no link, markup or mention in it.
        quoted = html.escape(message, quote=False).replace("```", "'''")
        text += f"\n```\n{quoted}\n```"
    return {
        "text": text,
        "id": notice.id,
        "event": notice.event,
        "job": state.id,
        "name": printable(state.name),
        "step": notice.step,
        "steps": state.steps,
        "message": message,
    }


def _without_url(text: str, url: str) -> str:
    """Shortens a reply or an error to a line, and masks each part of the URL that it repeats."""
    parts = [part for part in re.split(r"[/?&=:@#]", url) if len(part) >= MIN_LENGTH]
    for secret in sorted([url, *parts], key=len, reverse=True):
        text = text.replace(secret, MASK)
    return " ".join(text.split())[:MAX_SHOWN_LENGTH]
