"""Posts JSON to a reward's or a teacher's server, and tries again when that may help."""

import contextlib
import email.utils
import json
import math
import os
import re
import time
from typing import Any

import httpx
import tenacity

from rollq.pipeline.rewards.pace import Pace
from rollq.schemas.errors import RollqError, ServiceAway
from rollq.schemas.redaction import MASK
from rollq.schemas.sections.algorithms.teacher import TeacherServer
from rollq.schemas.sections.remote_rewards import RemoteReward

# Waits 0.5 s after the first try, and twice as long after each further one, up to 30 s.
BACK_OFF = tenacity.wait_exponential(multiplier=0.5, max=30.0)
MAX_RETRY_AFTER_SECONDS = 300.0
# A server that has been over its limit for this long has no rate that would suit it.
MAX_REFUSED_SECONDS = 150.0
TOO_MANY_REQUESTS = 429
MAX_REPLY_BYTES = 2**24
RETRIED_STATUSES = {408, 409, 425, 500, 502, 503, 504, 529}
# These say nothing against the request itself.
UNAVAILABLE_STATUSES = {401, 403, 404, 405, 502, 503, 529}
# With these a server says that it is starting or overloaded.
AWAY_STATUSES = {503, 529}


class RequestFailed(Exception):
    """A request that failed. Another may succeed."""

    # That of the server's reply, if there was one.
    status: int | None = None


class Refused(RequestFailed):
    """A request that the server finds wrong."""


class Unavailable(RequestFailed):
    """A request that failed as any other would have."""


class _Away(Unavailable):
    """A request that found no server ready to take it."""


class _WorthRetrying(Exception):
    """A failed try that may be repeated, with the seconds that the server asked to wait, if any."""

    def __init__(self, failure: RequestFailed, retry_after: float | None = None) -> None:
        self.failure = failure
        self.retry_after = retry_after


