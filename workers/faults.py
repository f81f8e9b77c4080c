"""The errors for trouble that is not the job's fault."""

import errno
import re

from rollq.schemas.errors import RollqError, ServiceAway

DISK_FULL_MESSAGES = ("No space left on device", "Disk quota exceeded")
# What S3 servers answer when they, or a bucket, are full.
STORE_FULL = re.compile(r"quota|insufficient ?storage|storage ?full|minimum free", re.IGNORECASE)


class Outage(ServiceAway):
    """Redis or the store does not answer. The work is tried again until it does."""


class NoRoom(RollqError):
    """A disk, the store or Redis is full. The job pauses until somebody makes room."""


class StoreRefuses(NoRoom):
    """A remote store refuses a write, as it is full or does not allow it."""


class Corrupt(RollqError):
    """A stored file is missing, or is not what was written."""


def is_disk_full(error: BaseException) -> bool:
    """Returns whether the error comes from a full disk or quota."""
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    # safetensors and pyarrow give the cause only in their messages.
    return any(message in str(error) for message in DISK_FULL_MESSAGES)
