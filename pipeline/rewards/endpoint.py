"""Posts JSON to a reward's server, and tries again when that may help."""

import contextlib
import email.utils
import json
import math
import os
import time
from typing import Any

import httpx

from rollq.schemas.errors import RollqError
from rollq.schemas.redaction import MASK
from rollq.schemas.sections.rewards import RemoteReward

FIRST_WAIT_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
MAX_RETRY_AFTER_SECONDS = 300.0
MAX_REPLY_BYTES = 2**24
RETRIED = {408, 409, 425, 429, 500, 502, 503, 504, 529}
# These say nothing against the request itself.
UNAVAILABLE = {401, 403, 404, 405, 429, 502, 503, 529}


class RequestFailed(Exception):
    """Another request may succeed."""


class Unavailable(RequestFailed):
    """Any other request would have failed too."""


class Endpoint:
    """May be used from several threads."""

    def __init__(self, url: str, reward: RemoteReward) -> None:
        self._url, self._reward = url, reward
        self._key = os.environ.get(reward.api_key_env, "").strip() if reward.api_key_env else None
        if self._key == "" or not (self._key or "k").isascii():
            raise RollqError(
                f"{reward.api_key_env} holds no key. Set it on each worker that serves reward."
            )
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
        tries = 1 if self._is_down else 1 + self._reward.retries
        for attempt in range(tries):
            self._wait_for_turn()
            try:
                status, retry_after, text = self._send(body)
            except httpx.HTTPError as error:
                kind = (
                    Unavailable
                    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                    else RequestFailed
                )
                failure, retry_after = kind(self._masked(f"{type(error).__name__}: {error}")), None
            else:
                if 200 <= status < 300:
                    self._is_down = False
                    return self._parse(text)
                kind = Unavailable if status in UNAVAILABLE else RequestFailed
                failure = kind(f"HTTP {status}: {' '.join(self._masked(text).split())[:300]}")
                if status not in RETRIED:
                    raise failure
            if retry_after is not None:
                self._not_before = max(self._not_before, time.monotonic() + retry_after)
            elif attempt < tries - 1:
                time.sleep(min(MAX_BACKOFF_SECONDS, FIRST_WAIT_SECONDS * 2**attempt))
        self._is_down = retry_after is None
        raise failure

    def _wait_for_turn(self) -> None:
        while (seconds := self._not_before - time.monotonic()) > 0:
            if seconds > MAX_RETRY_AFTER_SECONDS:
                raise Unavailable(f"the server asks to be left alone for {seconds:.0f} s")
            time.sleep(seconds)

    def _send(self, body: object) -> tuple[int, float | None, str]:
        deadline, content = time.monotonic() + self._reward.timeout_seconds, bytearray()
        with self._client.stream("POST", self._url, json=body) as reply:
            # httpx's limit is on each read, which a trickle would never meet.
            for chunk in reply.iter_bytes():
                content += chunk
                if time.monotonic() > deadline or len(content) > MAX_REPLY_BYTES:
                    raise httpx.ReadTimeout("the reply does not end")
        retry_after = _seconds(reply.headers.get("Retry-After", ""))
        return reply.status_code, retry_after, content.decode(errors="replace")

    def _parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise RequestFailed(f"the reply is not JSON: {self._masked(text)[:200]}") from None

    def _masked(self, text: str) -> str:
        """Some servers quote a key that they refuse."""
        return text.replace(self._key, MASK) if self._key else text


def _seconds(retry_after: str) -> float | None:
    with contextlib.suppress(ValueError):
        return max(0.0, seconds) if math.isfinite(seconds := float(retry_after)) else None
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
