"""Sizes beyond which an input is refused at once. Each is far above real use."""

from rollq.schemas.errors import InputError

MAX_ROW_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_JOB_FILE_BYTES = 2**20
# Counted with YAML's aliases written out, as a few lines of those can stand for billions of values.
MAX_JOB_FILE_VALUES = 100_000

# The holder has all of a step's rollouts in memory. This also keeps a step, with all its rounds of
# sampling, under the 2**24 batches that the ledger can number.
MAX_STEP_ROLLOUTS = 2**22
MAX_BATCH_ROLLOUTS = 2**16
# The largest value of each key by which a worker makes lists or tensors.
MAX_BY_KEY = {
    "generate.rollouts_per_prompt": MAX_BATCH_ROLLOUTS,
    "generate.max_new_tokens": 2**24,
    "generate.tensor_parallel_size": 2**10,
    "train.prompts_per_step": MAX_STEP_ROLLOUTS,
    "train.passes": 1000,
    "train.staleness": 1000,
    "eval.rollouts_per_prompt": MAX_BATCH_ROLLOUTS,
    "eval.max_new_tokens": 2**24,
    "lora.rank": 2**16,
}


def too_large(place: str) -> InputError:
    """Returns the error for a data row, at this place in a file, that is over `MAX_ROW_BYTES`."""
    return InputError(
        f"{place}: the row is over {MAX_ROW_BYTES >> 20} MiB. Check the file's form and quotes, "
        "or keep what is large in a file that the reward reads."
    )


def too_deep(place: str) -> InputError:
    """Returns the error for a data row, at this place in a file, that is over `MAX_NESTING`."""
    return InputError(f"{place}: the row is nested over {MAX_NESTING} levels deep. Flatten it.")
