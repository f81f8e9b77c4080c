"""Cuts work into micro-batches, and halves them when memory runs out."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import RollqError

Item = TypeVar("Item")
Result = TypeVar("Result")
# Takes the previous item of a micro-batch, if any, and the next. Gives the size that the next adds.
Cost = Callable[[Item | None, Item], int]

# Torch raises a bare RuntimeError for the CPU's allocator and for cuBLAS's.
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")

CHECKPOINTING_AFTER_FAILURE = (
    "The update ran out of memory, so activation checkpointing was turned on. That takes a third "
    "more arithmetic, with the same result. Set train.activation_checkpointing=true to start so."
)
SMALLER_TRAINING = (
    "Use lora, with model.quantize=nf4 if need be, or spread the update over more GPUs. "
    "`rollq check JOB` says what fits."
)


class DoesNotFit(RollqError):
    """Work that runs out of memory, and cannot be cut any smaller."""


@dataclass
class Budget:
    """The size of one stage's micro-batches. It outlives a unit, so a halving is remembered."""

    size: int
    advice: str = "Lower generate.max_new_tokens or data.max_prompt_tokens, or use a larger device."
    # How often it has been halved.
    splits: int = 0

    def halve(self, failed_size: int) -> None:
        """Sets the size to half of one that ran out of memory."""
        self.size = max(1, failed_size // 2)
        self.splits += 1

    def refusal(self) -> DoesNotFit:
        """Returns the error for when even one rollout does not fit."""
        return DoesNotFit(f"a single rollout does not fit in memory. {self.advice}")

    def take_splits(self) -> int:
        """Returns the number of halvings since this was last asked."""
        splits = self.splits
        self.splits = 0
        return splits


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if not isinstance(error, RuntimeError):
        return False
    return any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)


@contextlib.contextmanager
def refusing_if_out_of_memory(what: str) -> Iterator[None]:
    """Turns a lack of memory for `what`, which no smaller micro-batch would cure, into advice."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFit(f"there is not enough memory for {what}. {SMALLER_TRAINING}") from error


def in_micro_batches(
    work: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    budget: Budget,
    cost: Cost[Item] = lambda previous, item: 1,
    start_over: Callable[[], None] | None = None,
    make_room: Callable[[], bool] = lambda: False,
) -> list[Result]:
    """Calls `work` on consecutive runs of the items that fit the budget.

    Work that a failure leaves half done, such as a backward pass, gives `start_over` to undo it.
    When memory runs out, `make_room` is asked first, and the budget stays if it returns true.
    """
    results: list[Result] = []
    start = 0
    while start < len(items):
        end, size = next_micro_batch(items, start, budget.size, cost)
        try:
            results.append(work(items[start:end]))
            start = end
            note_progress()
            continue
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not make_room():
                if end - start == 1:
                    raise budget.refusal() from error
                budget.halve(size)
        # Only out here has the traceback let go of the failed attempt's tensors.
        if start_over:
            start_over()
            results = []
            start = 0
        release_memory()
    return results


def next_micro_batch(
    items: Sequence[Item], start: int, limit: int, cost: Cost[Item]
) -> tuple[int, int]:
    """Returns the end and the size of the longest run from `start` that fits, or of one item."""
    end = start + 1
    size = cost(None, items[start])
    while end < len(items):
        added = cost(items[end - 1], items[end])
        if size + added > limit:
            break
        end += 1
        size += added
    return end, size


def cuda_in_use() -> Any:
    """Returns `torch.cuda` if this process uses a GPU, and else None. It never imports torch."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def release_memory() -> None:
    """Gives memory that is not in use back to the device and the operating system."""
    gc.collect()
    cuda = cuda_in_use()
    if cuda:
        cuda.empty_cache()
    release_heap()


def release_heap() -> None:
    """Gives the holes in glibc's heap back to the system, which it keeps unless it is asked."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


def release_pinned_memory() -> None:
    """Gives back the pinned host memory that torch keeps for the next tensors to leave the GPU."""
    if cuda_in_use():
        sys.modules["torch"].accelerator.empty_host_cache()
