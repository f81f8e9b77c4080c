"""Runs a program on a SandboxFusion server."""

import functools
import ssl
import time
from typing import Any

import httpx

from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.program import (
    MB,
    RUNNER_SOURCE,
    Limit,
    Program,
    Result,
    request_for,
    shell_status,
    wall_clock_limit,
)
from rollq.pipeline.system.sandbox.runner import OUT_OF_TIME_STATUS, READY
from rollq.schemas.errors import ServiceAway
from rollq.schemas.sections.sandbox import SandboxConfig

ROUTE = "/run_code"
SECONDS_BEFORE_RETRIES = (0.5, 2.0)
CONNECT_SECONDS = 10
# How much longer than the program's own limit a reply may take, on a server with a queue.
QUEUE_SECONDS = 120
# With these a server, or a proxy before it, says that it is starting or overloaded.
AWAY_STATUSES = {429, 502, 503}


def run_on_server(program: Program, config: SandboxConfig) -> Result:
    """Runs a program, and tries again if the server fails. Raises ServiceAway if none is there."""
    for seconds in SECONDS_BEFORE_RETRIES:
        try:
            return _try_once(program, config)
        except (SandboxFailure, ServiceAway):
            time.sleep(seconds)
    return _try_once(program, config)


def _try_once(program: Program, config: SandboxConfig) -> Result:
    # The runner sets the limits, as not every version of the server has them.
    body = {
        "language": "python",
        "code": RUNNER_SOURCE,
        "stdin": request_for(program, config),
        "run_timeout": wall_clock_limit(config),
    }
    reply = _post(body, config)
    try:
        return _result_of(reply.json(), config)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise SandboxFailure(
            f"the reply is not SandboxFusion's: {reply.text[:200]}. Check sandbox.url."
        ) from None


def _post(body: dict[str, Any], config: SandboxConfig) -> httpx.Response:
    url = str(config.url).rstrip("/").removesuffix(ROUTE) + ROUTE
    timeout = httpx.Timeout(body["run_timeout"] + QUEUE_SECONDS, connect=CONNECT_SECONDS)
    try:
        # A connection of its own, as the caller may be one of many forks.
        reply = httpx.post(url, json=body, timeout=timeout, verify=_certificates())
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise _away(url, f"{type(error).__name__}: {error}") from None
    except httpx.HTTPError as error:
        raise SandboxFailure(f"SandboxFusion gave no reply: {error!r}. See its log.") from None
    if reply.status_code in AWAY_STATUSES:
        raise _away(url, f"HTTP {reply.status_code}")
    if not reply.is_success:
        raise SandboxFailure(
            f"SandboxFusion answered HTTP {reply.status_code}: {reply.text[:200]}. Check "
            "sandbox.url, and see the server's log."
        )
    return reply


def _result_of(reply: dict[str, Any], config: SandboxConfig) -> Result:
    if reply["status"] == "SandboxError":
        # Its message may begin with all of the code.
        raise SandboxFailure(f"SandboxFusion failed: {reply['message'][-200:]}. See its log.")
    run = reply["run_result"]
    _, ready, stdout = (run.get("stdout") or "").partition(READY)
    stderr = run.get("stderr") or ""
    is_late = run["status"] == "TimeLimitExceeded"
    if not ready:
        cause = stderr.strip()[-200:] or run["status"]
        raise SandboxFailure(f"SandboxFusion did not start the program: {cause}. See its log.")
    status = OUT_OF_TIME_STATUS if is_late else shell_status(run["return_code"])
    limit: Limit | None = None
    if len(stdout) + len(stderr) > config.output_mb * MB:
        limit = "output"
    elif status == OUT_OF_TIME_STATUS:
        limit = "time"
    return Result(stdout, stderr, status, float(run.get("execution_time") or 0), limit)


def _away(url: str, cause: str) -> ServiceAway:
    host = httpx.URL(url).netloc.decode()
    return ServiceAway(
        f"the SandboxFusion server at {host} is away ({cause}). Start it, or check sandbox.url."
    )


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Loads the trusted certificates once, which takes longer than most programs."""
    return httpx.create_ssl_context()
