"""The settings that come from the environment: where things are, who the user is, and leases."""

import contextlib
import math
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from rollq.schemas.errors import InputError, printable, valid_text
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS

# Where `rollq up` leaves the URL of its Redis, within the home folder.
LOCAL_REDIS_URL_FILE = "redis/url"
MAX_USER_LENGTH = 64


@dataclass(frozen=True, repr=False)
class Settings:
    """What a process needs to find its store, Redis and MLflow, and to keep pace with its pool."""

    home: Path
    store_url: str
    redis_url: str | None
    # None for the SQLite database in `home`.
    tracking_uri: str | None
    # How long a worker may go unheard before others take over its work.
    lease_seconds: float = DEFAULT_LEASE_SECONDS

    @classmethod
    def from_environment(cls, redis_url: str | None = None, store: str | None = None) -> "Settings":
        """Reads the settings from the environment, over which the arguments take precedence."""
        home = _home()
        return cls(
            home=home,
            store_url=store or os.environ.get("ROLLQ_STORE") or str(home / "store"),
            redis_url=redis_url or os.environ.get("ROLLQ_REDIS_URL") or _local_redis_url(home),
            tracking_uri=os.environ.get("MLFLOW_TRACKING_URI") or None,
            lease_seconds=_lease_seconds(),
        )

    @property
    def tracking_page(self) -> str | None:
        """The address of the user's own MLflow server, without any password in it."""
        parts = urlsplit(self.tracking_uri or "")
        if parts.scheme not in ("http", "https"):
            return None
        _login, _, host = parts.netloc.rpartition("@")
        return parts._replace(netloc=host).geturl()

    def require_redis_url(self) -> str:
        """Returns the URL of Redis, or raises an error that says how to set one."""
        if not self.redis_url:
            raise InputError(
                "ROLLQ_REDIS_URL is not set. Set it to the Redis that the workers share, such as "
                "redis://localhost:6379/0, or start a queue on this machine with `rollq up`."
            )
        return self.redis_url


def cache_folder() -> Path:
    """Returns the folder in which this machine keeps versions, and large files on their way."""
    return Path(os.environ.get("ROLLQ_CACHE") or _home() / "cache").expanduser().resolve()


def this_user() -> str:
    """Names the person who runs this process, who becomes the owner of the jobs that it submits.

    The login name comes last, as it may be a shared account's or a container's root.
    """
    names = [
        os.environ.get("ROLLQ_USER", ""),
        os.environ.get("JUPYTERHUB_USER", ""),
        os.environ.get("SUDO_USER", ""),
    ]
    name = next(filter(str.strip, names), None) or psutil.Process().username()
    return printable(valid_text(" ".join(name.split())))[:MAX_USER_LENGTH]


def _home() -> Path:
    return Path(os.environ.get("ROLLQ_HOME") or "~/.rollq").expanduser().resolve()


def _local_redis_url(home: Path) -> str | None:
    """Returns the URL of the Redis that `rollq up` started, if it is running."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        url = (home / LOCAL_REDIS_URL_FILE).read_text(encoding="utf-8")
        probe.connect(url.removeprefix("unix://"))
        return url
    return None


def _lease_seconds() -> float:
    text = os.environ.get("ROLLQ_LEASE_SECONDS")
    if not text:
        return DEFAULT_LEASE_SECONDS
    with contextlib.suppress(ValueError):
        seconds = float(text)
        if math.isfinite(seconds) and seconds >= 1:
            return seconds
    raise InputError(
        f"ROLLQ_LEASE_SECONDS: {text!r} is not a number of seconds of at least 1. Correct it, or "
        f"unset it for the default of {DEFAULT_LEASE_SECONDS:g}."
    )
