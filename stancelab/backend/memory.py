"""Release the device's memory, and recover from running out of it."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stancelab.backend.device import describe_device, get_device, get_device_kind
from stancelab.utils.errors import StancelabError

logger = logging.getLogger(__name__)

OUT_OF_MEMORY_MESSAGES = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")
"""MPS, CUDA's libraries and the CPU's allocator raise a plain `RuntimeError` with one of these."""


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES)


def release_memory() -> None:
    """Free unreachable tensors, and return a GPU's unused memory to its driver, for another model or process."""
    if get_device_kind() == "gpu":
        gc.collect()
        torch.accelerator.empty_cache()


def create_out_of_memory_error(cause: str = "at a batch size of 1") -> StancelabError:
    return StancelabError(
        f"Out of memory on {describe_device()} {cause}. Free its memory, reduce max_tokens, or use a smaller model."
    )


@contextmanager
def report_out_of_memory(cause: str) -> Iterator[None]:
    """Raise a `StancelabError` if memory runs out in a step whose size does not depend on the batch."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise create_out_of_memory_error(cause) from None


def load_onto_device[M: torch.nn.Module](name: str, load: Callable[[], M]) -> M:
    """Release the memory of the models that are no longer used, and return the result of `load` on the device."""
    release_memory()
    with report_out_of_memory(f"while loading {name}"):
        return load().to(get_device())


def run_in_parts[R](function: Callable[[Any], R], batch: Any) -> list[R]:
    """Return `[function(batch)]` or, if memory runs out, the results for the halves of `batch`, recursively."""
    try:
        return [function(batch)]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if len(batch) == 1:
            raise create_out_of_memory_error() from None
    middle = len(batch) // 2
    logger.debug(f"Out of memory at a batch size of {len(batch)}. Halving the batch.")
    return run_in_parts(function, batch[:middle]) + run_in_parts(function, batch[middle:])
