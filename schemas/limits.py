"""Sizes beyond which an input is refused at once. Each is far above real use."""

from rollq.schemas.errors import InputError

MAX_ROW_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_JOB_FILE_BYTES = 2**20
# Counted with YAML's aliases written out, as a few lines of those can stand for billions of values.
MAX_JOB_FILE_VALUES = 100_000


def too_large(place: str) -> InputError:
    """Returns the error for a data row, at this place in a file, that is over `MAX_ROW_BYTES`."""
    return InputError(
        f"{place}: the row is over {MAX_ROW_BYTES >> 20} MiB. Check the file's form and quotes, "
        "or keep what is large in a file that the reward reads."
    )


def too_deep(place: str) -> InputError:
    """Returns the error for a data row, at this place in a file, that is over `MAX_NESTING`."""
    return InputError(f"{place}: the row is nested over {MAX_NESTING} levels deep. Flatten it.")
