"""Sizes beyond which an input is refused at once. Each is far above real use."""

from rollq.schemas.errors import InputError

MAX_ROW_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_JOB_FILE_BYTES = 2**20
# With YAML's aliases written out, by which a few lines can stand for billions.
MAX_JOB_FILE_VALUES = 100_000


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over {MAX_ROW_BYTES >> 20} MiB. Check the file's form and quotes, "
        "or keep what is large in a file that the reward reads."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested over {MAX_NESTING} levels deep. Flatten it.")
