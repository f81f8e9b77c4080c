"""Where things are, as the environment says."""

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rollq.schemas.errors import InputError

LOCAL_REDIS_URL_FILE = "redis/url"


@dataclass(frozen=True, repr=False)
class Settings:
    home: Path
    store_url: str
    redis_url: str | None
    # None for the SQLite database in `home`.
    tracking_uri: str | None

    @classmethod
    def from_environment(cls, redis_url: str | None = None, store: str | None = None) -> "Settings":
        home = _home()
        return cls(
            home,
            store or os.environ.get("ROLLQ_STORE") or str(home / "store"),
            redis_url or os.environ.get("ROLLQ_REDIS_URL") or _local_redis_url(home),
            os.environ.get("MLFLOW_TRACKING_URI") or None,
        )

    @property
    def tracking_page(self) -> str | None:
        """The address of the user's own MLflow server, without any password in it."""
        parts = urlsplit(self.tracking_uri or "")
        address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        return address if parts.scheme in ("http", "https") else None

    def require_redis_url(self) -> str:
        if not self.redis_url:
            raise InputError(
                "ROLLQ_REDIS_URL is not set. Set it to the Redis that the workers share, such as "
                "redis://localhost:6379/0, or start a queue on this machine with `rollq up`."
            )
        return self.redis_url


def cache_folder() -> Path:
    return Path(os.environ.get("ROLLQ_CACHE") or _home() / "cache").expanduser().resolve()


def _home() -> Path:
    return Path(os.environ.get("ROLLQ_HOME") or "~/.rollq").expanduser().resolve()


def _local_redis_url(home: Path) -> str | None:
    """That of `rollq up`, if it is running."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        url = (home / LOCAL_REDIS_URL_FILE).read_text(encoding="utf-8")
        probe.connect(url.removeprefix("unix://"))
        return url
    return None