class Endpoint:
    """The URL of a server. It may be used from several threads."""

    def __init__(self, url: str, server: RemoteReward | TeacherServer) -> None:
        self._url = url
        self._host = httpx.URL(url).netloc.decode()
        self._server = server
        is_reward = isinstance(server, RemoteReward)
        # A reward that may fail on every rollout goes on without its server.
        self._waits_for_server = getattr(server, "max_failed_fraction", 0) < 1
        stage = "reward" if is_reward else "logprob"
        self._key = _read_key(server.api_key_env, stage) if server.api_key_env else None
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=server.timeout_seconds,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )
        self._pace = Pace()
        # Until a request succeeds again, none is retried: a dead server must not cost hours.
        self._is_down = False

    def post(self, body: object) -> Any:
        """Posts JSON, and returns the reply's.

        When the tries are used up, it raises ServiceAway if no server is there, else RequestFailed.
        """
        tries = 1 if self._is_down else 1 + self._server.retries
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_WorthRetrying),
            stop=tenacity.stop_after_attempt(tries),
            wait=_back_off_unless_told,
            sleep=time.sleep,
            reraise=True,
        )
        try:
            reply = retrying(self._try_once, body)
        except _WorthRetrying as last_try:
            self._is_down = last_try.retry_after is None
            if isinstance(last_try.failure, _Away) and self._waits_for_server:
                cause = str(last_try.failure).rstrip(".")
                raise ServiceAway(
                    f"its server at {self._host} is away ({cause}). Start it, or check the address."
                ) from None
            raise last_try.failure from None
        self._is_down = False
        return reply

    def _try_once(self, body: object) -> Any:
        """Makes one request that is within the server's rate, and returns its reply's JSON."""
        started_at = time.monotonic()
        while True:
            sent_at = self._pace.wait_for_turn(MAX_RETRY_AFTER_SECONDS)
            if sent_at is None:
                seconds = self._pace.seconds_barred
                raise Unavailable(f"the server asks to be left alone for {seconds:.0f} s")
            try:
                status, retry_after, text = self._send(body)
            except httpx.HTTPError as error:
                cannot_connect = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                kind = _Away if cannot_connect else RequestFailed
                cause = self._masked(f"{type(error).__name__}: {error}")
                raise _WorthRetrying(kind(cause)) from None
            reply = self._parse(text) if 200 <= status < 300 else None
            status = _status_within(reply) or status
            # OpenAI says 429 also of a request that is over the limit all by itself.
            if status != TOO_MANY_REQUESTS or "too large" in text:
                self._pace.note_answer(sent_at)
                if 200 <= status < 300:
                    return reply
                raise self._failure(status, retry_after, text)
            self._slow_down(started_at, sent_at, retry_after, text)

    def _slow_down(
        self, started_at: float, sent_at: float, retry_after: float | None, text: str
    ) -> None:
        """Notes a request that was over the server's limit, which costs it none of its tries."""
        if self._pace.seconds_refused > MAX_REFUSED_SECONDS:
            cause = self._describe(TOO_MANY_REQUESTS, text)
            took_others = self._pace.last_taken_at > started_at
            if took_others or not self._waits_for_server:
                raise Unavailable(cause)
            raise ServiceAway(
                f"its server at {self._host} has refused every request for "
                f"{MAX_REFUSED_SECONDS:.0f} s ({cause.rstrip('.')}). Check its quota."
            )
        self._pace.note_refusal(sent_at)
        if retry_after is not None:
            self._pace.bar(retry_after)

    def _failure(self, status: int, retry_after: float | None, text: str) -> Exception:
        """Returns the error for a reply with this status."""
        kind: type[RequestFailed] = Refused if status in (400, 422) else RequestFailed
        if status in UNAVAILABLE_STATUSES:
            kind = _Away if status in AWAY_STATUSES else Unavailable
        failure = kind(self._describe(status, text))
        failure.status = status
        if status not in RETRIED_STATUSES:
            return failure
        if retry_after is not None:
            self._pace.bar(retry_after)
        return _WorthRetrying(failure, retry_after)

    def _describe(self, status: int, text: str) -> str:
        on_one_line = " ".join(self._masked(text).split())
        return f"HTTP {status}: {on_one_line[:300]}"

    def _send(self, body: object) -> tuple[int, float | None, str]:
        """Sends a request, and returns the reply's status, Retry-After in seconds, and text."""
        deadline = time.monotonic() + self._server.timeout_seconds
        content = bytearray()
        with self._client.stream("POST", self._url, json=body) as reply:
            # httpx's limit is on each read, which a trickle would never meet.
            for chunk in reply.iter_bytes():
                content += chunk
                if time.monotonic() > deadline or len(content) > MAX_REPLY_BYTES:
                    raise httpx.ReadTimeout("the reply does not end")
        retry_after = _parse_retry_after(reply.headers.get("Retry-After", ""))
        return reply.status_code, retry_after, content.decode(errors="replace")

    def _parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise RequestFailed(f"the reply is not JSON: {self._masked(text)[:200]}") from None

    def _masked(self, text: str) -> str:
        """Hides the API key in a text, as some servers quote a key that they refuse."""
        return text.replace(self._key, MASK) if self._key else text


def _status_within(reply: Any) -> int | None:
    """Returns the status of an error that a gateway sent as the body of a successful reply."""
    if not isinstance(reply, dict) or reply.keys() & {"scores", "rewards"}:
        return None
    choices = reply.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else {}
    choice = choice if isinstance(choice, dict) else {}
    error = reply.get("error") or choice.get("error") or choice.get("finish_reason") == "error"
    if not error:
        return None
    code = str(error.get("code") if isinstance(error, dict) else "")
    if "rate_limit" in code:
        return TOO_MANY_REQUESTS
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 500


def _read_key(variable: str, stage: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key or not key.isascii():
        raise RollqError(f"{variable} holds no key. Set it on each worker that serves {stage}.")
    return key


def _back_off_unless_told(state: tenacity.RetryCallState) -> float:
    """Returns the seconds to back off: none after a Retry-After, which the pace obeys."""
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, _WorthRetrying) and error.retry_after is not None:
        return 0.0
    return BACK_OFF(state)


def _parse_retry_after(header: str) -> float | None:
    """Returns the seconds that a Retry-After header asks for, as a number or as a date."""
    with contextlib.suppress(ValueError):
        seconds = float(header)
        return max(0.0, seconds) if math.isfinite(seconds) else None
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(header)
        return max(0.0, date.timestamp() - time.time())
    return None
