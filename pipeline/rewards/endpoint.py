"""Posts JSON to a reward's server, and tries again when that may help."""

import contextlib
import email.utils
import json
import math
import os
import time
from typing import Any

import httpx
import tenacity

from rollq.schemas.errors import RollqError, ServiceAway
from rollq.schemas.redaction import MASK
from rollq.schemas.sections.rewards import RemoteReward

# Waits 0.5 s after the first try, and twice as long after each further one, up to 30 s.
BACK_OFF = tenacity.wait_exponential(multiplier=0.5, max=30.0)
MAX_RETRY_AFTER_SECONDS = 300.0
MAX_REPLY_BYTES = 2**24
RETRIED_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, 529}
# These say nothing against the request itself.
UNAVAILABLE_STATUSES = {401, 403, 404, 405, 429, 502, 503, 529}
# With these a server says that it is starting or overloaded.
AWAY_STATUSES = {503, 529}


class RequestFailed(Exception):
    """A request that failed. Another may succeed."""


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
    """The URL of a reward's server. It may be used from several threads."""

    def __init__(self, url: str, reward: RemoteReward) -> None:
        self._url = url
        self._reward = reward
        self._key = _read_key(reward.api_key_env) if reward.api_key_env else None
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=reward.timeout_seconds,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )
        # Set by a Retry-After, for every thread.
        self._not_before = 0.0
        # Until a request succeeds again, none is retried: a dead server must not cost hours.
        self._is_down = False

    def post(self, body: object) -> Any:
        """Posts JSON, and returns the reply's.

        When the tries are used up, it raises ServiceAway if no server is there, else RequestFailed.
        """
        tries = 1 if self._is_down else 1 + self._reward.retries
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_WorthRetrying),
            stop=tenacity.stop_after_attempt(tries),
            wait=_back_off_unless_told,
            sleep=time.sleep,
            reraise=True,
        )
        try:
            text = retrying(self._try_once, body)
        except _WorthRetrying as last_try:
            self._is_down = last_try.retry_after is None
            if isinstance(last_try.failure, _Away) and self._reward.max_failed_fraction < 1:
                cause = str(last_try.failure).rstrip(".")
                raise ServiceAway(
                    f"its server at {httpx.URL(self._url).netloc.decode()} is away ({cause}). "
                    "Start it, or check the address."
                ) from None
            raise last_try.failure from None
        self._is_down = False
        return self._parse(text)

    def _try_once(self, body: object) -> str:
        """Makes one request, and returns the text of a successful reply."""
        self._wait_for_turn()
        try:
            status, retry_after, text = self._send(body)
        except httpx.HTTPError as error:
            cannot_connect = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            kind = _Away if cannot_connect else RequestFailed
            raise _WorthRetrying(kind(self._masked(f"{type(error).__name__}: {error}"))) from None
        if 200 <= status < 300:
            return text
        kind = Unavailable if status in UNAVAILABLE_STATUSES else RequestFailed
        if status in AWAY_STATUSES:
            kind = _Away
        on_one_line = " ".join(self._masked(text).split())
        failure = kind(f"HTTP {status}: {on_one_line[:300]}")
        if status not in RETRIED_STATUSES:
            raise failure
        if retry_after is not None:
            self._not_before = max(self._not_before, time.monotonic() + retry_after)
        raise _WorthRetrying(failure, retry_after)

    def _wait_for_turn(self) -> None:
        """Sleeps until the server's Retry-After has passed, which another thread may put off."""
        while (seconds := self._not_before - time.monotonic()) > 0:
            if seconds > MAX_RETRY_AFTER_SECONDS:
                raise Unavailable(f"the server asks to be left alone for {seconds:.0f} s")
            time.sleep(seconds)

    def _send(self, body: object) -> tuple[int, float | None, str]:
        """Sends a request, and returns the reply's status, Retry-After in seconds, and text."""
        deadline = time.monotonic() + self._reward.timeout_seconds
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


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key or not key.isascii():
        raise RollqError(f"{variable} holds no key. Set it on each worker that serves reward.")
    return key


def _back_off_unless_told(state: tenacity.RetryCallState) -> float:
    """Returns the seconds to back off: none after a Retry-After, which `_wait_for_turn` obeys."""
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
